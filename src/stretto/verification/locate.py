"""Finds the op at which a compiled model starts to differ from its source."""

import math
from dataclasses import dataclass

import torch

from stretto.compiler.options import HALF_TYPES
from stretto.graph.aten import AtenGraph, Node, Var, leaves
from stretto.program.signature import dtype_name
from stretto.verification.compare import error, how_wrong
from stretto.verification.probe import Seen
from stretto.verification.rounding import Drift


@dataclass(frozen=True)
class Divergence:
    node: Node
    actual: torch.Tensor
    expected: torch.Tensor
    error: float
    before: float
    """The error in its inputs."""


def first_divergence(
    graph: AtenGraph, expected: dict[Var, torch.Tensor], seen: Seen, tolerance: float, rounding: dict[Var, Drift]
) -> Divergence | None:
    """The first node that is wrong and whose error reaches a result.

    An inner value may rightly differ, as a mask does when it is narrowed, so a node is blamed only
    if no node between it and a result is right again. An error that `rounding` explains is no node's fault.
    """
    errors: dict[Var, float] = {}
    nearest: dict[Var, torch.Tensor] = {}
    for node in graph.nodes:
        for var in node.outputs:
            want = expected[var]
            if want.is_complex():  # Engines hold these as pairs, so the next real result is judged instead.
                continue
            made = seen[node.origin.name] + seen[node.op]
            alike = [x.reshape(want.shape) for x in made if _alike(x, want)]
            if alike:
                errors[var], nearest[var] = min(((error(x, want), x) for x in alike), key=lambda pair: pair[0])

    def is_wrong(var: Var) -> bool:
        return errors[var] > tolerance and not rounding[var].explains(Drift.of(nearest[var], expected[var]))

    suspects = {leaf for leaf in leaves([graph.outputs, list(graph.writes.values())]) if isinstance(leaf, Var)}
    found: tuple[Node, Var] | None = None
    for node in reversed(graph.nodes):
        for var in node.outputs:
            if var in suspects and (var not in errors or is_wrong(var)):
                suspects.update(node.inputs)
                found = (node, var) if var in errors else found
    if found is None:
        return None
    node, var = found
    before = max((errors.get(x, 0.0) for x in node.inputs), default=0.0)
    return Divergence(node, nearest[var], expected[var], errors[var], before)


def _alike(x: torch.Tensor, want: torch.Tensor) -> bool:
    return x.numel() == want.numel() and not x.is_complex() and x.is_floating_point() == want.is_floating_point()


def _peak(x: torch.Tensor) -> float:
    finite = x[x.isfinite()] if x.is_floating_point() else x.new_empty(0)
    return float(finite.abs().max()) if finite.numel() else 0.0


def out_of_range(x: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` overflows on a tensor, or keeps under half of the digits of even its largest element."""
    limits, peak = torch.finfo(dtype), _peak(x)
    return peak > limits.max or 0 < peak < limits.smallest_normal * math.sqrt(limits.eps)


def describe(found: Divergence, expected: dict[Var, torch.Tensor]) -> str:
    dtype = found.actual.dtype
    if dtype in HALF_TYPES.values() and (found.expected.isfinite() & ~found.actual.isfinite()).any():
        limit = torch.finfo(dtype).max
        peak = max(_peak(expected[var]) for var in (*found.node.inputs, *found.node.outputs) if var in expected)
        reach = f"its values reach {peak:.3g}, past" if peak > limit else "a value inside it passes"
        return f"It overflows {dtype_name(dtype)}: {reach} {limit:g}."
    if dtype in HALF_TYPES.values() and out_of_range(found.expected, dtype):
        return f"It underflows {dtype_name(dtype)}: its values reach only {_peak(found.expected):.3g}."
    problem = f"Its result {how_wrong(found.actual, found.expected, found.error)}"
    return problem + (f"; its inputs have error {found.before:.1e}." if found.before else ".")
