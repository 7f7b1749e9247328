"""Chooses buckets: one at a time, each the one that saves the most time over a set of calls."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stretto.graph import grids, sizes
from stretto.graph.grids import Array
from stretto.graph.sizes import Condition, Point, Symbol
from stretto.targets.tensorrt.cost import Cost, product
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.padding.capacity import ranged_symbols
from stretto.targets.tensorrt.step import Padding, Ranges

SAMPLES, MAX_CANDIDATES = 512, 2048
MAX_EXACT_VALUES = 8
"""A symbol that cannot be padded gets buckets for all its values if it has this few, and else for its tuned one."""
RESHAPING = 0.01
"""The seconds that a dynamic engine loses, on top of running half as fast, when its shape changes."""
EXACT = 0.9
"""The share of its time that a bucket takes if it is for one size, and so has no masks."""
MIN_SAVING = 2e-6
"""Seconds of the average call. A bucket that saves less is not worth its memory, however quick the model."""
_STEPS = ((8, 9, 10, 11, 12, 13, 14, 15), (8, 10, 12, 14), (8, 12), (8,))
"""Sizes that suit GPUs are these, times a power of two. The first that gives few enough candidates is used."""


@dataclass(frozen=True)
class Calls:
    points: Array
    """A row for each call, with a column for each symbol."""
    weights: Array


def contains(ranges: Ranges, point: Point) -> bool:
    return all(low <= point[name] <= top for name, low, top in ranges)


def _spread(symbol: Symbol, shares: Array) -> Array:
    """Values of which as many lie in 1..2 as in 16..32: small sizes are the common ones."""
    shift = max(1 - symbol.low, 0)
    low, end = symbol.low + shift, symbol.high + shift + 1
    return np.asarray(low * (end / low) ** shares, np.int64).clip(low, end - 1) - int(shift)  # type: ignore[no-any-return]


class Ladder:
    """The choice for one engine, at the sizes where `condition` holds and the `fixed` symbols have their values."""

    def __init__(self, graph: Graph, padding: Padding, condition: Condition, fixed: Mapping[str, int] = {}) -> None:
        self._graph, self._condition = graph, sizes.substitute(condition, fixed)
        self._unpadded = {entry.symbol for entry in padding.unpadded}
        self.symbols = [
            Symbol(s.name, *[fixed[s.name]] * 3) if s.name in fixed else s for s in ranged_symbols(padding.sizes)
        ]
        self._names = [symbol.name for symbol in self.symbols]

    def _columns(self, points: Array) -> dict[str, Array]:
        return dict(zip(self._names, points.T, strict=True))

    def _valid(self, points: Array) -> Array:
        """The points at which the condition holds, for some value of any symbol that this engine does not have."""
        others = {s for s in sizes.symbols(self._condition) if s.name not in self._names}
        shares = np.linspace(0, 1, 64)[:, None]
        columns = {s.name: np.vstack([[[s.tuned]], _spread(s, shares)]) for s in others} | self._columns(points)
        return points[np.atleast_2d(grids.evaluate(self._condition, columns)).any(0)]

    @cached_property
    def samples(self) -> Array:
        """Valid points, half of them spread evenly and half towards the small, with each symbol's ends among them."""
        random = np.random.default_rng(0)
        columns = [_spread(s, random.random(8 * SAMPLES)) for s in self.symbols]
        for column, s in zip(columns, self.symbols, strict=True):
            column[::2] = random.integers(s.low, s.high + 1, 4 * SAMPLES)
            column[: SAMPLES // 8] = random.choice([s.low, s.tuned, s.high], SAMPLES // 8)
            column[:2] = s.tuned, s.high
        return self._valid(np.stack(columns, 1))[:SAMPLES]

    def inside(self, ranges: Ranges) -> dict[str, int]:
        """A valid point in a bucket, with padding along as many symbols as can be."""
        _, lows, tops = map(np.array, zip(*ranges, strict=True))
        found = self._valid(np.vstack([np.maximum(tops - 1, lows), self.samples]))
        found = found[((lows <= found) & (found <= tops)).all(1)]
        best = max(found, key=lambda point: ((point < tops).sum(), point.sum()), default=tops)
        return dict(zip(self._names, best.tolist(), strict=True))

    def is_covered_by(self, buckets: Sequence[Ranges]) -> bool:
        return bool(self._within(buckets, self.samples).any(0).all())

    def expected_calls(self) -> Calls:
        """With no traffic to go by, a small call is taken to be more common than a large one, and a size of 1 too."""
        points = self.samples.copy()
        for index, symbol in enumerate(self.symbols):
            if symbol.name in self._unpadded and len(np.unique(points[:, index])) > MAX_EXACT_VALUES:
                points[:, index] = symbol.tuned
        points = self._valid(points)
        return Calls(points, self._cost(self._columns(points)) ** -0.25 * np.where((points == 1).any(1), 4, 1))

    def calls(self, counted: Sequence[tuple[Point, int]]) -> Calls:
        points = np.array([[point[name] for name in self._names] for point, _ in counted])
        return Calls(points, np.array([count for _, count in counted]))

    @cached_property
    def _cost(self) -> Cost:
        return Cost(self._graph)

    def seconds(self, buckets: Sequence[Ranges], exact_share: float = EXACT) -> Array:
        bounds = self._bounds(buckets)
        exact = (bounds[..., 0] == bounds[..., 1]).all(1)
        return self._cost(self._columns(bounds[..., 1])) * np.where(exact, exact_share, 1)

    def _bounds(self, buckets: Sequence[Ranges]) -> Array:
        return np.array([[ends for _, *ends in ranges] for ranges in buckets], np.int64).reshape(
            -1, len(self._names), 2
        )

    def _within(self, buckets: Sequence[Ranges], points: Array) -> Array:
        bounds = self._bounds(buckets)[:, None]
        return np.asarray(((bounds[..., 0] <= points) & (points <= bounds[..., 1])).all(2))

    def _candidates(self, calls: Calls, max_bytes: float) -> list[Ranges]:
        def tops(symbol: Symbol, seen: Array, steps: Sequence[int]) -> list[int]:
            if symbol.name in self._unpadded:
                return list(dict.fromkeys(seen.tolist()))[:32]
            rounded = {(step << power) // 8 for step in steps for power in range(int(abs(seen).max()).bit_length())}
            ends = {int(seen.max()), max(int(seen.min()), min(1, symbol.high))}
            return sorted(ends | {top for top in rounded if seen.min() <= top <= seen.max()})

        for steps in _STEPS:
            axes = [tops(symbol, seen, steps) for symbol, seen in zip(self.symbols, calls.points.T, strict=True)]
            if math.prod(map(len, axes)) <= MAX_CANDIDATES:
                corners = list(itertools.product(*axes))
                break
        else:
            random = np.random.default_rng(0)
            corners = list(zip(*([axis[-1], *random.choice(axis, MAX_CANDIDATES)] for axis in axes), strict=True))
        points = np.array(corners)
        # The model may fail at a corner though it works on both sides of it. The widest one is needed all the same.
        points = np.vstack([self._valid(points), points[points.sum(1).argmax()]])
        staged = sum(4 * product(t.shape, self._columns(points)) for t in (*self._graph.inputs, *self._graph.outputs))
        return [
            tuple(
                (s.name, top if s.name in self._unpadded else s.low, top)
                for s, top in zip(self.symbols, row, strict=True)
            )
            for row in points[staged <= max_bytes].tolist()
        ]

    def choose(
        self, calls: Calls, have: Sequence[Ranges], most: int, min_gain: float, max_bytes: float, exact: int = 0
    ) -> list[Ranges]:
        """Up to `most` more buckets, each of which saves `min_gain` of the calls' time.

        None has inputs and outputs of over `max_bytes`. The first `exact` calls may get a bucket to themselves.
        """
        if not len(calls.points):
            return []
        own = [tuple(zip(self._names, row, row, strict=True)) for row in calls.points[:exact].tolist()]
        buckets = [*have, *self._candidates(calls, max_bytes), *own]
        seconds = self.seconds(buckets, EXACT if exact else 1)
        times = np.where(self._within(buckets, calls.points), seconds[:, None], np.inf)
        dynamic = 2 * self._cost(self._columns(calls.points)) + RESHAPING

        def outcomes(chosen: Sequence[int]) -> tuple[Array, Array, int]:
            """With each bucket added to those: the calls that none takes, the total time, and which bucket is best."""
            after = np.minimum(times, times[[*range(len(have)), *chosen]].min(0, initial=np.inf))
            missed, totals = np.isinf(after).sum(1), np.where(np.isinf(after), dynamic, after) @ calls.weights
            # Taking every call comes first, as a shape that a dynamic engine has never seen costs far more still.
            return missed, totals, int(np.lexsort((totals, missed))[0])

        chosen: list[int] = []
        while len(chosen) < most and len(buckets) > len(have):
            missed, totals, best = outcomes(chosen)
            known = chosen[-1] if chosen else 0  # Adding one that is there already changes nothing.
            enough = max(totals[known] * min_gain, calls.weights.sum() * MIN_SAVING)
            if (chosen or have) and missed[best] == missed[known] and totals[known] - totals[best] < enough:
                break
            chosen.append(best)
        for index in reversed(range(len(chosen))):  # An early choice was made without the later ones in mind.
            chosen[index] = outcomes(chosen[:index] + chosen[index + 1 :])[2]
        return [buckets[index] for index in dict.fromkeys(chosen) if index >= len(have)]
