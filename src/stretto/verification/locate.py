"""Finds the op at which a compiled model starts to differ from its source."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from stretto.compiler.options import HALF_TYPES, Options, selects
from stretto.graph.aten import AtenGraph, Node, Var, leaves
from stretto.graph.passes.schedule import optimize
from stretto.program.signature import dtype_name
from stretto.verification.compare import error, how_wrong
from stretto.verification.probe import Seen
from stretto.verification.result import Culprit


@dataclass(frozen=True)
class Divergence:
    node: Node
    actual: torch.Tensor
    expected: torch.Tensor
    error: float
    before: float
    """The error in its inputs."""


def first_divergence(
    graph: AtenGraph, expected: dict[Var, torch.Tensor], seen: Seen, tolerance: float
) -> Divergence | None:
    """The first node that is wrong and whose error reaches a result.

    An inner value may rightly differ, as a mask does when it is narrowed, so a node is blamed only
    if no node between it and a result is right again.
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
    suspects = {leaf for leaf in leaves([graph.outputs, list(graph.writes.values())]) if isinstance(leaf, Var)}
    found: tuple[Node, Var] | None = None
    for node in reversed(graph.nodes):
        for var in node.outputs:
            if var in suspects and errors.get(var, math.inf) > tolerance:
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


def explain(found: Divergence, graph: AtenGraph, expected: dict[Var, torch.Tensor], options: Options) -> Culprit:
    node, half = found.node, HALF_TYPES.get(options.precision or "")
    problem = f"Its result {how_wrong(found.actual, found.expected, found.error)}"
    problem += f"; its inputs have error {found.before:.1e}." if found.before else "."
    narrow = found.actual.dtype in HALF_TYPES.values()
    fix: tuple[str, ...] = ()
    if narrow and (found.expected.isfinite() & ~found.actual.isfinite()).any():
        limit = torch.finfo(found.actual.dtype).max
        peak = max(_peak(expected[var]) for var in (*node.inputs, *node.outputs) if var in expected)
        reach = f"its values reach {peak:.3g}, past" if peak > limit else "a value inside it passes"
        problem = f"It overflows {dtype_name(found.actual.dtype)}: {reach} {limit:g}."
        if half:
            fix = _kept_wide(node, graph, expected, half, options.in_fp32)
    elif narrow and half and found.before:
        name = _name_for(node, graph)
        problem += f" Check that the source has the same weights. If it has, try adding '{name}' to `in_fp32`."
    elif any(var.data is not None for var in node.inputs):
        problem += " Check that the source still has the weights that were compiled."
    return Culprit(str(node.op), node.origin.source, node.origin.module, problem, fix)


def _name_for(node: Node, graph: AtenGraph) -> str:
    """Of the node's submodule and its op, the name that selects fewer others."""
    names = filter(None, [node.origin.module, str(getattr(node.op, "overloadpacket", node.op))])
    return min(names, key=lambda name: sum(selects([name], other) for other in graph.nodes))


def _kept_wide(
    culprit: Node, graph: AtenGraph, expected: dict[Var, torch.Tensor], half: Any, given: tuple[str, ...]
) -> tuple[str, ...]:
    """Names that keep every value too large for `half` out of it, since later ops would overflow in turn."""
    large = {var for var, value in expected.items() if _peak(value) > torch.finfo(half).max}
    at_risk = [node for node in graph.nodes if not large.isdisjoint(_overflowing(node))]
    names = [*given, _name_for(culprit, graph)]
    while True:
        narrowed = optimize(graph, half, partial(selects, names))
        narrow = {node.origin.name for node in narrowed.nodes if any(var.dtype == half for var in node.outputs)}
        left = [node for node in at_risk if node.origin.name in narrow and not selects(names, node)]
        if not left:
            return tuple(dict.fromkeys(names))
        names.append(_name_for(left[0], graph))


def _overflowing(node: Node) -> Iterator[Var]:
    """The tensors of a node that must fit its type. An attention mask need not: it stays float32."""
    attention = node.op is torch.ops.aten.scaled_dot_product_attention.default
    yield from node.inputs[:3] if attention else node.inputs
    yield from node.outputs
