"""Running sums, products and extremes. TensorRT has only the sum."""

from collections.abc import Callable
from functools import partial

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import is_nan, maximum, where
from stretto.targets.tensorrt.builder.layout import along, concat, expand, gather, iota, narrow
from stretto.targets.tensorrt.builder.value import Value, emit
from stretto.targets.tensorrt.converters.logarithm import logaddexp
from stretto.targets.tensorrt.converters.registry import aten, converts

MAX_DIFFERENCES = 8
"""Well short of the number that stalls a build (`SLOW_DIFFERENCES`)."""


def _scan(combine: Callable[[list[Value], list[Value]], list[Value]], parts: list[Value], dim: int) -> list[Value]:
    """Each round combines every element with the one a doubling distance before it."""
    x = parts[0]
    if not x.rank:
        return parts
    position = iota(x.shape[dim])
    for bit in range(int(sizes.bounds(x.shape[dim])[1] - 1).bit_length()):
        earlier = [gather(part, dim, maximum(position - 2**bit, 0)) for part in parts]
        reaches = along(position >= 2**bit, x.axis(dim), x.rank)
        parts = [where(reaches, new, old) for new, old in zip(combine(earlier, parts), parts, strict=True)]
    return parts


def _accumulator(x: Value, dtype: torch.dtype) -> Value:
    return x.to(dtype).to(torch.float32 if dtype.is_floating_point else torch.int64)


@converts(aten.cumsum.default)
def cumsum(x: Value, dim: int, *, out: Var) -> Value:
    x = _accumulator(x, out.dtype)
    return emit(layers.CumSum(x.axis(dim)), x) if x.rank else x


@converts(aten.cumprod.default)
def cumprod(x: Value, dim: int, *, out: Var) -> list[Value]:
    return _scan(lambda a, b: [a[0] * b[0]], [_accumulator(x, out.dtype)], dim)


@converts(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Value, dim: int) -> list[Value]:
    return _scan(lambda a, b: [logaddexp(a[0], b[0])], [x.widened()], dim)


@converts(aten.diff.default)
def diff(x: Value, times: int, dim: int, before: Value | None, after: Value | None) -> Value:
    if times > MAX_DIFFERENCES:
        raise Unsupported(f"TensorRT is too slow to build more than {MAX_DIFFERENCES} differences in a row")
    x = concat([part for part in (before, x, after) if part is not None], dim) if times else x
    whole = x.shape[dim]
    for done in range(1, times + 1):
        earlier, later = (narrow(x, dim, start, sizes.maximum(whole - done, 0)) for start in (0, 1))
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


def _running_extreme(largest: bool, x: Value, dim: int) -> list[Value]:
    def combine(earlier: list[Value], later: list[Value]) -> list[Value]:
        wins = (later[0] >= earlier[0] if largest else later[0] <= earlier[0]) | is_nan(later[0])
        return [where(wins, new, old) for new, old in zip(later, earlier, strict=True)]

    positions = along(iota(x.shape[dim]), x.axis(dim), x.rank) if x.rank else iota(1).reshape()
    return _scan(combine, [x, expand(positions, x.shape)], dim)


converts(aten.cummax.default)(partial(_running_extreme, True))
converts(aten.cummin.default)(partial(_running_extreme, False))
