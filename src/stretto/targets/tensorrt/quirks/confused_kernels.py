"""Keeps TensorRT from taking one fused kernel for another (`CONFUSED_KERNELS`).

In a dynamic engine, each product that is fused with the work after it takes its sizes as arguments.
Only the plan shows how they are listed, and it does so as text.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.graph import Graph, Layer
from stretto.targets.tensorrt.quirks.fences import fence

_MARK = b"runtime_fusion={"
_FUSION = re.compile(rb"runtime_fusion=\{ name=(\w+) input_args=\{([^}]*)\}")
_TENSOR = re.compile(rb'tensor=\{[^{}\n]* dims=\{([^}]*)\}[^{}\n]* name="([^"]*)"')


def _sizes(shape: Iterable[Any]) -> tuple[int, ...]:
    """What stays of a weight's shape however TensorRT lays it out."""
    return tuple(sorted(int(size) for size in shape if int(size) != 1))


def confused_kernels(plan: bytes) -> set[tuple[int, ...]]:
    """The weights of the products that would be mistaken, by their sizes."""
    if (first := plan.find(_MARK)) < 0:
        return set()
    text = plan[max(plan.rfind(b"header {", 0, first), 0) : plan.find(b"\n", plan.rfind(_MARK))]
    shapes = {name: re.sub(rb'"[^"]*"', b"?", dims) for dims, name in _TENSOR.findall(text)}  # Any may be equal.
    counts = defaultdict(set)
    for name, listed in _FUSION.findall(text):
        arguments = re.findall(rb'"([^"]*)"', listed)
        counts[name, *(shapes.get(argument, b"?") for argument in arguments[:2])].add(len(arguments))
    operands = (shape for (_, *pair), found in counts.items() if len(found) > 1 for shape in pair)
    return {_sizes(shape.split()) for shape in operands if b"?" not in shape}


def unfused(graph: Graph, weights: set[tuple[int, ...]] | None) -> Graph:
    """`graph` with a fence after each product with one of those weights, or with None after every product."""
    constants = {
        layer.outputs[0]
        for layer in graph.layers
        if isinstance(layer.op, layers.Constant) and _sizes(layer.op.shape) in (weights or ())
    }
    made: list[Layer] = []
    for layer in graph.layers:
        if isinstance(layer.op, layers.Conv | layers.MatMul | layers.QuantizedMatMul) and (
            weights is None or layer.inputs[1] in constants
        ):
            product = Layer.of(layer.op, layer.inputs, layer.origin)
            *before, last = fence(product.outputs[0], layer.origin)
            made += [product, *before, replace(last, outputs=layer.outputs)]
        else:
            made.append(layer)
    return replace(graph, layers=tuple(made))
