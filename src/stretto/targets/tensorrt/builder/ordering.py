"""Sorting and searching along the last axis."""

import math
from collections.abc import Callable
from typing import Literal

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import is_nan, minimum, reduce, remainder, unary, where
from stretto.targets.tensorrt.builder.layout import (
    along,
    expand,
    full,
    gather,
    gather_elements,
    iota,
    narrow,
    not_empty,
    pad,
    scatter_elements,
)
from stretto.targets.tensorrt.builder.value import Value, binary, emit_all, equal

MAX_SORTED = 1 << 18
"""Merging costs the square of the length. Past this one, PyTorch's sort is the better choice."""


def extreme(dtype: torch.dtype, largest: bool) -> float:
    """The value that no other of this type passes."""
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return largest if dtype == torch.bool else torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def least_place(function: Literal["max", "min"], x: Value, axis: int, places: Value, most: Size) -> Value:
    """Of the `places`, which go up to `most`, the least at which `x` is extreme or NaN. The axis is dropped.

    No float need equal the extreme (`RECOMPUTED_OPERAND`), so one number ranks each by its distance and its place.
    """
    best = reduce(function, x, axis, keep=True)
    dtype, stride = (torch.int32, 2**23) if sizes.known(most < 2**23) else (torch.int64, 2**55)
    if not x.dtype.is_floating_point:
        distance = (~equal(x, best)).to(dtype)
    else:  # The logarithm of a float32 lies between -104 and 89.
        gap = abs(best.widened() - x.widened())
        level = binary("min", binary("max", (unary("log", gap) + 110).to(torch.int32), 1), 255)
        distance = where(equal(x, best) | is_nan(x), 0, where(gap < math.inf, level, 255)).to(dtype)
    return remainder(reduce("min", distance * stride + places.to(dtype), axis), stride)


def bisect(rows: Value, shape: sizes.Shape, goes_before: Callable[[Value], Value]) -> Value:
    """For each query, how many elements at the front of its row `goes_before` holds for.

    The queries have the given shape, with the leading axes of `rows` unless that is one vector.
    """
    length = rows.shape[-1]
    rows = pad(rows, {rows.rank - 1: (0, 1)})  # A search that has ended may stand past the last element.
    low, high = full(shape, 0, torch.int32), full(shape, length, torch.int32)
    for _ in range(sizes.bounds(length)[1].bit_length()):
        middle = binary("div", low + high, 2)
        before = goes_before(gather(rows, 0, middle) if rows.rank == 1 else gather_elements(rows, -1, middle))
        low, high = where(before, minimum(middle + 1, high), low), where(before, high, middle)
    return low


def _keys(x: Value) -> Value:
    """Numbers that TensorRT orders as PyTorch orders `x`: NaN above infinity, and both zeros equal."""
    if not x.dtype.is_floating_point:
        return x.to(torch.int32) if x.dtype == torch.bool else x
    x, top = x.widened(), torch.finfo(torch.float32).max
    # To make room, the largest finite float32 ties with the one below it.
    finite = where(equal(x, 0), 0, minimum(x, top - 2.0**104))
    return where(unary("isnan", x), math.inf, where(x > top, top, finite))


def _merged_order(keys: Value, largest: bool) -> Value:
    """Orders rows too long for TensorRT in runs, then finds each element's place in every run."""
    (rows, length), run = keys.shape, layers.MAX_TOP_K
    if (most := sizes.bounds(length)[1]) > MAX_SORTED:
        raise Unsupported(f"it sorts up to {most} elements, and an engine sorts at most {MAX_SORTED}")
    count = (length + run - 1) // run
    padded = pad(keys, {1: (0, count * run - length)}, value=extreme(keys.dtype, not largest))
    runs, order = emit_all(layers.TopK(run, 2, largest), padded.reshape(rows, count, run))
    queries, place = runs.reshape(rows, 1, count * run), iota(count * run)
    own, other = binary("div", place, run), along(iota(count), 1, 3)

    def goes_before(key: Value) -> Value:
        return (key > queries if largest else key < queries) | (equal(key, queries) & (other < own))

    ahead = where(equal(other, own), place - own * run, bisect(runs, (rows, count, count * run), goes_before))
    sources = (order + other * run).reshape(rows, count * run)
    return scatter_elements(sources, 1, reduce("sum", ahead, 1), sources)


def order(x: Value, k: Size, largest: bool) -> Value:
    """The positions of each row's `k` smallest or largest elements, in order. Equal ones keep theirs."""
    *leading, length = x.shape
    if length == 1:
        return expand(iota(k), (*leading, k))
    keys = not_empty(_keys(x).reshape(math.prod(leading), length), 1)
    if sizes.known(k <= layers.MAX_TOP_K):
        found = emit_all(layers.TopK(sizes.maximum(k, 1), 1, largest), keys)[1]
    else:
        found = _merged_order(keys, largest)
    return narrow(found, 1, 0, k).reshape(*leading, k)
