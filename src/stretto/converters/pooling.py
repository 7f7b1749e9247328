"""Pooling in one to three dimensions."""

import math
from functools import partial, reduce
from typing import Literal

import torch

from stretto.aten.graph import Var
from stretto.builder import elementwise
from stretto.builder.elementwise import maximum, minimum, where
from stretto.builder.layout import gather, iota, narrow, pad
from stretto.builder.value import Value, binary, emit
from stretto.converters.convolution import Sizes, per_axis
from stretto.converters.registry import aten, converts
from stretto.ir import layers, sizes
from stretto.ir.sizes import Size


def pool(
    function: Literal["max", "average"],
    x: Value,
    window: tuple[int, ...],
    stride: tuple[int, ...],
    amounts: list[tuple[int, int]],
) -> Value:
    """TensorRT's pooling over the last axes, with `amounts` of padding around each."""
    count = len(window)
    leading = x.shape[:-count]
    x = x.ranked(count + 2)
    if count == 1:
        x, window, stride, amounts = x.unsqueeze(2), (1, *window), (1, *stride), [(0, 0), *amounts]
    before, after = zip(*amounts, strict=True)
    pooled = emit(layers.Pool(stride, before, after, function, window), x)
    return pooled.reshape(*leading, *pooled.shape[-count:])


def max_pool(
    count: int, x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool, *, out: Var
) -> Value:
    window, steps, before, gaps = (per_axis(given, count) for given in (kernel, stride or kernel, padding, dilation))
    axes = range(x.rank - count, x.rank)
    amounts: list[tuple[Size, Size]] = []
    for axis, size, step, low, gap in zip(axes, window, steps, before, gaps, strict=True):
        reach = (out.shape[axis] - 1) * step + (size - 1) * gap + 1
        amounts.append((low, sizes.maximum(reach - low - x.shape[axis], 0) if ceil_mode else low))
    native = x.dtype.is_floating_point and max(gaps) == 1
    if native and all(isinstance(high, int) for _, high in amounts):
        return pool("max", x, window, steps, [(int(low), int(high)) for low, high in amounts])
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    x = pad(x, dict(zip(axes, amounts, strict=True)), value=lowest)
    if native:
        return pool("max", x, window, steps, [(0, 0)] * count)
    for axis, size, step, gap in zip(axes, window, steps, gaps, strict=True):
        x = reduce(maximum, [narrow(x, axis, tap * gap, out.shape[axis], step) for tap in range(size)])
    return x


def _adaptive_mean(x: Value, axis: int, count: Size) -> Value:
    """Means of `count` windows along an axis. They overlap, and differ in length, when it does not divide."""
    size = x.shape[axis]
    windows = iota(count).unsqueeze(1)
    start, end = (
        binary("floor_div", windows * size, count),
        binary("floor_div", (windows + 1) * size + (count - 1), count),
    )
    taps = start + iota((size + count - 1) // count + 1)
    trailing = (1,) * (x.rank - 1 - axis)
    inside = (taps < end).reshape(*taps.shape, *trailing)
    taken = where(inside, gather(x.widened(), axis, minimum(taps, size - 1)), 0)
    return elementwise.reduce("sum", taken, axis + 1) / (end - start).reshape(count, *trailing)


def adaptive_avg_pool(count: int, x: Value, *, out: Var) -> Value:
    axes = range(x.rank - count, x.rank)
    if whole := [axis for axis in axes if out.shape[axis] == 1]:
        x = elementwise.reduce("avg", x, whole, keep=True)
    if x.shape == out.shape:
        return x
    pairs = [(x.shape[axis], out.shape[axis]) for axis in axes]
    if all(isinstance(size, int) and isinstance(wanted, int) and size % wanted == 0 for size, wanted in pairs):
        window = tuple(int(size // wanted) for size, wanted in pairs)
        if math.prod(window) < layers.MAX_POOL_WINDOW:
            return pool("average", x.widened(), window, window, [(0, 0)] * count)
    for axis in axes:
        x = x if x.shape[axis] == out.shape[axis] else _adaptive_mean(x, axis, out.shape[axis])
    return x


for _count in (1, 2, 3):
    converts(getattr(aten, f"max_pool{_count}d").default)(partial(max_pool, _count))
    converts(getattr(aten, f"adaptive_avg_pool{_count}d").default)(partial(adaptive_avg_pool, _count))
for _count in (2, 3):
    converts(getattr(aten, f"_adaptive_avg_pool{_count}d").default)(partial(adaptive_avg_pool, _count))
