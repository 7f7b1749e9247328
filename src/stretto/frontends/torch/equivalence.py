"""Tests whether two traces compute the same thing at given sizes."""

import math
import sys
from typing import Any

import torch

from stretto.frontends.torch.trace import Trace
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Var, data_dependent_symbols, leaves, map_leaves
from stretto.graph.sizes import Expr, Point

aten = torch.ops.aten
# Each gives its first argument's elements in order, so the result's shape says all about it.
_RESHAPES = {
    aten.alias, aten.detach, aten.clone, aten.contiguous, aten.view, aten._unsafe_view, aten.reshape,
    aten.squeeze, aten.unsqueeze, aten.flatten,
}  # fmt: skip
_IDENTITY_IF_SAME_SHAPE = {aten.slice, aten.expand}


def frozen(value: Any) -> object:
    """A key for nested arguments, in which 1, 1.0 and True differ."""
    return tuple(map(frozen, value)) if isinstance(value, tuple | list) else (type(value), value)


def same_at(first: Trace, second: Trace, point: Point) -> bool:
    """Whether two traces compute the same thing at `point`, op for op."""
    numbers: dict[object, int] = {}
    try:
        return first.tree == second.tree and (
            _number(first.graph, point, numbers) == _number(second.graph, point, numbers)
        )
    except ZeroDivisionError:  # One of a graph's sizes has no value there.
        return False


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
                values[result] = numbers.setdefault((node.op, frozen(args), index), len(numbers))
    return frozen(map_leaves(describe, (graph.inputs, graph.outputs, list(graph.writes.items()))))
