"""Reading and writing parts of a tensor. Everywhere, a negative index counts from the end."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.creation import constant
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.values import Elements, Number, Numbers, as_tensor, numbers, surely

aten: Any = torch.ops.aten  # Python's indexing compares sizes to find shortcuts, which would narrow a trace.
_TO_THE_END = 2**31 - 1

Range = tuple[int, Any, Any, int, bool]
"""An axis, a start, an end and a positive step, and whether they apply to the flipped axis.

A start that is a tensor is one index, such as a loop's counter, and is never read on the host.
"""


def _ranges(
    axes: list[int], starts: list[Any], ends: list[Any], steps: list[Any] | None, single: Sequence[int] = ()
) -> list[Range]:
    ranges: list[Range] = []
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if axis in single:  # An index of -1 is saved as the range from -1 to 0.
            to_end = isinstance(start, Tensor) or surely(start == -1)
            ranges.append((axis, start, None if to_end else start + 1, 1, False))
            continue
        first, last = numbers([start, end])
        flipped = bool(step < 0)
        first, last = (-1 - first, -1 - last) if flipped else (first, last)
        ranges.append((axis, first, None if surely(last >= _TO_THE_END - 1) else last, abs(step), flipped))
    return ranges


def _read(x: Tensor, ranges: list[Range]) -> Tensor:
    for axis, start, end, step, flipped in ranges:
        if isinstance(start, Tensor):
            x = gather(x, start.reshape(1), axis)
        else:
            x = aten.slice.Tensor(x.flip(axis) if flipped else x, axis, start, end, step)
    return x


def _written(x: Tensor, ranges: list[Range], part: Tensor) -> Tensor:
    if not ranges:
        return part
    axis, start, end, step, flipped = ranges[0]
    inner = _written(_read(x, ranges[:1]), ranges[1:], part)
    if isinstance(start, Tensor):
        chosen = torch.arange(x.shape[axis], device=x.device) == _from_start(start, x.shape[axis])
        return torch.where(chosen.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim)), inner, x)
    x = torch.slice_scatter(x.flip(axis) if flipped else x, inner, axis, start, end, step)
    return x.flip(axis) if flipped else x


@translates("slice")
def take_slice(
    x: Tensor, starts: Elements, ends: Elements, *, axes: list[int], decrease_axis: Sequence[int] = ()
) -> Tensor:
    dropped = [axis % x.ndim for axis in decrease_axis]
    ranges = _ranges([axis % x.ndim for axis in axes], starts, ends, None, dropped)
    for axis, start, *rest in sorted(ranges, key=lambda entry: -entry[0]):
        if axis not in dropped:
            x = aten.slice.Tensor(x, axis, start, rest[0])
        else:
            x = gather(x, start, axis) if isinstance(start, Tensor) else x.select(axis, start)
    return x


@translates("strided_slice")
def strided_slice(x: Tensor, starts: Numbers, ends: Numbers, strides: Numbers, *, axes: list[int]) -> Tensor:
    return _read(x, _ranges(axes, starts, ends, strides))


@translates("set_value_with_tensor")
def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    starts: Elements,
    ends: Elements,
    steps: Numbers,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Tensor:
    ranges = _ranges(axes, starts, ends, steps, decrease_axes)
    target = _read(x, ranges).shape
    seen: list[Any] = list(enumerate(target))
    for axis in none_axes:
        seen.insert(axis, (None, 1))
    shape = [size for axis, size in seen if axis not in decrease_axes]
    if values.ndim > len(shape):
        values = values.reshape(values.shape[values.ndim - len(shape) :])
    return _written(x, ranges, values.to(x.dtype).expand(shape).reshape(target))


@translates("set_value")
def set_value(
    x: Tensor,
    starts: Elements,
    ends: Elements,
    steps: Numbers,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    shape: list[int],
    values: list[Any],
) -> Tensor:
    part = as_tensor(constant(values, shape, x.dtype, x.device), x.device)
    return set_value_with_tensor(
        x, part, starts, ends, steps, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes
    )


@translates("gather", "index_select")
def gather(x: Tensor, index: Tensor, axis: Number) -> Tensor:
    taken: Tensor = aten.index.Tensor(x, [None] * (axis % x.ndim) + [index.reshape(-1)])
    return taken if index.ndim else taken.squeeze(axis)


@translates("gather_nd")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    if index.shape[-1] == 0:
        return x.expand(*index.shape[:-1], *x.shape)
    return aten.index.Tensor(x, index.unbind(-1))  # type: ignore[no-any-return]


def _from_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).long()


@translates("take_along_axis", "index_sample")
def take_along_axis(x: Tensor, indices: Tensor, *, axis: int = 1) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@translates("put_along_axis")
def put_along_axis(
    x: Tensor, indices: Tensor, values: Tensor, *, axis: int, reduce: str = "assign", include_self: bool = True
) -> Tensor:
    index = _from_start(indices, x.shape[axis])
    if reduce == "assign":
        return x.scatter(axis, index, values)
    how = {"add": "sum", "mul": "prod", "multiply": "prod"}.get(reduce, reduce)
    return x.scatter_reduce(axis, index, values, how, include_self=include_self)


@translates("embedding")
def embedding(x: Tensor, weight: Tensor, *, padding_idx: int = -1) -> Tensor:
    rows = F.embedding(x if x.dtype in (torch.int32, torch.int64) else x.long(), weight)
    return rows if padding_idx == -1 else rows.masked_fill((x == padding_idx).unsqueeze(-1), 0)


@translates("index_put")
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool = False) -> Tensor:
    if len(indices) == 1 and indices[0].dtype == torch.bool and all(surely(size == 1) for size in value.shape):
        mask = indices[0].reshape(*indices[0].shape, *[1] * (x.ndim - indices[0].ndim))
        return torch.where(mask, x + value.reshape(()) if accumulate else value.reshape(()), x)
    return x.index_put(tuple(indices), value, accumulate)


@translates("scatter")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool = True) -> Tensor:
    rows = (index.reshape(-1),)
    updates = updates.narrow(0, 0, rows[0].shape[0]) if index.ndim else updates.reshape(1, *x.shape[1:])
    return (
        x.index_put(rows, updates) if overwrite else x.index_put(rows, x.new_zeros(())).index_put(rows, updates, True)
    )


@translates("scatter_nd_add")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(index.unbind(-1), updates, True)


@translates("index_add")
def index_add(x: Tensor, index: Tensor, add_value: Tensor, *, axis: int = 0) -> Tensor:
    return x.index_add(axis, _from_start(index, x.shape[axis]), add_value)


@translates("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)


@translates("nonzero")
def nonzero(condition: Tensor) -> Tensor:
    return condition.nonzero()
