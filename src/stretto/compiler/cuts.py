"""Where to cut a very long engine. TensorRT's build time grows with the square of the number of layers."""

import itertools
import math
from collections.abc import Sequence

from stretto.ir.graph import Layer

MAX_LAYERS = 3000
"""An engine with more, not counting constants, is cut. That is some 70 layers of BERT, or 35 of Llama."""
PIECE = 800


def places_to_cut(layers: Sequence[Layer]) -> list[Layer]:
    """The layers that should begin new engines: about evenly spread, and where the fewest tensors would cross."""
    if len(layers) <= MAX_LAYERS:
        return []
    last_read = {tensor: index for index, layer in enumerate(layers) for tensor in layer.inputs}
    change = [0] * (len(layers) + 1)
    for index, layer in enumerate(layers):
        for tensor in layer.outputs:
            change[index + 1] += 1
            change[last_read.get(tensor, index) + 1] -= 1
    crossing = list(itertools.accumulate(change))
    length = len(layers) // math.ceil(len(layers) / PIECE)

    def near(target: int) -> Layer:
        places = range(target - length // 4, target + length // 4 + 1)
        # The layers of one op count on being fused.
        return layers[
            min(places, key=lambda i: (layers[i].origin == layers[i - 1].origin, crossing[i], abs(i - target)))
        ]

    return [near(target) for target in range(length, len(layers) - length // 2, length)]
