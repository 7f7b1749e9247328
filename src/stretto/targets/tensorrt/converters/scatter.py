"""Writing elements by index, by mask and by slice.

Where plain writes collide any may win, as in PyTorch on a GPU. Accumulating ones all count.
"""

import math

import torch

from stretto.errors import Unsupported
from stretto.graph.aten import Var
from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder import grouping, layout, windows
from stretto.targets.tensorrt.builder.elementwise import exact_divide, maximum, reduce, where
from stretto.targets.tensorrt.builder.layout import along, expand, full, iota, narrow, pad, scatter_elements
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, emit, equal
from stretto.targets.tensorrt.converters.indexing import Selection, from_front
from stretto.targets.tensorrt.converters.registry import aten, converts
from stretto.targets.tensorrt.converters.shape import position, slice_start
from stretto.targets.tensorrt.layers import replaced

_REDUCTIONS: dict[str, grouping.Reduction] = {"sum": "sum", "add": "sum", "mean": "sum", "amax": "max", "amin": "min"}
_REDUCTIONS |= {"prod": "prod", "multiply": "prod"}


def _write(x: Value, axis: int, indices: Value, updates: Value, how: str | None, include_self: bool = True) -> Value:
    """All three have one rank, and `indices` broadcasts to `updates`. `how` names a reduction."""
    if updates.numel == 0:
        return x
    if how is None:
        return scatter_elements(x, axis, indices, updates)
    if x.dtype == torch.bool:
        return _write(x.to(torch.int32), axis, indices, updates.to(torch.int32), how, include_self)
    function = _REDUCTIONS[how]
    if x.dtype.is_floating_point:
        x, updates = x.widened(), updates.widened()

    def grouped(function: grouping.Reduction, values: Value) -> Value:
        result = grouping.grouped(function, values, axis, indices, x.shape[axis])
        untouched = {a: (0, x.shape[a] - updates.shape[a]) for a in range(x.rank) if a != axis}
        if any(amounts != (0, 0) for amounts in untouched.values()):
            result = expand(result, replaced(updates.shape, axis, x.shape[axis]))
        return pad(result, untouched, value=grouping.neutral(function, values.dtype))

    result = grouped(function, updates)
    if include_self:
        result = grouping.combine(function, x, result)
        if how != "mean":
            return result
    counts = grouped("sum", full(indices.shape, 1, torch.int32))
    if how == "mean":
        divisor = counts + 1 if include_self else maximum(counts, 1)
        result = result / divisor if x.dtype.is_floating_point else binary("floor_div", result, divisor)
    return where(counts > 0, result, x)


def _fitted(values: Operand, shape: Shape, dtype: torch.dtype) -> Value:
    """Broadcast as in an assignment, which also drops leading axes of size 1."""
    value = as_value(values, dtype)
    return expand(value.reshape(*value.shape[max(value.rank - len(shape), 0) :]), shape)


@converts(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter(
    x: Value, dim: int, indices: Value, source: Operand, how: str | None = None, include_self: bool = True
) -> Value:
    if indices.numel == 0:
        return x
    indices, updates = indices.ranked(1), as_value(source, x.dtype)
    updates = layout.corner(updates, indices.shape) if updates.rank else expand(updates, indices.shape)
    return _write(x.ranked(1), x.axis(dim), indices, updates, how, include_self).reshape(*x.shape)


@converts(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(x, dim, indices, source, "sum")


@converts(aten.index_copy.default, aten.index_reduce.default)
def index_copy(
    x: Value, dim: int, indices: Value, source: Operand, how: str | None = None, include_self: bool = True
) -> Value:
    axis, target = x.axis(dim), x.ranked(1)
    updates = _fitted(source, replaced(target.shape, axis, indices.numel), x.dtype)
    if (
        how is None and indices.numel == 1
    ):  # As a cache is written. Unlike a scatter, this joins its neighbours' kernel.
        here = equal(along(iota(target.shape[axis]), axis, target.rank), indices.reshape())
        return where(here, updates, target).reshape(*x.shape)
    return _write(target, axis, along(indices, axis, target.rank), updates, how, include_self).reshape(*x.shape)


@converts(aten.index_add.default)
def index_add(x: Value, dim: int, indices: Value, source: Value, alpha: Operand) -> Value:
    if alpha == 0 and not x.dtype.is_floating_point:  # For bools the product may not build (`DECIDED_LOGIC`).
        return x
    return index_copy(x, dim, indices, source if alpha == 1 else source * as_value(alpha, x.dtype), "sum")


@converts(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, indices: Value, value: Operand) -> Value:
    return index_copy(x, dim, from_front(indices, x.ranked(1).shape[dim]), value)


@converts(aten.put.default)
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    places = from_front(indices, x.numel).reshape(-1)
    return _write(x.reshape(-1), 0, places, source.reshape(*places.shape), "sum" if accumulate else None).reshape(
        *x.shape
    )


def _dealt(values: Value, axis: int, mask: Value) -> Value:
    """For each element of a flat mask, the slice of `values` that is its turn if it is set."""
    turns = emit(layers.CumSum(0), mask.to(torch.int32)) - 1
    return windows.read(layout.not_empty(values, axis), axis, turns)


@converts(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value, *, out: Var) -> Value:
    return where(mask, _dealt(source.reshape(-1), 0, expand(mask, out.shape).reshape(-1)).reshape(*out.shape), x)


def _put_by_mask(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """The mask covers the axes from `axis` on. No size here depends on how many of it are set."""
    before, covered, after = x.shape[:axis], x.shape[axis : axis + mask.rank], x.shape[axis + mask.rank :]
    rank = len(before) + 1 + len(after)
    values = values.reshape(*values.shape[max(values.rank - rank, 0) :]).ranked(rank)
    if values.shape[axis] == 1:
        covered = (1,) * mask.rank
    else:
        values = _dealt(values, axis, mask.reshape(-1))
    values = values.reshape(*replaced(values.shape, axis, *covered))
    return where(windows.spread(mask, x, axis + mask.rank - 1), x + values if accumulate else values, x)


@converts(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool, *, out: Var) -> Value:
    values = values.to(out.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(index.dtype == torch.bool for _, index in given):
        if len(given) > 1:
            raise Unsupported("it pairs a mask with other indices, in a way that depends on the data")
        return _put_by_mask(x, *given[0], values, accumulate)
    selection = Selection.of(x, indices)
    flat, axis, places = selection.flat, selection.axis, selection.places
    updates = _fitted(values, replaced(flat.shape, axis, *places.shape), x.dtype)
    updates = updates.reshape(*replaced(flat.shape, axis, places.numel))
    return selection.restored(
        _write(flat, axis, along(places, axis, flat.rank), updates, "sum" if accumulate else None)
    )


def _overwrite(x: Value, axis: int, start: Size, step: Size, source: Value) -> Value:
    size, length = x.shape[axis], source.shape[axis]
    if length == size:
        return source
    if step != 1:
        return _write(x, axis, along(iota(length) * step + start, axis, x.rank), source, None)
    if all(isinstance(number, int) for number in (size, start, length)):
        return layout.concat(
            [narrow(x, axis, 0, start), source, narrow(x, axis, start + length, size - start - length)], axis
        )
    inside = along(windows.within(iota(size) - start, length), axis, x.rank)
    return where(inside, pad(source, {axis: (start, size - start - length)}), x)


@converts(aten.slice_scatter.default)
def slice_scatter(x: Value, source: Value, dim: int, start: "Size | None", end: object, step: Size) -> Value:
    return _overwrite(x, x.axis(dim), slice_start(start, x.shape[dim]), step, source.to(x.dtype))


@converts(aten.select_scatter.default)
def select_scatter(x: Value, source: Value, dim: int, index: Size) -> Value:
    chosen = equal(iota(x.shape[dim]), position(index, x.shape[dim]))
    return where(along(chosen, x.axis(dim), x.rank), source.to(x.dtype).unsqueeze(dim), x)


@converts(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    if source.numel == 0:
        return x
    first, second = x.axis(first), x.axis(second)
    rows, columns = (along(iota(x.shape[axis]), axis, x.rank) for axis in (first, second))
    # The diagonal, stretched to one element for each row, and laid along the rows' axis.
    above = max(-offset, 0)
    source = pad(source.to(x.dtype), {source.rank - 1: (above, x.shape[first] - above - source.shape[-1])})
    order = [*(axis for axis in range(x.rank) if axis not in (first, second)), first, second]
    return where(equal(columns - rows, offset), source.unsqueeze(-1).permute(*map(order.index, range(x.rank))), x)


@converts(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Value, indices: Value, size: list[Size], *, out: Var) -> Value:
    planes, pooled = math.prod(x.shape[: -len(size)]), math.prod(x.shape[-len(size) :])
    empty = full((planes, math.prod(size)), 0, x.dtype)
    return scatter_elements(empty, 1, indices.reshape(planes, pooled), x.reshape(planes, pooled)).reshape(*out.shape)


@converts(aten.histc.default)
def histc(x: Value, bins: int, lowest: float, highest: float) -> Value:
    if x.dtype.is_floating_point and x.dtype != torch.float32:
        raise Unsupported(f"PyTorch's kernels disagree on how to round the bins of {x.dtype}")
    x = x.reshape(-1).to(x.dtype if x.dtype.is_floating_point else torch.int64)  # CUDA has a kernel for integers.
    if x.numel == 0:
        return full((bins,), 0, x.dtype)
    low, high = as_value(lowest, x.dtype), as_value(highest, x.dtype)
    if lowest == highest:
        low, high = reduce("min", x, 0), reduce("max", x, 0)
        low, high = where(low < high, low, low - 1), where(low < high, high, high + 1)
    places = windows.clamped(exact_divide((x - low) * bins, high - low).to(torch.int32), bins)
    return grouping.grouped("sum", ((x >= low) & (x <= high)).to(torch.int32), 0, places, bins)
