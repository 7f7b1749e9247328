"""How much room a size needs in a bucket. The bucket's ranges are the bounds of the size's symbols."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from stretto.graph import grids, sizes
from stretto.graph.sizes import Call, Expr, Size, Symbol
from stretto.targets.tensorrt.layers.graph import SHAPE_ARITHMETIC, Graph
from stretto.targets.tensorrt.step import Ranges

MAX_POINTS = 1 << 16
"""Up to this many, a size is worked out at each point. Past it, its bounds stand in, which may be too wide."""


def _has_range(symbol: Symbol) -> bool:
    return sizes.kind_of(symbol) is int and math.isfinite(symbol.high - symbol.low)


def _values(size: Any) -> Any:
    """The size at every point of its symbols' ranges, or None if there are too many."""
    symbols = list(dict.fromkeys(sizes.symbols(size)))
    if not all(map(_has_range, symbols)) or math.prod(s.high - s.low + 1 for s in symbols) > MAX_POINTS:
        return None
    axes = np.ix_(*(np.arange(s.low, s.high + 1) for s in symbols))
    return grids.evaluate(size, {symbol.name: axis for symbol, axis in zip(symbols, axes, strict=True)})


@lru_cache(4096)
def extremes(size: Size) -> tuple[int, int]:
    values = _values(size) if isinstance(size, Expr) else None
    return sizes.bounds(size) if values is None else (int(values.min()), int(values.max()))


def capacity(size: Size) -> int:
    return max(extremes(size)[1], 0)


def settled(size: Size) -> Size:
    """The size as a number, if it has only one value."""
    low, high = extremes(size)
    return low if low == high else size


def true_sizes(graph: Graph) -> tuple[Expr, ...]:
    """The sizes that the host works out for a bucket. Any other that it needs is simple arithmetic on these."""

    def used(inner: Graph) -> Iterator[Any]:
        yield from (size for tensor in inner.inputs for size in tensor.shape)
        for layer in inner.layers:
            yield from layer.sizes()
            yield from (size for tensor in layer.outputs for size in tensor.shape)
            yield from (size for body in layer.bodies().values() for size in used(body))

    def operands(size: Any) -> Iterator[Any]:
        if isinstance(size, Call) and size.function in SHAPE_ARITHMETIC:
            yield from (operand for arg in size.args for operand in operands(arg))
        elif isinstance(size, Expr) and math.isfinite(sizes.bounds(size)[1] - sizes.bounds(size)[0]):
            yield size

    whole = dict.fromkeys(size for size in used(graph) if isinstance(size, Expr))
    return tuple(whole | dict.fromkeys(operand for size in whole for operand in operands(size)))


def ranged_symbols(true: Any) -> list[Symbol]:
    """The symbols that a bucket has a range for: all but the floats and unbounded numbers read out of tensors."""
    return [symbol for symbol in dict.fromkeys(sizes.symbols(true)) if _has_range(symbol)]


def narrowed(ranges: Ranges) -> dict[str, Size]:
    """What to substitute for each symbol inside a bucket."""
    return {name: low if low == top else Symbol(name, low, top, top) for name, low, top in ranges}
