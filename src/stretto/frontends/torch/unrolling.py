"""Gives up a trace as soon as it is plain that the model loops over a wide range of sizes in Python."""

from collections.abc import Collection
from typing import Any

from stretto.frontends.torch.domain import Domain
from stretto.frontends.torch.symbolic import defined
from stretto.frontends.torch.trace import Abandoned
from stretto.graph import sizes
from stretto.graph.sizes import Condition

MANY = 128
"""A shorter loop is traced to its end, since what follows it may rule out most of the range."""


class Unrolling(Abandoned):
    def __init__(self, decision: Condition, where: str, point: dict[str, int]) -> None:
        """`point` is one at which the decision fails."""
        self.decision, self.where, self.point = decision, where, point


class LoopWatcher:
    """Follows the sizes that are still on the traced path, and counts the paths that have left it."""

    def __init__(self, domain: Domain, optional: Collection[str]) -> None:
        self._domain, self._optional = domain, optional
        self._on_path, self._left = domain.where(True), 0

    def __call__(self, size: Any, answer: Any, where: str) -> None:
        if any(symbol.name in self._optional for symbol in sizes.symbols(size)):
            return
        size = defined(size)
        if sizes.kind_of(size) is bool:
            decision, others = size if answer else sizes.apply("not", size), 1
        else:
            value = int(answer) if sizes.kind_of(size) is int else float(answer)
            decision = sizes.apply("eq", size, value)
            others = self._domain.count_values(size, self._on_path) - 1 if value > MANY else 1
        leaving = self._on_path & ~self._domain.where(decision)
        if leaving.any():
            self._on_path, self._left = self._on_path & ~leaving, self._left + others
            if self._left > MANY:
                raise Unrolling(decision, where, self._domain.extremes(leaving)[0])
