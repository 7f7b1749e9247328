"""Computes a table that the model makes in float64 at compile time, for its largest size.

outer(arange(n, dtype=float64), rates).cos().float()    ->    constant[:n]

That is right only if a longer table begins with the shorter one, so each op must be of a kind that keeps it so.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Origin, Var, leaves, symbols_in
from stretto.graph.interpreter import Interpreter
from stretto.graph.passes.fold import is_computable
from stretto.graph.patterns import calls
from stretto.graph.sizes import Expr, Shape

MAX_ELEMENTS = 1 << 24

aten = torch.ops.aten
_WIDE = (torch.float64, torch.complex128)


def _packets(names: str) -> tuple[Any, ...]:
    return tuple(getattr(aten, name) for name in names.split())


_CASTS = _packets("to _to_copy type_as")
_RESHAPES = _packets("view _unsafe_view reshape flatten unflatten squeeze unsqueeze")
_SHAPED = _packets("zeros ones new_zeros new_ones expand")
"""Their only sizes are those of their result."""
_ALONG_AN_AXIS = _packets("cat slice select slice_scatter select_scatter repeat_interleave split chunk unbind")
_KEEPING_PLACES = _CASTS + _packets(
    "copy clone contiguous alias detach permute transpose t stack outer meshgrid zeros_like ones_like full_like "
    "polar complex view_as_real view_as_complex real imag pow div rsub reciprocal"
)
_MOVES = _RESHAPES + _ALONG_AN_AXIS + _packets(
    "clone contiguous alias detach permute transpose t stack expand repeat narrow flip roll index index_select gather "
    "embedding"
)  # fmt: skip
"""A cast of their result is their result on the cast operands."""


def _runs(shape: Shape) -> list[Any]:
    """The dynamic sizes, and the products of the fixed ones between them."""
    runs: list[Any] = [1]
    for size in shape:
        runs[-1:] = [runs[-1], size, 1] if isinstance(size, Expr) else [runs[-1] * size]
    return runs


def _only_grows(node: Node) -> bool:
    """Whether larger sizes only add elements at the ends of the result's axes, if they do so to the operands."""
    numbers = [leaf for leaf in leaves(node.args) if isinstance(leaf, Expr)]
    if calls(node, *_SHAPED):
        return True
    if calls(node, *_RESHAPES):
        return _runs(node.args[0].shape) == _runs(node.results[0].shape)
    if calls(node, aten.arange):
        return not symbols_in([value for name, value in node.named_args.items() if name != "end"])
    if node.op is aten.slice.Tensor and not symbols_in([node.args[2], node.args[4]]) and (node.args[2] or 0) >= 0:
        return True  # Its end is only its length.
    if numbers:
        return False
    if calls(node, *_ALONG_AN_AXIS):
        axis = node.named_args.get("dim")
        operands = node.inputs if calls(node, aten.cat) else node.inputs[:1]
        return axis is not None and not symbols_in([var.shape[axis:][:1] for var in operands])
    if calls(node, aten.einsum):  # Only a product that sums over nothing.
        terms, arrow, result = node.args[0].partition("->")
        return bool(arrow) and set(filter(str.isalpha, terms)) <= set(result) and "." not in terms
    if calls(node, aten.matmul, aten.mm, aten.bmm):
        return not isinstance(node.args[0].shape[-1], Expr)
    return torch.Tag.pointwise in node.op.tags or calls(node, *_KEEPING_PLACES)


def _largest(value: Any) -> dict[str, Any]:
    return {symbol.name: symbol.high for symbol in symbols_in(value)}


def _fits(var: Var) -> bool:
    """Whether it is small enough, and no axis is ever longer than where each symbol is at its largest."""
    most = [sizes.bounds(size)[1] for size in var.shape]
    return math.prod(most) <= MAX_ELEMENTS and list(sizes.evaluate_shape(var.shape, _largest(var))) == most


class _Tables:
    def __init__(self, graph: AtenGraph) -> None:
        self.makers = graph.makers()
        self.nodes: list[Node] = []
        self.known: set[Var] = set()
        """The results that could be computed now."""
        for node in graph.nodes:
            if not is_computable(node) or not all(map(self.has, node.inputs)) or not all(map(_fits, node.outputs)):
                continue
            if _only_grows(node) if symbols_in((node.args, node.results)) else "empty" not in node.op.name():
                self.nodes.append(node)
                self.known.update(node.outputs)
        self._made: dict[tuple[Var, torch.dtype], Var | None] = {}

    def has(self, var: Var) -> bool:
        return var.data is not None or var in self.known

    def narrowed(self, var: Var, dtype: torch.dtype, origin: Origin, added: list[Node]) -> Var | None:
        """`var` in `dtype`, by way of `added` nodes that need no float64. None if there is no such way."""
        if (var, dtype) not in self._made:
            make = self._computed if self.has(var) else self._moved
            self._made[var, dtype] = make(var, dtype, origin, added)
        return self._made[var, dtype]

    def _computed(self, var: Var, dtype: torch.dtype, origin: Origin, added: list[Node]) -> Var | None:
        graph = AtenGraph((), tuple(self.nodes), (var,)).pruned()
        point = _largest([(node.args, node.results) for node in graph.nodes])
        try:
            data = Interpreter(torch.device("cpu")).run(graph, (), point, {}).resolve(var)
        except (RuntimeError, IndexError, OverflowError):  # The largest sizes need not occur together.
            return None
        table = Var.constant(data.to(dtype).contiguous())
        for axis, size in enumerate(var.shape):
            if isinstance(size, Expr):
                part = Var(dtype, (*var.shape[: axis + 1], *table.shape[axis + 1 :]))
                added.append(Node.call(aten.slice.Tensor, table, axis, 0, size, result=part, origin=origin))
                table = part
        return table

    def _moved(self, var: Var, dtype: torch.dtype, origin: Origin, added: list[Node]) -> Var | None:
        node = self.makers.get(var)
        if node is None or not calls(node, *_MOVES) or node.op is aten.view.dtype:
            return None
        moved = [leaf for leaf in node.inputs if leaf.dtype == var.dtype]
        if not set(leaves(node.args[0])) <= set(moved):
            return None
        operands = {operand: self.narrowed(operand, dtype, origin, added) for operand in moved}
        if None in operands.values():
            return None
        results = tuple(Var(dtype, result.shape) for result in node.results)
        node = node.with_args(lambda leaf: operands.get(leaf, leaf) if isinstance(leaf, Var) else leaf)
        added.append(replace(node, results=results))
        return results[node.results.index(var)]


def precompute_tables(graph: AtenGraph) -> AtenGraph:
    if not any(var.dtype in _WIDE for node in graph.nodes for var in node.inputs):
        return graph
    tables = _Tables(graph)

    def narrow(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        wide = [var for var in node.inputs if var.dtype in _WIDE]
        if not wide or node.refusal or len(node.outputs) != 1 or (result := node.outputs[0]).dtype in _WIDE:
            return [node]
        added: list[Node] = []
        if calls(node, aten.copy, *_CASTS):
            table = tables.narrowed(wide[0], result.dtype, node.origin, added)
            return [*added, node.with_args(lambda leaf: table if table and leaf is wide[0] else leaf)]
        if tables.has(result) and (table := tables.narrowed(result, result.dtype, node.origin, added)):
            return [*added, Node.call(aten.clone.default, table, result=result, origin=node.origin)]
        return [node]

    return graph.rewritten(narrow)
