"""Branches and loops, written as Python functions. A body may read any value from around it."""

from collections.abc import Callable, Sequence

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.targets.tensorrt.builder.elementwise import where
from stretto.targets.tensorrt.builder.value import Builder, Value, active_builder, emit_all
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Tensor, needed_layers

Body = Callable[..., Sequence[Value]]


def _record(bodies: Sequence[Body], parameters: Sequence[Tensor]) -> tuple[list[Graph], list[Value]]:
    """A graph of each body, and the outer values that follow `parameters` among the inputs of all."""
    outer, recorded = active_builder(), []
    captured: dict[Tensor, None] = {}
    for body in bodies:
        inner = Builder(outer)
        with inner.active():
            outputs = tuple(value.tensor for value in body(*map(Value, parameters)))
        layers = needed_layers(inner.layers, outputs)
        needed = sizes.symbols([size for layer in inner.layers for size in layer.sizes()])
        if any(symbol in inner.numbers and symbol not in outer.numbers for symbol in needed):
            raise Unsupported("a size in its body depends on the data")
        known = {*parameters, *(tensor for layer in layers for tensor in layer.outputs)}
        read = (*(tensor for layer in layers for tensor in layer.inputs), *outputs)
        captured |= dict.fromkeys(tensor for tensor in read if tensor not in known)
        recorded.append((layers, outputs))
    return [Graph((*parameters, *captured), *graph) for graph in recorded], list(map(Value, captured))


def _fresh(values: Sequence[Value]) -> list[Tensor]:
    return [Tensor(value.tensor.dtype, value.shape) for value in values]


def _flag(condition: Value) -> Value:
    return condition.to(torch.bool).reshape()


def branch(condition: Value, yes: Body, no: Body) -> list[Value]:
    """The results of one of two functions, which must agree in dtypes and shapes."""
    graphs, captured = _record([yes, no], [])
    tensors = [tensor for graph in graphs for layer in graph.layers for tensor in (*layer.inputs, *layer.outputs)]
    if not set(sizes.symbols([tensor.shape for tensor in (*tensors, *graphs[0].inputs)])):
        return emit_all(control.If(*graphs), _flag(condition), *captured)
    # With dynamic sizes TensorRT's own branch will not do (`STALE_BRANCH`, `NESTED_BRANCH`).
    # Taking both sides is harmless, unless one holds a loop that may not end.
    if any(isinstance(layer.op, control.If | control.While) for graph in graphs for layer in graph.layers):
        raise Unsupported("it holds a loop or a branch, and has dynamic sizes")
    builder = active_builder()
    numbers = dict(builder.numbers)
    results = [where(_flag(condition), *sides) for sides in zip(yes(), no(), strict=True)]
    builder.numbers = numbers
    return results


def loop(test: Callable[..., Value], step: Body, carried: Sequence[Value]) -> list[Value]:
    """`while test(*carried): carried = step(*carried)`."""

    def body(_: Value, *before: Value) -> list[Value]:
        after = step(*before)
        return [_flag(test(*after)), *after]

    # The body is recorded first, as it also finds out whether the test needs a size that only the host has.
    (graph,), captured = _record([body], [Tensor(DType.BOOL, ()), *_fresh(carried)])
    builder = active_builder()
    numbers = dict(builder.numbers)
    inputs = [_flag(test(*carried)), *carried]
    builder.numbers = numbers
    return emit_all(control.While(graph), *inputs, *captured)


def scan(step: Body, rows: Value, states: Sequence[Value], reverse: bool = False) -> list[Value]:
    """`for row in rows: states = step(row, *states)`. Returns the first state at every row, then the last states."""
    (graph,), captured = _record([step], [Tensor(rows.tensor.dtype, rows.shape[1:]), *_fresh(states)])
    return emit_all(control.Scan(graph, rows.shape[0], reverse), rows, *states, *captured)
