"""Functions that make values or move their elements around."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, emit, result_type, same_rank


def iota(length: Size) -> Value:
    """0, 1, ... `length` - 1, in int64."""
    return emit(layers.Iota(length))


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis of a tensor of the given rank."""
    return x.reshape(*layers.replaced((1,) * rank, axis, x.numel))


def expand(x: Value, shape: Sequence[Size]) -> Value:
    x = x.ranked(len(shape))
    if x.shape == tuple(shape):
        return x
    # A size that differs from its target may still turn out to be 1.
    stride = tuple(
        1 if size == target else sizes.minimum(sizes.maximum(size - 1, 0), 1)
        for size, target in zip(x.shape, shape, strict=True)
    )
    return emit(layers.Slice((0,) * x.rank, tuple(shape), stride), x)


def common_shape(*values: Value) -> Shape:
    return layers.broadcast(*(value.shape for value in same_rank(values)))


def full(shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> Value:
    return expand(as_value(value, dtype), shape)


def narrow(x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
    """`length` elements from `start` on, all of which must exist."""
    axis = x.axis(dim)
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    if x.data is not None and isinstance(start, int) and isinstance(length, int) and step == 1:
        return Value(x.data.narrow(axis, start, length))
    if not sizes.known(length > 0):  # TensorRT checks the start even of an empty slice.
        start = sizes.minimum(start, sizes.maximum(x.shape[axis] - 1, 0))
    vectors = zip(((0,) * x.rank, x.shape, (1,) * x.rank), (start, length, step), strict=True)
    return emit(layers.Slice(*(layers.replaced(vector, axis, size) for vector, size in vectors)), x)  # type: ignore[arg-type]


def pad(x: Value, amounts: Mapping[int, tuple[Size, Size]], mode: Any = "fill", value: Operand = 0) -> Value:
    """Add `(before, after)` elements to the given axes; a negative amount crops."""
    pairs = [amounts.get(axis, (0, 0)) for axis in range(x.rank)]
    if all(pair == (0, 0) for pair in pairs):
        return x
    start = tuple(-before for before, _ in pairs)
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True))
    fill = [as_value(value, x.dtype)] if mode == "fill" else []
    return emit(layers.Slice(start, shape, (1,) * x.rank, mode), x, *fill)


def concat(parts: Sequence[Value], dim: int) -> Value:
    dtype = result_type(*parts)
    axis = parts[0].axis(dim)
    parts = [part.to(dtype) for part in parts if part.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else emit(layers.Concat(axis), *parts)


def gather(x: Value, dim: int, indices: Value) -> Value:
    """Replace an axis by the axes of `indices`, which must be in range and not negative."""
    return emit(layers.Gather(x.axis(dim)), x, indices)


def corner(x: Value, shape: Shape) -> Value:
    """The block of this shape at the front of every axis."""
    return x if x.shape == shape else emit(layers.Slice((0,) * x.rank, shape, (1,) * x.rank), x)


def gather_elements(x: Value, dim: int, indices: Value) -> Value:
    """As `torch.gather`."""
    axis = x.axis(dim)
    return emit(layers.GatherElements(axis), corner(x, layers.replaced(indices.shape, axis, x.shape[axis])), indices)


def scatter_elements(x: Value, dim: int, indices: Value, updates: Value) -> Value:
    """As `torch.scatter`, where the indices broadcast to the updates."""
    axis = x.axis(dim)
    spare = sizes.maximum(updates.shape[axis] - x.shape[axis], 0)  # A place for each (`CROWDED_SCATTER`).
    written = emit(layers.ScatterElements(axis), pad(x, {axis: (0, spare)}), expand(indices, updates.shape), updates)
    return corner(written, x.shape)


def not_empty(x: Value, axis: int, value: Operand = 0) -> Value:
    """`x`, with one element along the axis where it would have none."""
    return pad(x, {axis: (0, sizes.maximum(1 - x.shape[axis], 0))}, value=value)
