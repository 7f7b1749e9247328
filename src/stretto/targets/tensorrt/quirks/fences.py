"""Keeps TensorRT from fusing a product with a cast that it then gets wrong (`NARROWED_PRODUCT`, `INTEGER_EPILOGUE`).

A gather that moves nothing, which cannot join a fused kernel, goes before the cast.
"""

import dataclasses
import math
from enum import Flag, auto

from stretto.graph import sizes
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, HALVES, INTEGERS, DType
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


def _needs_fence(cast: Layer, past: _Past) -> bool:
    source, result = cast.inputs[0].dtype, cast.outputs[0].dtype
    if not cast.inputs[0].rank:
        return False
    if result in INTEGERS:
        return source in FLOATS and _Past.PRODUCT in past
    return result in HALVES and past == _ALL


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
        if isinstance(layer.op, layers.Cast) and (x := layer.inputs[0]) in pasts and _needs_fence(layer, pasts[x]):
            made += fence(x, layer.origin)
            made.append(dataclasses.replace(layer, inputs=made[-1].outputs))
        else:
            pasts |= dict.fromkeys(layer.outputs, _past_of(layer, pasts))
            made.append(dataclasses.replace(layer, op=dataclasses.replace(layer.op, **bodies)) if bodies else layer)
    return dataclasses.replace(graph, layers=tuple(made))


def kept_apart(graph: Graph) -> Graph:
    """With each softmax and reduction cut off from its operand, for a bucket that has failed (`MASKED_FUSIONS`)."""
    made: list[Layer] = []
    for layer in graph.layers:
        if not isinstance(layer.op, layers.Softmax | layers.Reduce):
            made.append(layer)
            continue
        made += fence(layer.inputs[0], layer.origin)
        made.append(dataclasses.replace(layer, inputs=made[-1].outputs))
    return dataclasses.replace(graph, layers=tuple(made))
