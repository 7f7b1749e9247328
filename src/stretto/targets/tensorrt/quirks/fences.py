"""Keeps TensorRT from one fusion that it gets wrong (`NARROWED_PRODUCT`).

A gather that moves nothing, which cannot join a fused kernel, goes before the narrowing cast.
"""

import dataclasses
import math
from enum import Flag, auto

from stretto.graph import sizes
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

_PRODUCTS = (layers.MatMul, layers.QuantizedMatMul, layers.Conv)
_FUSED = (layers.Cast, layers.Unary, layers.Binary, layers.Activation, layers.Select, layers.Reshape, layers.Transpose)


class _Past(Flag):
    """What a tensor has been through since the last layer that cannot be fused."""

    PRODUCT = auto()
    WIDENING = auto()
    WIDE_OPERAND = auto()


_NOTHING, _ALL = _Past(0), ~_Past(0)


def _past_of(layer: Layer, pasts: dict[Tensor, _Past]) -> _Past:
    before = [pasts.get(tensor, _NOTHING) for tensor in layer.inputs]
    wide = layer.outputs[0].dtype == DType.FLOAT32
    if isinstance(layer.op, _PRODUCTS):
        widened = wide and any(_Past.WIDENING in past for past in before)
        return _ALL if widened else _Past.PRODUCT
    if not isinstance(layer.op, _FUSED):
        return _NOTHING
    result = _NOTHING
    for past in before:
        result |= past
    if isinstance(layer.op, layers.Cast) and wide and layer.inputs[0].dtype in HALVES:
        return result | _Past.WIDENING
    sides = [t for t, past in zip(layer.inputs, before, strict=True) if _Past.PRODUCT not in past]
    if _Past.PRODUCT in result and any(t.dtype == DType.FLOAT32 and math.prod(t.shape) != 1 for t in sides):
        return result | _Past.WIDE_OPERAND
    return result


def fence(x: Tensor, origin: str) -> list[Layer]:
    """Layers whose last gives `x` again."""
    axis = max(range(x.rank), key=lambda axis: sizes.tuned(x.shape[axis]))  # One of size 1 would vanish.
    places = Layer.of(layers.Iota(x.shape[axis]), [], origin)
    return [places, Layer.of(layers.Gather(axis), [x, *places.outputs], origin)]


def fenced(graph: Graph) -> Graph:
    pasts: dict[Tensor, _Past] = {}
    made: list[Layer] = []
    for layer in graph.layers:
        bodies = {name: fenced(value) for name, value in layer.bodies().items()}
        narrows = isinstance(layer.op, layers.Cast) and layer.op.dtype in HALVES
        if narrows and pasts.get(x := layer.inputs[0]) == _ALL and x.rank:
            made += fence(x, layer.origin)
            made.append(dataclasses.replace(layer, inputs=made[-1].outputs))
        else:
            pasts |= dict.fromkeys(layer.outputs, _past_of(layer, pasts))
            made.append(dataclasses.replace(layer, op=dataclasses.replace(layer.op, **bodies)) if bodies else layer)
    return dataclasses.replace(graph, layers=tuple(made))
