"""Runs a layer graph one layer at a time, holding every result to its declared type."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stretto.graph.sizes import Point, evaluate_shape
from stretto.targets.tensorrt.layers.graph import Graph, Layer, MalformedLayer, Op, Tensor

Meaning = TypeVar("Meaning", bound=Callable[..., Any])
_MEANINGS: dict[type[Op], Callable[..., Any]] = {}


def defines(kind: type[Op]) -> Callable[[Meaning], Meaning]:
    """Register `meaning(op, point, *inputs)`, where `point` gives the sizes their values."""

    def register(meaning: Meaning) -> Meaning:
        _MEANINGS[kind] = meaning
        return meaning

    return register


def _checked(value: torch.Tensor, tensor: Tensor, point: Point, where: str) -> torch.Tensor:
    expected = getattr(torch, tensor.dtype), evaluate_shape(tensor.shape, point)
    if (value.dtype, tuple(value.shape)) != expected:
        raise MalformedLayer(f"{where} is {value.dtype} {tuple(value.shape)}, not {expected}")
    return value


def evaluate(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    point: Point,
    observe: Callable[[Layer, Sequence[torch.Tensor]], None] | None = None,
) -> list[torch.Tensor]:
    """`observe` is shown each layer and its operands."""
    pairs = zip(graph.inputs, inputs, strict=True)
    values = {tensor: _checked(value, tensor, point, "an input") for tensor, value in pairs}
    last_use = {tensor: layer for layer in graph.layers for tensor in layer.inputs}
    for layer in graph.layers:
        operands = [values[tensor] for tensor in layer.inputs]
        if observe:
            observe(layer, operands)
        result = _MEANINGS[type(layer.op)](layer.op, point, *operands)
        results = result if isinstance(result, tuple) else (result,)
        for tensor, value in zip(layer.outputs, results, strict=True):
            values[tensor] = _checked(value, tensor, point, f"{type(layer.op).__name__} of {layer.origin}")
        for tensor in layer.inputs:
            if last_use[tensor] is layer and tensor not in graph.outputs:
                values.pop(tensor, None)
    return [values[tensor].clone(memory_format=torch.contiguous_format) for tensor in graph.outputs]
