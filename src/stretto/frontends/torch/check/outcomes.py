"""What a call gave, kept small, and how far it is from what another gave."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from stretto.frontends.torch.source import PLAIN
from stretto.graph.aten import AtenGraph, Var, data_dependent_symbols
from stretto.program.tree import Tree

MAX_ELEMENTS = 1 << 18
MASK_VALUE = 1e4
"""Elements this large that match exactly are taken for masks, and not counted in a tensor's usual size."""


@dataclass(frozen=True)
class Outcome:
    leaves: dict[str, Any]
    """The result's and the arguments', by name: a `Sampled`, a plain value, or `...` where nothing can be said."""
    foreign: frozenset[Any]
    random: bool
    """Whether the call drew random numbers."""


@dataclass(frozen=True)
class Sampled:
    shape: tuple[int, ...]
    elements: torch.Tensor
    """Evenly spread ones, on the CPU."""

    @classmethod
    def of(cls, x: torch.Tensor, most: int = MAX_ELEMENTS) -> "Sampled":
        x = x.detach().to_dense().resolve_conj()
        step = next(n for n in count(x.numel() // most + 1) if math.gcd(n, x.numel()) == 1)  # Or it skips columns.
        taken = x.reshape(-1)[::step].to("cpu", copy=True)
        return cls(tuple(x.shape), torch.view_as_real(taken) if x.is_complex() else taken)


def outcome_of(
    result: Any, arguments: dict[str, Any], foreign: Collection[Any], random: bool, only: Sequence[Any] | None = None
) -> Outcome:
    """If `only` is given, nothing is said about the other leaves."""

    def kept(leaf: Any) -> Any:
        if only is not None and not any(leaf is x for x in only):
            return ...
        if isinstance(leaf, torch.Tensor):
            return Sampled.of(leaf)
        return leaf if isinstance(leaf, PLAIN) and not isinstance(leaf, torch.device) else ...

    leaves: list[Any] = []
    named = {"result": result} | {f"argument {name}": value for name, value in arguments.items()}
    names = [name for root, value in named.items() for name in Tree.of(value, leaves).names(root)]
    return Outcome(dict(zip(names, map(kept, leaves), strict=True)), frozenset(foreign), random)


def random_tensors(graphs: Sequence[AtenGraph]) -> set[Var]:
    """Those that depend on random numbers. A trace need not draw the same ones as the model."""
    found: set[Var] = set()
    while True:
        known = len(found)
        for graph in graphs:
            for node in graph.nodes:
                draws = node.random or any(inner.random for body in node.bodies for inner in body.walk())
                if draws or (found and (not found.isdisjoint(node.inputs) or data_dependent_symbols(node.args))):
                    found.update(node.outputs)
            written = {target.name for target, value in graph.writes.items() if value in found}
            found |= {var for other in graphs for var in other.state if var.name in written}
        if len(found) == known:
            return found


def distance(actual: Any, expected: Any) -> float:
    """For floats the relative error over the whole tensor, and for integers 1 if any differs.

    Kernels differ in where they overflow and in what they make of a row that is all masked, so only finite ones count.
    """
    if actual is ... or expected is ...:
        return 0.0
    if {type(actual), type(expected)} in ({float}, {float, int}):
        actual, expected = (Sampled.of(torch.tensor(x, dtype=torch.float64, device="cpu")) for x in (actual, expected))
    if not (isinstance(actual, Sampled) and isinstance(expected, Sampled)):
        same = type(actual) is not Sampled is not type(expected) and actual == expected
        return 0.0 if same else math.inf
    a, b = actual.elements, expected.elements
    if (actual.shape, a.shape, a.is_floating_point()) != (expected.shape, b.shape, b.is_floating_point()):
        return math.inf
    if not b.is_floating_point():
        return float(a.dtype != b.dtype or not torch.equal(a, b))
    a, b = a.double(), b.double()
    counted = a.isfinite() & b.isfinite() & ~((a == b) & (b.abs() >= MASK_VALUE))
    a, b = a[counted], b[counted]
    return float(((a - b).norm() / torch.maximum(a.norm(), b.norm())).nan_to_num())


def distances(actual: Outcome, expected: Outcome) -> dict[str, float]:
    ours, theirs = actual.leaves, expected.leaves
    return {
        name: distance(ours[name], theirs[name]) if name in ours and name in theirs else math.inf
        for name in theirs | ours
    }
