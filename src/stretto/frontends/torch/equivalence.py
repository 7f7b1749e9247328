"""Tests whether a traced graph is also right at sizes that its trace did not promise."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch

from stretto import compat
from stretto.aten.graph import AtenGraph, Node, Var, data_dependent_symbols, leaves, map_leaves, run_op, symbols_in
from stretto.frontends.torch.bounds import slice_length
from stretto.frontends.torch.domain import Domain, Mask
from stretto.frontends.torch.intercept import RECURRENT
from stretto.frontends.torch.trace import Trace, defined, quietly
from stretto.ir import sizes
from stretto.ir.sizes import Condition, Expr, Point

aten = torch.ops.aten
# Each gives its first argument's elements in order, so the result's shape says all about it.
_RESHAPES = {
    aten.alias, aten.detach, aten.clone, aten.contiguous, aten.view, aten._unsafe_view, aten.reshape,
    aten.squeeze, aten.unsqueeze, aten.flatten,
}  # fmt: skip
_IDENTITY_IF_SAME_SHAPE = {aten.slice, aten.expand}


def _frozen(value: Any) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else (type(value), value)


def _results(node: Node) -> list[Any]:
    """Without what only training needs, such as a norm's saved mean, which has another shape on the meta device."""
    return [None if index and "batch_norm" in str(node.op) else result for index, result in enumerate(node.results)]


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    """One node for each way in which an op is called on dynamic sizes."""

    def summary(leaf: Any) -> Any:
        return (leaf.dtype, leaf.shape) if isinstance(leaf, Var) else leaf

    by_call = {
        (node.op, _frozen(map_leaves(summary, (node.args, _results(node))))): node
        for node in nodes
        if isinstance(node.op, compat.OpOverload)
        and node.op not in RECURRENT  # Any length but 0 will do, and asking would unroll them.
        and symbols_in(node.args)
        and not data_dependent_symbols((node.args, node.results))
    }
    return list(by_call.values())


def _keeps_shape(node: Node) -> Any:
    """Exactly where a slice has its traced length. Its ends are clamped in more ways than probes find."""
    if node.op is not aten.slice.Tensor:
        return True
    return defined(sizes.apply("eq", slice_length(*node.args), node.results[0].shape[node.args[1]]))


class ShapeCheck:
    """Asks each op for its result's shape at concrete sizes, and compares with the traced one."""

    def __init__(self, nodes: Iterable[Node], domain: Domain) -> None:
        self._nodes, self._domain = _distinct(nodes), domain
        self._verdicts: dict[object, bool] = {}
        self.exact: list[Condition] = [c for c in dict.fromkeys(map(_keeps_shape, self._nodes)) if c is not True]
        """Conditions that shapes need, and that take no probe."""
        self._broken = ~domain.where(sizes.all_of(self.exact))

    def holds(self, mask: Mask, thorough: bool = True) -> bool:
        """Whether the shapes are as traced throughout `mask`."""
        if (mask & self._broken).any():
            return False
        with quietly():
            points = self._domain.probes(mask, thorough)
            return all(self._node_holds(node, point) for point in points for node in self._nodes)

    def _node_holds(self, node: Node, point: Point) -> bool:
        def concrete(leaf: Any) -> Any:
            if isinstance(leaf, Var):
                return torch.empty(sizes.evaluate_shape(leaf.shape, point), dtype=leaf.dtype, device="meta")
            return sizes.evaluate(leaf, point)

        key = node, tuple(point[symbol.name] for symbol in sorted(symbols_in((node.args, node.results)), key=repr))
        if key not in self._verdicts:
            try:
                results = run_op(node.op, map_leaves(concrete, node.args), torch.device("meta"))
                self._verdicts[key] = all(
                    tuple(got.shape) == sizes.evaluate_shape(want.shape, point)
                    for got, want in zip(results, _results(node), strict=True)
                    if isinstance(want, Var) and got is not None
                )
            except Exception:  # The op refuses these sizes, in whatever way it likes.
                self._verdicts[key] = False
        return self._verdicts[key]


def same_at(first: Trace, second: Trace, point: Point) -> bool:
    """Whether two traces compute the same thing at `point`, op for op."""
    numbers: dict[object, int] = {}
    try:
        graphs = [_number(traced.graph, point, numbers) for traced in (first, second)]
    except ZeroDivisionError:  # One of a graph's sizes has no value there.
        return False
    return first.tree == second.tree and graphs[0] == graphs[1]


def _closed(x: Any, dim: int, start: Any, end: Any, step: Any) -> tuple[Any, ...]:
    """A slice's arguments. The tracer writes an open end as None if the other is symbolic, and else as a number."""
    return x, dim, 0 if start is None else start, sys.maxsize if end is None else end, step


def _number(graph: AtenGraph, point: Point, numbers: dict[object, int]) -> object:
    """Give equal numbers to values that are computed alike, and return those of the inputs and results."""
    values: dict[Var, object] = {var: ("input", index) for index, var in enumerate(graph.inputs) if var}
    values |= {var: ("state", var.name) for var in graph.state}

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Var):
            if leaf not in values:
                assert leaf.data is not None
                small = leaf.data.numel() <= 4096  # Each trace makes its literals anew.
                values[leaf] = repr(leaf.data.tolist()) if small else (leaf.data.data_ptr(), leaf.data.stride())
            return values[leaf], leaf.dtype, map_leaves(describe, leaf.shape)
        if isinstance(leaf, AtenGraph):
            return _number(leaf, point, numbers)
        if not isinstance(leaf, Expr):
            return leaf
        # What data decides has limits that follow from the sizes at which each trace was made.
        free = {s.name: sizes.Symbol(s.name, -math.inf, math.inf, 1) for s in data_dependent_symbols(leaf)}
        return sizes.substitute(leaf, {**point, **free})

    for node in graph.nodes:
        args = map_leaves(describe, node.args)
        if node.op is aten.slice.Tensor:
            args = _closed(*args)
        packet = getattr(node.op, "overloadpacket", None)
        for index, result in enumerate(node.outputs):
            source = next(leaves(node.args), None)
            unchanged = packet in _IDENTITY_IF_SAME_SHAPE and map_leaves(describe, result.shape) == args[0][2]
            if isinstance(source, Var) and source.dtype == result.dtype and (packet in _RESHAPES or unchanged):
                values[result] = values[source]
            else:
                values[result] = numbers.setdefault((node.op, _frozen(args), index), len(numbers))
    return _frozen(map_leaves(describe, (graph.inputs, graph.outputs, list(graph.writes.items()))))
