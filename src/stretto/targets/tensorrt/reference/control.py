"""The meanings of the layers in `stretto.targets.tensorrt.layers.control`."""

import torch

from stretto.graph.sizes import Point
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.graph import MalformedLayer
from stretto.targets.tensorrt.reference.evaluator import defines, evaluate

Tensors = tuple[torch.Tensor, ...]


@defines(control.If)
def branch(op: control.If, point: Point, condition: torch.Tensor, *operands: torch.Tensor) -> Tensors:
    return tuple(evaluate(op.yes if condition else op.no, operands, point))


@defines(control.While)
def loop(op: control.While, point: Point, *inputs: torch.Tensor) -> Tensors:
    values, count = list(inputs), len(op.body.outputs)
    while values[0]:
        values[:count] = evaluate(op.body, values, point)
    return tuple(values[1:count])


@defines(control.Scan)
def scan(op: control.Scan, point: Point, rows: torch.Tensor, *inputs: torch.Tensor) -> Tensors:
    if not len(rows):
        raise MalformedLayer("a scan over no rows")
    values, count, history = list(inputs), len(op.body.outputs), []
    for row in rows.flip(0) if op.reverse else rows:
        values[:count] = evaluate(op.body, [row, *values], point)
        history.append(values[0])
    return torch.stack(history[::-1] if op.reverse else history), *values[:count]
