"""Reading elements by index."""

import math
from dataclasses import dataclass

import torch

from stretto.errors import Unsupported
from stretto.graph.aten import Var
from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt.builder import layout
from stretto.targets.tensorrt.builder.elementwise import remainder, where
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.registry import aten, converts
from stretto.targets.tensorrt.layers import replaced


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
    return layout.gather_elements(x.ranked(1), dim, indices.ranked(1)).reshape(*out.shape)


@converts(aten.take.default)
def take(x: Value, indices: Value) -> Value:
    return layout.gather(x.reshape(-1), 0, from_front(indices, x.numel))


@converts(aten.take_along_dim.default)
def take_along_dim(x: Value, indices: Value, dim: int | None, *, out: Var) -> Value:
    if dim is None or not x.rank:
        return take(x, indices).reshape(*out.shape)
    size = x.shape[dim]
    x = layout.expand(x, replaced(out.shape, x.axis(dim), size))
    return layout.gather_elements(x, dim, layout.expand(remainder(indices, size), out.shape))


@dataclass(frozen=True)
class Selection:
    """Integer indices into several axes, as `places` along the one axis of `flat` that joins them."""

    flat: Value
    axis: int
    places: Value
    order: list[int]
    shape: Shape

    @classmethod
    def of(cls, x: Value, indices: list[Value | None]) -> "Selection":
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        first, *others = axes = list(given)
        places = from_front(given[first], x.shape[first])
        for axis in others:
            places = places.to(torch.int64) * x.shape[axis] + from_front(given[axis], x.shape[axis]).to(torch.int64)
        order = list(range(x.rank))
        if axes != order[first : first + len(axes)]:  # Scattered indices put their axes first.
            order, first = [*axes, *(axis for axis in order if axis not in given)], 0
        x, end = x.permute(*order), first + len(axes)
        flat = x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])
        return cls(flat, first, places, order, x.shape)

    def restored(self, flat: Value) -> Value:
        """A tensor like `flat`, in the shape of the original."""
        return flat.reshape(*self.shape).permute(*map(self.order.index, range(len(self.order))))


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: list[Value | None]) -> Value:
    if any(index is not None and index.dtype == torch.bool for index in indices):
        raise Unsupported("the size of a selection by mask depends on the data")
    selection = Selection.of(x, indices)
    return layout.gather(selection.flat, selection.axis, selection.places)
