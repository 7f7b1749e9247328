"""Cuts a layer graph into a convolutional network, and the graphs before and after it that TensorRT keeps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stretto.targets.kernels.blocks.indices import Index, Unclaimed, claim_if, fixed, viewed, weighted
from stretto.targets.kernels.convolutions.fusing import Fuser
from stretto.targets.kernels.convolutions.images import Operation, each_element
from stretto.targets.kernels.cuts import around, can_be_cut, downstream, left_over
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, append_layer, needed_layers

MIN_CONVOLUTIONS, MIN_WEIGHTS, MIN_SHARE = 8, 1 << 18, 0.5
"""A smaller network, or a smaller share of an engine's, cannot repay the seconds that its kernels take to compile."""


@dataclass(frozen=True, eq=False)
class Network:
    operations: tuple[Operation, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def _terms(tensor: Tensor, index: Index, makers: Mapping[Tensor, Layer]) -> list[tuple[Layer, Index]]:
    """The elements of convolutions that it is the sum of, within one op of the model."""
    claim_if(tensor in makers)
    layer = makers[tensor]
    if isinstance(layer.op, layers.Conv):
        return [(layer, index)]
    claim_if(all(x in makers and makers[x].origin == layer.origin for x in layer.inputs))
    if isinstance(layer.op, layers.Slice):
        return _terms(layer.inputs[0], viewed(layer, index), makers)
    claim_if(layer.op == layers.Binary("sum") and all(x.shape == tensor.shape for x in layer.inputs))
    return [term for x in layer.inputs for term in _terms(x, index, makers)]


def _in_one_piece(layer: Layer, makers: Mapping[Tensor, Layer]) -> list[Layer]:
    """The convolution that this sum finishes, if it was written row by row for TensorRT's sake."""
    claim_if(layer.op == layers.Binary("sum") and (result := layer.outputs[0]).rank == 4)
    (b, c, y, x), channels = (index := each_element(result.shape)), fixed(result.shape[1])
    (first, at), *_ = terms = _terms(result, index, makers)
    step, weight = fixed(at[2].terms[0][1]) if at[2].terms else 1, makers.get(first.inputs[1])
    rows = [(b, weighted([c], [1], n * channels), weighted([y], [step], n), x) for n in range(len(terms))]
    claim_if(terms == [(first, row) for row in rows] and len(first.inputs) == 2)
    op, old = first.op, weight and weight.op
    if not isinstance(op, layers.Conv) or not isinstance(old, layers.Constant):
        raise Unclaimed
    claim_if(old.shape[0] == len(rows) * channels and old.shape[2] == op.stride[0] == op.dilation[0] == op.groups == 1)
    data = old.data.reshape(len(rows), channels * old.shape[1], -1).swapaxes(0, 1).flatten()
    made: list[Layer] = []
    new = layers.Constant(old.dtype, (channels, old.shape[1], len(rows), old.shape[3]), data)
    inputs = first.inputs[0], append_layer(made, layer.origin, new)
    op = replace(op, stride=(step, op.stride[1]))
    claim_if(op.infer(*inputs).shape == result.shape)
    return [*made, replace(layer, op=op, inputs=inputs)]


def _rejoined(graph: Graph) -> Graph:
    makers, made = {tensor: layer for layer in graph.layers for tensor in layer.outputs}, []
    for layer in graph.layers:
        try:
            made += _in_one_piece(layer, makers)
        except Unclaimed:
            made.append(layer)
    return replace(graph, layers=needed_layers(made, graph.outputs))


def _convolutions(graph: Graph) -> list[Layer]:
    return [x for x in graph.layers if isinstance(x.op, layers.Conv) and x.inputs[0].dtype in HALVES]


def cut(graph: Graph) -> tuple[Graph, Network, Graph]:
    """The network begins with the first convolution, and ends where the kernels cannot go on."""
    every = _convolutions(graph)
    claim_if(can_be_cut(graph) and not graph.dynamic and len(every) >= MIN_CONVOLUTIONS)
    claim_if(sum(math.prod(layer.inputs[1].shape) for layer in every) >= MIN_WEIGHTS)
    inside = downstream(graph, (layer.outputs[0] for layer in every))
    fuser = Fuser(_rejoined(graph), inside)
    wanted, after = left_over(graph, inside, lambda x: fuser.can_write(x) if x in graph.outputs else fuser.stores(x))
    claim_if(len(set(every).difference(after)) > MIN_SHARE * len(every))
    outputs = [x for layer in graph.layers for x in layer.outputs if x in wanted and x in inside and fuser.stores(x)]
    operations = fuser.writing(outputs)
    read = dict.fromkeys(x for operation in operations for x in operation.reads if isinstance(x, Tensor))
    head, tail = around(graph, inside, read, wanted, outputs)
    return head, Network(tuple(operations), tuple(read), tuple(outputs)), tail
