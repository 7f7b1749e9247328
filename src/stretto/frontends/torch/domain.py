"""A dense sample of all the sizes that a model must take, on which conditions are tested at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stretto.graph import grids, sizes
from stretto.graph.sizes import Condition, Point, Size, Symbol

Mask = np.ndarray[Any, np.dtype[np.bool_]]

MAX_POINTS = 1 << 16


def _sweep(symbol: Symbol, most: int) -> Any:
    """All of a symbol's values, or as many as allowed: the lowest, then a spread to the highest."""
    if symbol.high - symbol.low < most:
        return np.arange(symbol.low, symbol.high + 1)
    spread = np.linspace(symbol.low + most // 2, symbol.high, most // 2).astype(np.int64)
    return np.concatenate([np.arange(symbol.low, symbol.low + most // 2), spread])


class Domain:
    """Every point if they are few. Otherwise sweeps of each symbol, corners and random points."""

    def __init__(self, symbols: Sequence[Symbol], start: Point) -> None:
        self.symbols = symbols
        if math.prod(s.high - s.low + 1 for s in symbols) <= MAX_POINTS:
            axes = np.meshgrid(*(_sweep(s, MAX_POINTS) for s in symbols), indexing="ij")
            self._columns = {s.name: axis.reshape(-1) for s, axis in zip(symbols, axes, strict=True)}
            return
        random, count = np.random.default_rng(0), MAX_POINTS // 8
        anchors = [start, {s.name: s.low for s in symbols}, {s.name: s.high for s in symbols}]
        blocks = [{**anchor, s.name: _sweep(s, count)} for s in symbols for anchor in anchors]
        blocks.append({s.name: random.choice([s.low, s.low + 1, start[s.name], s.high], count) for s in symbols})
        blocks.append({s.name: random.integers(s.low, s.high + 1, count) for s in symbols})
        blocks.append({s.name: np.arange(count).clip(s.low, s.high) for s in symbols})  # Equal sizes.
        filled = [np.broadcast_arrays(*(block[s.name] for s in symbols)) for block in blocks]
        self._columns = {s.name: np.concatenate([block[i] for block in filled]) for i, s in enumerate(symbols)}

    def _at_each_point(self, size: Size) -> np.ndarray[Any, Any]:
        return grids.evaluate(size, self._columns)

    def where(self, condition: Condition) -> Mask:
        return self._at_each_point(condition)

    def count_values(self, size: Size, mask: Mask) -> int:
        return len(np.unique(self._at_each_point(size)[mask]))

    def nearest(self, mask: Mask, point: Point) -> dict[str, int]:
        (rows,) = mask.nonzero()
        row = rows[np.argmin(sum(abs(column[rows] - point[name]) for name, column in self._columns.items()))]
        return {name: int(column[row]) for name, column in self._columns.items()}

    def extremes(self, mask: Mask) -> list[dict[str, int]]:
        """The largest and the smallest point of `mask`."""
        return self.probes(mask, thorough=False)

    def probes(self, mask: Mask, thorough: bool = True) -> list[dict[str, int]]:
        """The extremes, the two points next to them, and those where each symbol is largest against the others."""
        (rows,) = mask.nonzero()
        if not rows.size:
            return []
        sides = [np.log1p(column[rows]) for column in self._columns.values()]
        volume = sum(sides)
        places = [np.argmax(volume), np.argmin(volume)]
        if thorough:
            ordered = np.argsort(volume, kind="stable")
            places += [*ordered[1:2], *ordered[-2:-1], *(np.argmax(2 * side - volume) for side in sides)]
        return [
            {name: int(column[row]) for name, column in self._columns.items()} for row in dict.fromkeys(rows[places])
        ]


def narrowed(symbol: Symbol, conditions: Sequence[Condition]) -> tuple[int, int]:
    """The range of `symbol` under those `conditions` that concern it alone."""
    own = sizes.all_of(c for c in conditions if set(sizes.symbols(c)) == {symbol})
    if symbol.high - symbol.low >= MAX_POINTS:
        return symbol.low, symbol.high
    domain = Domain([symbol], {})
    ends = [point[symbol.name] for point in domain.extremes(domain.where(own))]
    return min(ends), max(ends)
