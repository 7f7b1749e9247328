"""Computes at compile time whatever depends only on weights.

w.t() * 2 @ x    ->    constant @ x
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from stretto import compat
from stretto.graph.aten import AtenGraph, Node, Var, map_leaves, run_op, symbols_in

MAX_GROWTH = 4096
"""How many more elements a folded result may have than its operands. Bigger ones bloat the plan."""

_CPU = torch.device("cpu")


def is_computable(node: Node) -> bool:
    """Whether the node gives tensors that depend on nothing but its arguments."""
    if not isinstance(node.op, compat.OpOverload) or node.op.namespace not in ("aten", "prims", "quantized_decomposed"):
        return False
    return not (node.random or node.refusal) and len(node.outputs) == len(node.results)


def _foldable(node: Node) -> bool:
    if not is_computable(node) or "empty" in node.op.name():
        return False
    if any(var.data is None for var in node.inputs) or symbols_in((node.args, node.results)):
        return False
    made, read = (sum(math.prod(var.shape) for var in side) for side in (node.outputs, node.inputs))
    return bool(made <= read + MAX_GROWTH)


def fold_constants(graph: AtenGraph, keep: Callable[[Node], bool] = lambda node: False) -> AtenGraph:
    def data(leaf: Any) -> Any:
        return leaf.data.cpu() if isinstance(leaf, Var) and leaf.data is not None else leaf

    def fold(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if not _foldable(node) or keep(node):
            return [node]
        try:
            results = run_op(node.op, map_leaves(data, node.args), _CPU)
        except RuntimeError:  # There is no CPU kernel for this dtype; a converter may still have it.
            return [node]
        for var, result in zip(node.outputs, results, strict=True):
            renamed[var] = Var.constant(result.to(var.dtype))
        return []

    return graph.rewritten(fold)
