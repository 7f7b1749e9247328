"""Converts a whole ATen graph into layers, noting each node that must be left to PyTorch."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import stretto.converters  # noqa: F401 (registers them)
from stretto.aten.graph import AtenGraph, Node, Var, data_dependent_symbols, leaves, map_leaves
from stretto.builder.layout import full
from stretto.builder.value import CARRIED, Builder, Value, carried
from stretto.compiler.decompose import Decomposer
from stretto.converters.registry import CONVERTERS
from stretto.errors import StrettoError, Unsupported, summarize
from stretto.ir import sizes
from stretto.ir.graph import Layer, Tensor
from stretto.passes.fold import fold_constants


@dataclass(frozen=True)
class Lowered:
    steps: list[Layer | Node]
    """Layers, and nodes with a `refusal`, in an order in which they can run."""
    computed: dict[Var, Tensor]
    """The results of converted nodes, and constants that the model returns."""
    received: dict[Tensor, Var]
    """Tensors that layers read from an input, a buffer or a node left to PyTorch."""


class _Lowering:
    def __init__(self, decompose: Decomposer) -> None:
        self.builder = Builder()
        self.values: dict[Var, Value] = {}
        self.received: dict[Tensor, Var] = {}
        self._decompose = decompose

    def value(self, leaf: Any) -> Any:
        if not isinstance(leaf, Var):
            return leaf
        if leaf not in self.values:
            if leaf.data is None:
                tensor = Tensor(carried(leaf.dtype), leaf.shape)
                self.received[tensor] = leaf
                self.values[leaf] = Value(tensor)
            else:
                # Beside a float32 tensor, a rank-0 float64 is rounded before use anyway.
                scalar = leaf.dtype == torch.float64 and leaf.rank == 0
                dense = leaf.data.to_dense() if leaf.data.layout != torch.strided else leaf.data
                self.values[leaf] = Value(dense.float() if scalar else dense)
        return self.values[leaf]

    def convert(self, node: Node, used: Container[Var], within: tuple[Any, ...] = ()) -> None:
        """Give each used result of `node` a value, or raise `Unsupported`."""
        _check_types(node)
        if node.outputs and all(0 in var.shape for var in node.outputs):
            results: Sequence[Any] = [var and full(var.shape, 0, var.dtype) for var in node.results]
        else:
            results = self._results(node, within)
        made = {}
        for var, result in zip(node.results, results, strict=True):
            if var in used:
                if result is None:
                    raise Unsupported("the model uses a result of it that only training needs")
                made[var] = _as_declared(result, var)
        self.values |= made

    def _results(self, node: Node, within: tuple[Any, ...]) -> Sequence[Any]:
        refusal = Unsupported("it draws random numbers" if node.random else "it has no converter")
        if node.op in CONVERTERS:
            try:
                out = node.results[0] if len(node.results) == 1 else node.results
                return list(leaves(CONVERTERS[node.op](map_leaves(self.value, node.args), out)))
            except Unsupported as error:
                refusal = error
        if node.random or node.op in within:
            raise refusal
        try:
            graph = self._decompose(node)
            if graph is not None:
                return self._inline(graph, node, (*within, node.op))
        except Unsupported:
            if node.op not in CONVERTERS:
                raise
        raise refusal

    def _inline(self, graph: AtenGraph, node: Node, within: tuple[Any, ...]) -> list[Any]:
        given = {var: leaf for var, leaf in zip(graph.inputs, leaves(node.args), strict=True) if var}

        def bind(inner: Node, renamed: dict[Var, Var]) -> list[Node]:
            return [inner.with_args(lambda leaf: given.get(leaf, leaf) if isinstance(leaf, Var) else leaf)]

        graph = fold_constants(graph.rewritten(bind))
        used = graph.uses()
        for inner in graph.nodes:
            try:
                self.convert(inner, used, within)
            except Unsupported as error:
                raise Unsupported(
                    str(error) if str(error).startswith("it needs aten") else f"it needs {inner.op}, and {error}"
                ) from None
        return [self.value(given.get(output, output)) for output in graph.outputs]


def _check_types(node: Node) -> None:
    if node.refusal:
        raise Unsupported(node.refusal)
    if any(result is not None and not isinstance(result, Var) for result in node.results):
        raise Unsupported("it reads a number out of a tensor")
    if data_dependent_symbols(node.results) - data_dependent_symbols(node.args):
        raise Unsupported("the size of its result depends on the data")
    for var in (*node.inputs, *node.outputs):
        if not all(math.isfinite(sizes.bounds(size)[1]) for size in var.shape):
            raise Unsupported("one of its sizes has no upper bound; give it one with `torch._check`")
    for var in node.outputs:
        carried(var.dtype)


def _as_declared(result: Value, var: Var) -> Value:
    if list(map(sizes.tuned, result.shape)) != list(map(sizes.tuned, var.shape)):
        raise ValueError(f"the result has shape {result.shape}, not {var.shape}")
    return result.to(var.dtype).reshape(*var.shape)


def lower(graph: AtenGraph, decompose: Decomposer) -> Lowered:
    lowering, used = _Lowering(decompose), graph.uses()
    builder = lowering.builder
    steps: list[Layer | Node] = []
    computed: dict[Var, Tensor] = {}

    def new_layers() -> Iterator[Layer]:
        yield from builder.layers
        builder.layers.clear()

    with builder.active():
        for node in graph.nodes:
            builder.origin = node.origin.name
            try:
                lowering.convert(node, used)
            except Unsupported as error:
                # Layers from a failed attempt stay, unused, until partitioning drops them.
                steps += [*new_layers(), replace(node, refusal=str(error))]
                continue
            except StrettoError:
                raise
            except Exception as error:
                raise StrettoError(
                    f"The converter for {node.op} failed ({summarize(error)}) at "
                    f"{node.origin.source or node.origin.name}. This is a bug in the converter; please report it."
                ) from error
            computed |= {var: lowering.values[var].tensor for var in node.outputs if var in used}
            steps += new_layers()
        for var in leaves([graph.outputs, list(graph.writes.values())]):
            if isinstance(var, Var) and var.data is not None and var.dtype in CARRIED:
                computed[var] = lowering.value(var).tensor
        steps += new_layers()
    return Lowered(steps, computed, lowering.received)
