"""Branches and loops. TensorRT has no nesting: boundary layers mark what is inside."""

from collections.abc import Sequence
from typing import Any

from stretto.targets.tensorrt.build.network import Network, emits
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Tensor


def _outside(net: Network, tensors: Sequence[Tensor]) -> list[Any]:
    """Weights stay bare, since a convolution inside wants them so."""
    return [net.constants.get(tensor) or net[tensor] for tensor in tensors]


@emits(control.If)
def branch(net: Network, op: control.If, condition: Tensor, *operands: Tensor) -> list[Any]:
    conditional = net.trt.add_if_conditional()
    conditional.set_condition(net[condition])

    def side(graph: Graph) -> list[Any]:
        read = {*graph.outputs, *(tensor for layer in graph.layers for tensor in layer.inputs)}
        inputs = [
            net.constants.get(outer) or conditional.add_input(net[outer]).get_output(0) if inner in read else None
            for inner, outer in zip(graph.inputs, operands, strict=True)
        ]
        return net.add_body(graph, inputs)

    return [conditional.add_output(*pair).get_output(0) for pair in zip(side(op.yes), side(op.no), strict=True)]


def _last_values(net: Network, loop: Any, carried: Sequence[Any]) -> list[Any]:
    last = net.library.member("LoopOutput", "last_value")
    return [loop.add_loop_output(layer.get_output(0), last).get_output(0) for layer in carried]


def _close(net: Network, body: Graph, rows: list[Any], carried: list[Any], fixed: Sequence[Tensor]) -> list[Any]:
    outputs = net.add_body(body, [*rows, *(layer.get_output(0) for layer in carried), *_outside(net, fixed)])
    for layer, output in zip(carried, outputs, strict=True):
        layer.set_input(1, output)
    return outputs


@emits(control.While)
def while_(net: Network, op: control.While, *inputs: Tensor) -> list[Any]:
    loop, count = net.trt.add_loop(), len(op.body.outputs)
    carried = [loop.add_recurrence(net[tensor]) for tensor in inputs[:count]]
    loop.add_trip_limit(carried[0].get_output(0), net.library.member("TripLimit", "while"))
    _close(net, op.body, [], carried, inputs[count:])
    return _last_values(net, loop, carried[1:])


@emits(control.Scan)
def scan(net: Network, op: control.Scan, rows: Tensor, *inputs: Tensor) -> list[Any]:
    loop, count = net.trt.add_loop(), len(op.body.outputs)
    length = net.trt.add_cast(net.scalar(op.length).get_output(0), net.library.dtype(DType.INT32)).get_output(0)
    loop.add_trip_limit(length, net.library.member("TripLimit", "count"))
    row = loop.add_iterator(net[rows], 0, op.reverse).get_output(0)
    carried = [loop.add_recurrence(net[tensor]) for tensor in inputs[:count]]
    first = _close(net, op.body, [row], carried, inputs[count:])[0]
    history = loop.add_loop_output(
        first, net.library.member("LoopOutput", "reverse" if op.reverse else "concatenate"), 0
    )
    history.set_input(1, length)
    return [history.get_output(0), *_last_values(net, loop, carried)]
