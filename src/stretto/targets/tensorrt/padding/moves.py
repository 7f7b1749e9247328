"""Padding rules for the layers that make or move elements. What counts from an axis's end uses its true size."""

import math
from dataclasses import replace

from stretto.graph import sizes
from stretto.graph.sizes import Expr, Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import sampling
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.padding.capacity import capacity, settled
from stretto.targets.tensorrt.padding.padder import (
    Axis,
    Factor,
    NoRule,
    Padded,
    Padder,
    axis_of,
    is_padded,
    lengths,
    pads,
    room,
    unknown,
)  # fmt: skip


@pads(layers.SizeValue)
def size_value(p: Padder, op: layers.SizeValue) -> Padded:
    return Padded(p.reshaped(p.number(p.size(op.size), DType.INT64), ()), ())


@pads(layers.Iota)
def iota(p: Padder, op: layers.Iota) -> Padded:
    (length,) = p.result
    return Padded(p.positions(capacity(length), DType.INT64), ((Factor(length),),))


@pads(layers.Transpose)
def transpose(p: Padder, op: layers.Transpose, x: Padded) -> Padded:
    return Padded(p.emit(op, x.tensor), tuple(x.axes[index] for index in op.order))


def _quotient(whole: Size, part: Size) -> "Size | None":
    quotient = sizes.exact_quotient(whole, part) if part != 0 else None
    return quotient if quotient is None else settled(quotient)


def _front(factors: list[Factor], size: Size) -> tuple[Axis, list[Factor]] | None:
    """The first factors, split if need be, as an axis of that size; and those that are left."""
    taken, left = list[Factor](), list(factors)
    while size != 1 and left:
        factor = left.pop(0)
        inner = _quotient(factor.size, size)
        if isinstance(inner, int) and capacity(size) * inner == capacity(factor.size):
            return axis_of(*taken, replace(factor, size=size)), [Factor(inner)] * (inner != 1) + left
        if (rest := _quotient(size, factor.size)) is None:
            return None
        taken, size = [*taken, factor], rest
    return (axis_of(*taken), left) if size == 1 else None


@pads(layers.Reshape)
def reshape(p: Padder, op: layers.Reshape, x: Padded) -> Padded:
    """Most reshapes only group the factors anew. From the first axis that cuts across one, the elements are moved."""
    axes: list[Axis] = []
    shape, left = p.result, list(axis_of(*(factor for axis in x.axes for factor in axis)))
    while len(axes) < len(shape) - 1 and (found := _front(left, shape[len(axes)])):
        axes.append(found[0])
        left = found[1]
    rest, flat = [(Factor(size),) for size in shape[len(axes) :]], axis_of(*left)
    if len(rest) == 1 and math.prod(lengths(flat)) == shape[-1]:
        axes.append(flat)
    else:
        x = Padded(p.reshaped(x.tensor, (*map(room, axes), room(flat))), (*axes, flat))
        x = p.as_axis(x, len(axes), axis_of(*(factor for axis in rest for factor in axis)))
        axes += rest
    return Padded(p.reshaped(x.tensor, tuple(map(room, axes))), tuple(axes))


def _read(p: Padder, x: Padded, index: int, walk: Shape, mode: str, fill: Tensor | None) -> Padded:
    """One axis of a slice, as a gather. `walk` is its start, length and stride."""
    (start, length, stride), (size,) = walk, lengths(x.axes[index])
    places = p.compute("sum", p.compute("prod", p.positions(capacity(length)), stride), start)
    if mode == "wrap":
        places = p.compute("mod", places, sizes.maximum(size, 1))
    elif mode == "reflect":
        folded = p.compute("mod", places, sizes.maximum(2 * size - 2, 1))
        places = p.compute("min", folded, p.compute("sub", 2 * size - 2, folded))
    elif mode == "clamp":
        places = p.compute("min", places, size - 1)
    x = p.gathered(x, index, places, (Factor(length),))
    if fill is None:
        return x
    rank, inside = x.tensor.rank, p.compute("and", p.compute("greater", places, -1), p.compute("less", places, size))
    chosen = p.emit(layers.Select(), p.along(inside, index, rank), x.tensor, p.reshaped(fill, (1,) * rank))
    return Padded(chosen, unknown(x.axes))


@pads(layers.Slice)
def slice_(p: Padder, op: layers.Slice, x: Padded, *fill: Padded) -> Padded:
    value = fill[0].tensor if fill else None
    fixed: dict[int, Shape] = {}
    for index, walk in enumerate(zip(p.shape(op.start), p.result, p.shape(op.stride), strict=True)):
        if walk == (0, math.prod(lengths(x.axes[index])), 1):
            continue
        x = p.compact(x, [index])
        reads_the_end = is_padded(x.axes[index]) and op.mode in ("clamp", "reflect", "wrap")
        if reads_the_end or isinstance(walk[0], Expr) or isinstance(walk[2], Expr):
            x = _read(p, x, index, walk, op.mode, value)
        else:
            fixed[index] = walk
    if not fixed:
        return x
    x = x if value is None else Padded(p.masked(x, fixed, value).tensor, unknown(x.axes))
    axes = tuple((Factor(fixed[index][1]),) if index in fixed else axis for index, axis in enumerate(x.axes))
    start, _, stride = zip(*(fixed.get(index, (0, 0, 1)) for index in range(len(axes))), strict=True)
    shape, mode = tuple(map(room, axes)), op.mode
    if not math.prod(shape) or not math.prod(x.tensor.shape):
        start, stride = (0,) * len(axes), (1,) * len(axes)
    ends = (
        (a + (n - 1) * step, size) for a, n, step, size in zip(start, shape, stride, x.tensor.shape, strict=True) if n
    )
    if mode == "strict_bounds" and not all(0 <= last < size for last, size in ends):
        mode, value = "fill", p.constant(0, x.tensor.dtype)  # Only the padding reaches past the edge.
    return Padded(p.emit(layers.Slice(start, shape, stride, mode), x.tensor, *filter(None, [value])), axes)


@pads(layers.Concat)
def concat(p: Padder, op: layers.Concat, *given: Padded) -> Padded:
    others = {index: size for index, size in enumerate(p.result) if index != op.axis}
    parts, axes = p.aligned([p.compact(x, [op.axis]) for x in given if room(x.axes[op.axis])] or given[:1], others)
    whole = p.emit(op, *(x.tensor for x in parts)) if len(parts) > 1 else parts[0].tensor
    axis, true = (Factor(p.result[op.axis]),), [math.prod(lengths(x.axes[op.axis])) for x in parts[:-1]]
    x = Padded(whole, tuple(axes.get(index, (Factor(size),)) for index, size in enumerate(whole.shape)))
    if not any(isinstance(size, Expr) for size in true):
        return p.placed(whole, x.with_axis(whole, op.axis, axis).axes)
    places = p.positions(room(axis))
    for count, size in enumerate(true, 1):  # Past a part's true end, step over its padding.
        past = p.cast(p.compute("greater", p.positions(room(axis)), sum(true[:count]) - 1), DType.INT32)
        places = p.compute("sum", places, p.compute("prod", past, capacity(size) - size))
    return p.gathered(x, op.axis, places, axis)


def _safe(p: Padder, indices: Padded, place: int = 0) -> Tensor:
    return p.masked(indices, range(len(indices.axes)), place).tensor


def _with_a_place(p: Padder, x: Padded, index: int) -> Tensor:
    """Even an empty axis needs a place for the indices in the padding to point at."""
    return p.fitted(x.tensor, layers.replaced(x.tensor.shape, index, max(room(x.axes[index]), 1)))


@pads(layers.Gather)
def gather(p: Padder, op: layers.Gather, x: Padded, indices: Padded) -> Padded:
    x = p.compact(x, [op.axis])
    return x.with_axis(p.emit(op, _with_a_place(p, x, op.axis), _safe(p, indices)), op.axis, *unknown(indices.axes))


@pads(layers.GatherElements)
def gather_elements(p: Padder, op: layers.GatherElements, x: Padded, indices: Padded) -> Padded:
    x = p.compact(x, [op.axis])
    for index in set(range(len(x.axes))) - {op.axis}:
        x = p.as_axis(x, index, indices.axes[index])
    return Padded(p.emit(op, _with_a_place(p, x, op.axis), _safe(p, indices)), unknown(indices.axes))


@pads(layers.ScatterElements)
def scatter(p: Padder, op: layers.ScatterElements, x: Padded, indices: Padded, updates: Padded) -> Padded:
    """The updates in the padding go to a spare place past the end."""
    x, indices = (p.compact(part, range(len(x.axes))) for part in (x, indices))
    updates = p.as_shape(updates, tuple(axis[0].size for axis in indices.axes))
    spare = room(x.axes[op.axis])
    shape = layers.replaced(x.tensor.shape, op.axis, spare + any(map(is_padded, indices.axes)))
    target = p.fitted(x.tensor, list(map(max, shape, indices.tensor.shape)))
    return p.placed(p.emit(op, target, _safe(p, indices, spare), updates.tensor), unknown(x.axes))


@pads(sampling.Resize)
def resize(p: Padder, op: sampling.Resize, x: Padded) -> Padded:
    if any(isinstance(size, Expr) for size in p.result[2:]):
        raise NoRule("where it reads depends on the size of its result", p.result[2:])
    resized = p.emit(replace(op, size=p.result[2:]), x.tensor)
    return Padded(resized, (*unknown(x.axes[:2]), *((Factor(size),) for size in p.result[2:])))


@pads(sampling.GridSample)
def grid_sample(p: Padder, op: sampling.GridSample, x: Padded, grid: Padded) -> Padded:
    if any(map(is_padded, x.axes[2:])):
        raise NoRule(
            "its coordinates are relative to the size of the image", (*lengths(x.axes[2]), *lengths(x.axes[3]))
        )
    grid = p.as_axis(p.as_axis(grid, 0, x.axes[0]), 3, (Factor(2),))
    return Padded(p.emit(op, x.tensor, _safe(p, grid)), unknown((*x.axes[:2], *grid.axes[1:3])))
