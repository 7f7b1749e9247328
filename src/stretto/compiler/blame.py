"""Finds the layer that makes a build fail."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from stretto.errors import BuildError
from stretto.targets.tensorrt.layers.graph import Graph, Layer, needed_layers


def _prefix(graph: Graph, count: int) -> Graph:
    """The first layers, giving all that the later ones read. Weights wait for their readers."""
    wanted = {*graph.outputs, *(tensor for layer in graph.layers[count:] for tensor in layer.inputs)}
    outputs = tuple(t for layer in graph.layers[:count] if layer.inputs for t in layer.outputs if t in wanted)
    return replace(graph, layers=needed_layers(graph.layers[:count], outputs), outputs=outputs)


def blame(graph: Graph, error: BuildError, build: Callable[[Graph], bytes]) -> Layer | None:
    """The layer that TensorRT named, or else the one that ends the shortest prefix that fails."""
    if error.layer is not None:
        return graph.layers[error.layer]

    def fails(last: int) -> bool:
        prefix = _prefix(graph, last + 1)
        try:
            if prefix.outputs:
                build(prefix)
        except BuildError:
            return True
        return False

    index = bisect.bisect_left(range(len(graph.layers)), True, key=fails)
    return graph.layers[index] if index < len(graph.layers) else None
