"""Padding rules for branches and loops. Each body gets the true sizes as one more input."""

from collections.abc import Sequence
from dataclasses import replace

from stretto.graph.sizes import Expr
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.padding.capacity import capacity
from stretto.targets.tensorrt.padding.padder import Padded, Padder, pads


def _body(p: Padder, body: Graph) -> tuple[Padder, list[Tensor], list[Tensor]]:
    """The body's own padder, inputs and outputs."""
    inner = Padder(p.bucket, p.places, Tensor(p.vector.dtype, p.vector.shape))
    inputs = list(map(inner.given, body.inputs))
    return inner, [*(x.tensor for x in inputs), inner.vector], [x.tensor for x in inner.run(body, inputs)]


def _graph(p: Padder, body: Graph) -> Graph:
    inner, inputs, outputs = _body(p, body)
    return inner.graph(inputs, outputs)


def _operands(p: Padder, given: Sequence[Padded]) -> list[Tensor]:
    assert p.layer
    return [*(p.as_shape(x, p.shape(t.shape)).tensor for x, t in zip(given, p.layer.inputs, strict=True)), p.vector]


def _results(p: Padder, made: Sequence[Tensor]) -> list[Padded]:
    assert p.layer
    return [Padded(tensor, p.given(true).axes) for tensor, true in zip(made, p.layer.outputs, strict=False)]


@pads(control.If)
def branch(p: Padder, op: control.If, *given: Padded) -> list[Padded]:
    return _results(p, p.emit_all(control.If(_graph(p, op.yes), _graph(p, op.no)), *_operands(p, given)))


@pads(control.While)
def loop(p: Padder, op: control.While, *given: Padded) -> list[Padded]:
    return _results(p, p.emit_all(control.While(_graph(p, op.body)), *_operands(p, given)))


@pads(control.Scan)
def scan(p: Padder, op: control.Scan, *given: Padded) -> list[Padded]:
    """It also carries the number of its row, and leaves the state as it is on a row of padding."""
    length, operands = p.size(op.length), _operands(p, given)
    inner, inputs, outputs = _body(p, op.body)
    if isinstance(length, Expr):
        row, after = Tensor(DType.INT32, (1,)), len(outputs) + 1
        is_true = inner.compute("less", row, length)
        outputs = [
            inner.emit(layers.Select(), inner.reshaped(is_true, (1,) * new.rank), new, old)
            for new, old in zip(outputs, inputs[1:], strict=False)
        ]
        outputs.append(inner.compute("sum", row, -1 if op.reverse else 1))
        inputs.insert(after, row)
        operands.insert(after, p.number(capacity(length) - 1 if op.reverse else 0))
    return _results(p, p.emit_all(replace(op, body=inner.graph(inputs, outputs), length=capacity(length)), *operands))
