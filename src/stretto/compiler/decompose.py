"""Expresses one unsupported node in other ops, by tracing PyTorch's own definition of it."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError, Unsupported
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.source import Source
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Var, data_dependent_symbols, leaves, map_leaves
from stretto.graph.sizes import Expr
from stretto.program.signature import Input, Signature
from stretto.program.tree import Tree

MAX_TRACES = 6
_KEPT_WHOLE = (torch.ops.aten.diff.default,)
"""Where its converter refuses, its decomposition would stall the build."""
_CPU = torch.device("cpu")


class _Definition(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], node: Node) -> None:
        super().__init__()
        compat.spare_global_hooks(self)
        self.function = function
        self.keywords = [argument.name for argument in compat.schema(node.op).arguments if argument.kwarg_only]

    def forward(self, args: tuple[Any, ...]) -> list[Any]:
        args = map_leaves(lambda leaf: leaf, args)  # A copy: some definitions write to the lists they are given.
        split = len(args) - len(self.keywords)
        keywords = {name: value for name, value in zip(self.keywords, args[split:], strict=True) if value is not None}
        result = self.function(*args[:split], **keywords)
        if result is NotImplemented:
            raise NotImplementedError("PyTorch's definition declines these arguments")
        return list(leaves(result))


def _as_input(leaf: Any, values: sizes.Point) -> Input:
    if isinstance(leaf, Var):
        return Input("", leaf.dtype, tuple(sizes.substitute(size, values) for size in leaf.shape))
    if isinstance(leaf, Expr) and sizes.kind_of(leaf) is not int:
        raise Unsupported(f"it depends on {leaf}, which is known only at run time")
    return Input("", value=_CPU if isinstance(leaf, torch.device) else sizes.substitute(leaf, values))


class Decomposer:
    """Traces each distinct call once."""

    def __init__(self) -> None:
        self._graphs: dict[object, AtenGraph | Unsupported] = {}

    def __call__(self, node: Node) -> AtenGraph | None:
        """A graph with one input for each leaf of the node's arguments, or None if PyTorch has none."""
        functions = compat.decompositions(node.op) if isinstance(node.op, compat.OpOverload) else []
        if not functions or node.op in _KEPT_WHOLE:
            return None
        # Inside the trace, sizes that data decided earlier are inputs like any other.
        renamed = {s.name: replace(s, name=f"({s.name})") for s in data_dependent_symbols(node.args)}
        tree = Tree.of(map_leaves(lambda leaf: None, node.args), [])
        inputs = tuple(_as_input(leaf, renamed) for leaf in leaves(node.args))
        key = node.op, tree, inputs, tuple(type(spec.value) for spec in inputs)
        if key not in self._graphs:
            signature = Signature(("args",), {}, {"args": tree}, inputs)
            restored = {f"({s.name})": s for s in data_dependent_symbols(node.args)}
            for function in functions:  # One may hold at every size where the other does not.
                try:
                    traced = _trace(Source(_Definition(function, node).eval(), signature, 1, _CPU))
                except Unsupported as refusal:
                    self._graphs.setdefault(key, refusal)
                    continue
                self._graphs[key] = traced.substituted(restored)
                break
        if isinstance(found := self._graphs[key], Unsupported):
            raise found
        return found


def _trace(source: Source) -> AtenGraph:
    if not all(math.isfinite(symbol.high - symbol.low) for symbol in source.symbols):
        raise Unsupported("one of its sizes has no upper bound")
    try:
        with warnings.catch_warnings(action="ignore"):
            captured = capture(source, MAX_TRACES)
    except StrettoError as error:
        raise Unsupported(
            f"PyTorch's definition of it does not trace ({getattr(error, 'cause', 'it fixes a dynamic size')})"
        ) from error
    (path, *others) = captured.paths
    if others or captured.refusals:
        raise Unsupported(f"PyTorch's definition of it holds only where {path.condition}")
    if path.graph.writes or data_dependent_symbols([node.results for node in path.graph.nodes]):
        raise Unsupported("what it does depends on the data")
    return path.graph
