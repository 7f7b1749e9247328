"""A rough estimate of how long a static engine takes. It only has to rank sizes, and say which are worth a bucket."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from stretto.graph import grids, sizes
from stretto.graph.grids import Array
from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.graph import Graph, Layer

CALL, KERNEL, MULTIPLY_ADD, ELEMENT = 3e-5, 4e-6, 1e-14, 1e-12
"""Seconds, on a GPU between a desktop's and a data centre's. An element's figure allows for most layers being fused."""


def _terms_summed(layer: Layer) -> Size:
    if isinstance(layer.op, layers.Conv):
        return math.prod(layer.inputs[1].shape[1:])
    return layer.inputs[0].shape[-1]


class Cost:
    def __init__(self, graph: Graph) -> None:
        self._seconds: defaultdict[Shape, float] = defaultdict(float, {(): CALL})
        """For each set of sizes, what their product is multiplied by."""
        self._add(graph, ())

    def _count(self, factors: Shape, seconds: float) -> None:
        fixed = math.prod(size for size in factors if isinstance(size, int))
        self._seconds[tuple(size for size in factors if not isinstance(size, int))] += seconds * fixed

    def _add(self, graph: Graph, repeats: Shape) -> None:
        for layer in graph.layers:
            for body in layer.bodies().values():
                self._add(body, (*repeats, layer.op.length) if isinstance(layer.op, control.Scan) else repeats)
            if isinstance(layer.op, layers.PRODUCTS):
                self._count(repeats, KERNEL)
                self._count((*repeats, *layer.outputs[0].shape, _terms_summed(layer)), MULTIPLY_ADD)
            if layer.inputs and not isinstance(layer.op, layers.Reshape | layers.Cast):
                read = layer.inputs if isinstance(layer.op, layers.Reduce | layers.TopK) else layer.outputs
                self._count((*repeats, *read[0].shape), ELEMENT)

    def __call__(self, points: Mapping[str, Array]) -> Array:
        total = np.zeros(len(next(iter(points.values()))))
        for factors, seconds in self._seconds.items():
            total += seconds * product(factors, points)
        return total


def product(shape: Shape, points: Mapping[str, Array]) -> Array:
    """The number of elements at each point. A size that no range decides counts at its largest."""
    result = np.ones(len(next(iter(points.values()))))
    for size in shape:
        ranged = all(symbol.name in points for symbol in sizes.symbols(size))
        result = result * np.maximum(grids.evaluate(size, points) if ranged else sizes.bounds(size)[1], 0)
    return result
