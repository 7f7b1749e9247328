"""Reading elements by index."""

import math

import torch

from stretto.aten.graph import Var
from stretto.builder import layout
from stretto.builder.elementwise import where
from stretto.builder.value import Value, emit
from stretto.converters.registry import aten, converts
from stretto.errors import Unsupported
from stretto.ir import layers
from stretto.ir.sizes import Size


def from_front(indices: Value, size: Size) -> Value:
    """Indices with the negative ones counted from the back."""
    if indices.data is not None and isinstance(size, int):
        return Value(torch.where(indices.data < 0, indices.data + size, indices.data))
    return where(indices < 0, indices + size, indices)


@converts(aten.embedding.default)
def embedding(weight: Value, indices: Value) -> Value:
    return layout.gather(weight, 0, indices)


@converts(aten.index_select.default)
def index_select(x: Value, dim: int, indices: Value, *, out: Var) -> Value:
    return layout.gather(x.ranked(1), dim, indices.ranked(1)).reshape(*out.shape)


@converts(aten.gather.default)
def gather(x: Value, dim: int, indices: Value, *, out: Var) -> Value:
    x, indices = x.ranked(1), indices.ranked(1)
    for axis in range(x.rank):
        if axis != x.axis(dim):
            x = layout.narrow(x, axis, 0, indices.shape[axis])
    return emit(layers.GatherElements(x.axis(dim)), x, indices).reshape(*out.shape)


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: list[Value | None]) -> Value:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Unsupported("the size of a selection by mask depends on the data")
    first, *others = axes = list(given)
    flat = from_front(given[first], x.shape[first])
    for axis in others:
        flat = flat.to(torch.int64) * x.shape[axis] + from_front(given[axis], x.shape[axis]).to(torch.int64)
    if axes != list(range(first, first + len(axes))):  # Scattered indices put their axes first.
        x, first = x.permute(*axes, *(axis for axis in range(x.rank) if axis not in given)), 0
    end = first + len(axes)
    return layout.gather(x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]), first, flat)
