"""What a precision can give: how far the source itself moves when its products are rounded.

Only the digits are cut, and not the range, so an overflow or an underflow is never put down to rounding.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var, leaves
from stretto.graph.interpreter import Interpreter
from stretto.graph.passes.precision import PRODUCTS
from stretto.graph.sizes import Point
from stretto.runtime.calls import copied
from stretto.verification.compare import error, overall_error

ROOM = 4
"""An engine also rounds between products, and TensorRT may add up a product in the narrow type."""
USELESS = 0.2
"""An overall error past this is a failure, whatever its cause."""

_CPU = torch.device("cpu")
_SCALES = (1.0, 1.19, 1.41, 1.68)
"""Scaling before rounding gives other errors of the same size. The worst element differs much among them."""


def kept_bits(precision: str | None, dtypes: Iterable[str], on_gpu: bool) -> int | None:
    """The bits after the leading one that products keep, or None if they keep all of float32's."""
    used = set(dtypes)
    if precision == "bf16" or "bfloat16" in used:
        return 7
    return 10 if precision or on_gpu or "float16" in used else None


def _rounded(x: torch.Tensor, bits: int, scale: float) -> torch.Tensor:
    if x.dtype == torch.float64 or not x.is_floating_point():
        return x
    unit = 1 << (23 - bits)
    near = (((x.float() * scale).view(torch.int32) + unit // 2) & -unit).view(torch.float32) / scale
    return torch.where(near.isfinite() & x.isfinite(), near, x).to(x.dtype)


@dataclass(frozen=True)
class Drift:
    worst: float = 0.0
    overall: float = 0.0

    @classmethod
    def of(cls, actual: torch.Tensor, expected: torch.Tensor) -> "Drift":
        if actual.shape != expected.shape:
            return cls()
        return cls(error(actual, expected), overall_error(actual, expected))

    def explains(self, found: "Drift") -> bool:
        return found.worst <= ROOM * self.worst and found.overall <= ROOM * self.overall < math.inf


@dataclass(frozen=True)
class Experiment:
    """One call of the source's trace, run exactly and with rounding."""

    graph: AtenGraph
    leaves: Sequence[Any]
    point: Point
    bits: int | None
    products: Sequence[Node]
    """Those that the compiled model rounds."""

    @cached_property
    def exact(self) -> dict[Var, torch.Tensor]:
        return self.run((), keeps_all=True)

    @cached_property
    def results(self) -> list[Var]:
        given = leaves([self.graph.outputs, list(self.graph.writes.values())])
        return [var for var in given if isinstance(var, Var) and var in self.exact]

    def run(self, rounded: Collection[Node], scale: float = 1.0, keeps_all: bool = False) -> dict[Var, torch.Tensor]:
        chosen, made = set(rounded), {var for node in rounded for var in node.outputs}

        def before(node: Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(operand(node, *pair) for pair in zip(node.args, args, strict=True))

        def operand(node: Node, leaf: Any, value: Any) -> Any:
            if isinstance(leaf, tuple | list):
                return [operand(node, *pair) for pair in zip(leaf, value, strict=True)]
            is_rounded = self.bits and isinstance(leaf, Var) and (node in chosen or leaf in made)
            return _rounded(value, self.bits or 0, scale) if is_rounded else value

        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            interpreter = Interpreter(_CPU, keeps_all, before)
            return interpreter.run(self.graph, copied(self.leaves, _CPU), self.point, self.graph.state).values

    def _drifts(self, wanted: Iterable[Var], keeps_all: bool) -> dict[Var, Drift]:
        found = dict.fromkeys(wanted, Drift())
        for scale in _SCALES if self.bits and self.products else ():
            values = self.run(self.products, scale, keeps_all)
            for var, old in found.items():
                new = Drift.of(values[var], self.exact[var])
                found[var] = Drift(max(old.worst, new.worst), max(old.overall, new.overall))
        return found

    @cached_property
    def inner_drifts(self) -> dict[Var, Drift]:
        return self._drifts((var for node in self.graph.nodes for var in node.outputs), keeps_all=True)

    @cached_property
    def _result_drifts(self) -> dict[Var, Drift]:
        return self._drifts(self.results, keeps_all=False)

    def drift_of(self, expected: torch.Tensor) -> Drift:
        """How far rounding moves one of the source's results. A trace does not name them, so it is found by value."""
        alike = [var for var in self.results if self.exact[var].shape == expected.shape]
        nearest = min(alike, key=lambda var: overall_error(self.exact[var], expected), default=None)
        return Drift() if nearest is None else self._result_drifts[nearest]

    def sensitive(self, worst: float, most: int) -> list[Node]:
        """At most `most` products that, left exact, bring every result within `worst`. Empty if there are none such."""
        harmless: list[Node] = []
        found: list[Node] = []
        groups = [list(self.products)]
        while groups and len(found) <= most:
            group = groups.pop()
            values = self.run([*harmless, *group])
            if all(Drift.of(values[var], self.exact[var]).worst <= worst for var in self.results):
                harmless += group
            elif len(group) == 1:
                found += group
            else:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        return found if len(found) <= most else []


def is_product(node: Node) -> bool:
    return getattr(node.op, "overloadpacket", None) in PRODUCTS
