"""Where to cut an engine that is too long. TensorRT's build time grows with the square of the number of layers."""

import itertools
import math
from collections.abc import Sequence

from stretto.targets.tensorrt.layers.graph import Layer

MAX_LAYERS = 3000
"""An engine with more, not counting constants, is cut. That is some 70 layers of BERT."""
PIECE = 800


def places_to_cut(layers: Sequence[Layer], longest: int) -> set[Layer]:
    """The layers that should begin new engines: about evenly spread, and where the fewest tensors would cross."""
    # The layers of one op count on being fused.
    between_ops = [index for index in range(1, len(layers)) if layers[index].origin != layers[index - 1].origin]
    if len(layers) <= longest or not between_ops:
        return set()
    last_read = {tensor: index for index, layer in enumerate(layers) for tensor in layer.inputs}
    change = [0] * (len(layers) + 1)
    for index, layer in enumerate(layers):
        for tensor in layer.outputs:
            change[index + 1] += 1
            change[last_read.get(tensor, index) + 1] -= 1
    crossing = list(itertools.accumulate(change))
    length = len(layers) // math.ceil(len(layers) / min(longest, PIECE))

    def near(target: int) -> Layer:
        return layers[min(between_ops, key=lambda i: (max(abs(i - target), length // 4), crossing[i], abs(i - target)))]

    return {near(target) for target in range(length, len(layers) - length // 2, length)}
