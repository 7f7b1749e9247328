"""Rounds the operands of float32 convolutions to TF32, so that a kernel has nothing to cut (`TRUNCATED_OPERANDS`)."""

from dataclasses import replace
from functools import partial

import numpy as np

from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, append_layer

_DROPPED_BITS = 13
_LARGEST = 1e37


def _rounded(x: Tensor, origin: str) -> list[Layer]:
    """Layers whose last gives `x` without its low bits, which a sum with a large multiple of it rounds away."""
    made: list[Layer] = []
    emit = partial(append_layer, made, origin)

    def with_number(function: str, a: Tensor, number: float) -> Tensor:
        data = np.array([number], np.float32).view(np.uint8)
        return emit(layers.Binary(function), a, emit(layers.Constant(DType.FLOAT32, (1,) * x.rank, data)))

    large = with_number("max", with_number("min", with_number("prod", x, 2**_DROPPED_BITS), _LARGEST), -_LARGEST)
    emit(layers.Binary("sub"), emit(layers.Binary("sum"), large, x), large)
    return made


def with_rounded_operands(graph: Graph) -> Graph:
    """A depthwise convolution is left alone, as it does not use TF32."""
    made: list[Layer] = []
    rounded: dict[Tensor, Tensor] = {}
    for layer in graph.layers:
        if not isinstance(layer.op, layers.Conv) or layer.outputs[0].dtype != DType.FLOAT32:
            made.append(layer)
            continue
        x, kernel, *bias = layer.inputs
        if layer.op.groups > 1 and kernel.shape[1] == 1:
            made.append(layer)
            continue
        for operand in (x, kernel):
            if operand not in rounded:
                made += _rounded(operand, layer.origin)
                rounded[operand] = made[-1].outputs[0]
        made.append(replace(layer, inputs=(rounded[x], rounded[kernel], *bias)))
    return replace(graph, layers=tuple(made))
