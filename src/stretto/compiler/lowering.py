"""Converts a whole ATen graph into layers, noting each node that must be left to PyTorch."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch

import stretto.targets.tensorrt.converters  # noqa: F401 (registers them)
from stretto.compiler.decompose import Decomposer
from stretto.errors import StrettoError, Unsupported, summarize
from stretto.graph import sizes
from stretto.graph.aten import COND, AtenGraph, Node, Var, data_dependent_symbols, leaves, map_leaves
from stretto.graph.experts import EXPERTS
from stretto.graph.passes.fold import fold_constants
from stretto.targets.tensorrt.builder import control
from stretto.targets.tensorrt.builder.layout import full
from stretto.targets.tensorrt.builder.pair import Pair
from stretto.targets.tensorrt.builder.value import (
    CARRIED,
    NARROW_INTEGERS,
    Builder,
    Value,
    active_builder,
    as_value,
    carried,
)
from stretto.targets.tensorrt.converters.complex import converter_for
from stretto.targets.tensorrt.converters.registry import CONVERTERS, NAMED, aten
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.layers.graph import Layer, Tensor

_READS = (aten.item.default, aten._local_scalar_dense.default)
_WRAPPING = {
    aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.not_equal, aten.less, aten.less_equal, aten.greater,
    aten.greater_equal, aten.isin, aten.clamp, aten.clip, aten.clamp_min, aten.clamp_max, aten.maximum, aten.minimum,
    aten.fmax, aten.fmin, aten.div, aten.floor_divide, aten.remainder, aten.fmod,
}  # fmt: skip
"""Ops for which wrapping only the result, as will do for a sum or a product, gives another answer."""


@dataclass(frozen=True)
class Lowered:
    steps: list[Layer | Node]
    """Layers, and nodes with a `refusal`, in an order in which they can run."""
    computed: dict[Var, Tensor]
    """The results of converted nodes, and constants that the model returns."""
    received: dict[Tensor, Var]
    """Tensors that layers read from an input, a buffer or a node left to PyTorch."""
    borrowed: list[Constant]
    """Constants that must `own` their data once the engines are built."""


class _Lowering:
    def __init__(self, decompose: Decomposer) -> None:
        self.builder = Builder()
        self.values: dict[Var, Value | Pair] = {}
        self.received: dict[Tensor, Var] = {}
        self._decompose = decompose

    def value(self, leaf: Any) -> Any:
        if not isinstance(leaf, Var):
            return leaf
        if leaf not in self.values:
            if leaf.data is None:
                tensor = Tensor(carried(leaf.dtype.to_real()), leaf.shape + (2,) * leaf.dtype.is_complex)
                self.received[tensor] = leaf
                self.values[leaf] = _unpacked(Value(tensor), leaf)
            elif leaf.dtype.is_complex:
                self.values[leaf] = Pair.unpack(Value(torch.view_as_real(leaf.data.resolve_conj())))
            else:
                # Beside a float32 tensor, a rank-0 float64 is rounded before use anyway.
                scalar = leaf.dtype == torch.float64 and leaf.rank == 0
                dense = leaf.data.to_dense() if leaf.data.layout != torch.strided else leaf.data
                self.values[leaf] = Value(dense.float() if scalar else dense)
        return self.values[leaf]

    def convert(self, node: Node, used: Container[Var], within: tuple[Any, ...] = ()) -> None:
        """Give each used result of `node` a value, or raise `Unsupported`."""
        if (symbol := _number_read(node)) is not None:
            wide = torch.float32 if node.args[0].dtype.is_floating_point else torch.int64
            active_builder().numbers[symbol] = self.value(node.args[0]).reshape().to(wide)
            return
        _check_types(node)
        if node.outputs and all(0 in var.shape for var in node.outputs):
            results: Sequence[Any] = [var and full(var.shape, 0, var.dtype.to_real()) for var in node.results]
        elif node.bodies:
            results = self._control(node)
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
        is_complex = any(var.dtype.is_complex for var in (*node.inputs, *node.outputs))
        converter = converter_for(node.op) if is_complex else CONVERTERS.get(node.op) or NAMED.get(str(node.op))
        if converter:
            try:
                out = node.results[0] if len(node.results) == 1 else node.results
                return list(leaves(converter(_wrapped(node, map_leaves(self.value, node.args)), out)))
            except Unsupported as error:
                refusal = error
        if node.random or node.op in within:
            raise refusal
        try:
            graph = self._decompose(node)
            if graph is not None:
                return self._inline(graph, node, (*within, node.op))
        except Unsupported:
            if not converter:
                raise
        raise refusal

    def _control(self, node: Node) -> list[Any]:
        if node.op is COND:
            condition, yes, no, operands = map_leaves(self.value, node.args)
            bodies = (partial(self._body, body, operands) for body in (yes, no))
            results = control.branch(as_value(condition, torch.bool), *bodies)
        else:
            test, step, first, fixed = map_leaves(self.value, node.args)

            def run(body: AtenGraph, *carried: Value) -> list[Value]:
                return self._body(body, [*map(_unpacked, carried, body.inputs), *fixed])

            results = control.loop(lambda *now: run(test, *now)[0], partial(run, step), list(map(_packed, first)))
        return list(map(_unpacked, results, node.results))

    def _body(self, body: AtenGraph, operands: Sequence[Any]) -> list[Value]:
        self.values.update(zip(body.inputs, operands, strict=True))
        used = body.uses()
        for inner in body.nodes:
            try:
                self.convert(inner, used)
            except Unsupported as error:
                raise Unsupported(f"its body holds {inner.op}, and {error}") from None
        return [_packed(self.value(output)) for output in body.outputs]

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


def _wrapped(node: Node, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch casts a number to the type of the tensor beside it, so that -1 is 255 to a uint8.

    A converter cannot, as it sees every narrow integer as an int32.
    """
    if getattr(node.op, "overloadpacket", None) not in _WRAPPING:
        return args
    operands = [x for x in node.args if isinstance(x, Var | int | float | sizes.Expr)]
    tensors = [x for x in operands if isinstance(x, Var)]
    deciding = [x for x in tensors if x.rank and x.dtype != torch.bool] or tensors
    floats = any(x.dtype.is_floating_point for x in (*tensors, *node.outputs))
    if floats or any(sizes.kind_of(x) is float for x in operands if not isinstance(x, Var)):
        return args
    dtype = reduce(torch.promote_types, (x.dtype for x in deciding), torch.bool)
    if dtype not in NARROW_INTEGERS:
        return args
    wraps = [isinstance(x, Var | sizes.Expr) or type(x) is int for x in node.args]
    return tuple(
        as_value(arg, dtype) if wrap and given not in deciding else arg
        for given, arg, wrap in zip(node.args, args, wraps, strict=True)
    )


def _packed(value: Value | Pair) -> Value:
    return value.pack() if isinstance(value, Pair) else value


def _unpacked(value: Value, var: Var) -> Value | Pair:
    return Pair.unpack(value) if var.dtype.is_complex else value


def _number_read(node: Node) -> sizes.Symbol | None:
    """The symbol for what `.item()` gives, if an engine can carry on with the tensor in its place."""
    if node.op not in _READS or node.refusal or node.args[0].dtype not in CARRIED:
        return None
    symbols = data_dependent_symbols(node.results)
    is_plain = isinstance(node.results[0], sizes.Symbol) or node.args[0].dtype == torch.bool
    return symbols.pop() if is_plain and len(symbols) == 1 else None


def _without_idle_reads(steps: list[Layer | Node], graph: AtenGraph, reads: list[Node]) -> list[Layer | Node]:
    """Drop each `.item()` whose number is no size, has no check on it, and is used only inside engines."""
    if not reads:
        return steps
    hosted = [
        list(step.sizes()) if isinstance(step, Layer) else (step.args, step.results)
        for step in steps
        if step not in reads
    ]
    needed = data_dependent_symbols([hosted, graph.outputs, graph.checks, list(graph.writes.values())])
    idle = [read for read in reads if needed.isdisjoint(data_dependent_symbols(read.results))]
    return [step for step in steps if step not in idle]


def _check_types(node: Node) -> None:
    if node.refusal:
        raise Unsupported(node.refusal)
    if node.op is EXPERTS:
        raise Unsupported("Stretto's own kernels run it, where there is Triton")
    if any(result is not None and not isinstance(result, Var) for result in node.results):
        raise Unsupported("it reads a number out of a tensor")
    if data_dependent_symbols(node.results) - data_dependent_symbols(node.args):
        raise Unsupported("the size of its result depends on the data")
    if "index_put" in str(node.op) and any(getattr(i, "dtype", None) == torch.uint8 for i in leaves(node.args[1:-2])):
        raise Unsupported("it takes a uint8 tensor as a mask; use a bool one")  # A converter would see int32.
    for var in (*node.inputs, *node.outputs):
        if not all(math.isfinite(sizes.bounds(size)[1]) for size in var.shape):
            raise Unsupported("one of its sizes has no upper bound; give it one with `torch._check`")
    for var in node.outputs:
        carried(var.dtype.to_real())
    for body in node.bodies if node.op is COND else ():
        if [var.shape for var in body.outputs] != [var.shape for var in node.results]:
            raise Unsupported("its branches give different shapes")


def _as_declared(result: Any, var: Var) -> Any:
    if var.dtype.is_complex:
        part = Var(var.dtype.to_real(), var.shape)
        whole = result.packed if isinstance(result, Pair) else None
        if whole is not None and (whole.dtype, whole.shape[:-1]) == (part.dtype, part.shape):
            return result
        pair = Pair.of(result, part.dtype)
        return Pair(_as_declared(pair.real, part), _as_declared(pair.imag, part))
    if not isinstance(result, Value):
        raise TypeError(f"the result is a {type(result).__name__}, not a Value")
    if list(map(sizes.tuned, result.shape)) != list(map(sizes.tuned, var.shape)):
        raise ValueError(f"the result has shape {result.shape}, not {var.shape}")
    return result.to(var.dtype).reshape(*var.shape)


def lower(graph: AtenGraph, decompose: Decomposer) -> Lowered:
    lowering, used = _Lowering(decompose), graph.uses()
    builder = lowering.builder
    steps: list[Layer | Node] = []
    computed: dict[Var, Tensor] = {}
    reads: list[Node] = []

    def new_layers() -> Iterator[Layer]:
        yield from builder.layers
        builder.layers.clear()

    with builder.active():
        for node in graph.nodes:
            builder.origin = node.origin.name
            try:
                lowering.convert(node, used)
                computed |= {var: _packed(lowering.values[var]).tensor for var in node.outputs if var in used}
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
            steps += new_layers()
            if _number_read(node) is not None:
                reads.append(replace(node, refusal="it reads a number out of a tensor"))
                steps.append(reads[-1])
        for var in leaves([graph.outputs, list(graph.writes.values())]):
            if isinstance(var, Var) and var.data is not None and var.dtype in CARRIED:
                computed[var] = lowering.value(var).tensor
        steps += new_layers()
    return Lowered(_without_idle_reads(steps, graph, reads), computed, lowering.received, builder.borrowed)
