"""Takes the weights out of a bucket's graph and makes them inputs, so that all buckets read one copy.

An engine runs as fast on such inputs as on weights of its own if they are stored as its kernels read them:
a convolution's with the input channels last, and a matrix with the summed axis first.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor
from stretto.targets.tensorrt.step import SharedWeight

MIN_BYTES = 1 << 14
"""Smaller ones stay inside, where TensorRT can fold them into kernels."""


def _order(layer: Layer, weight: Tensor) -> tuple[int, ...] | None:
    """The order of axes in which a layer reads a weight fastest. None if the layer needs it at build time."""
    axes = tuple(range(weight.rank))
    if isinstance(layer.op, layers.QuantizedMatMul):
        return None
    if layer.inputs[1:2] == (weight,) and isinstance(layer.op, layers.Conv):
        return (0, *axes[2:], 1)
    if layer.inputs[1:2] == (weight,) and layer.op == layers.MatMul(transpose_b=True) and weight.dtype in HALVES:
        return (*axes[:-2], axes[-1], axes[-2])
    return axes


def shared_weights(graph: Graph) -> tuple[SharedWeight, ...]:
    readers = defaultdict(list)
    for layer in graph.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    shared = []
    for layer in graph.layers:
        if isinstance(layer.op, layers.Constant) and layer.op.data.size >= MIN_BYTES:
            orders = [_order(reader, layer.outputs[0]) for reader in readers[layer.outputs[0]]]
            if orders and None not in orders:
                shared.append(SharedWeight(layer.op, orders[0] or ()))
    return tuple(shared)


def without_data(graph: Graph, shared: Sequence[SharedWeight]) -> tuple[Graph, list[SharedWeight]]:
    """The graph and its shared weights with none of their elements, which is all that a bucket's build needs."""
    hollow = {w.constant: replace(w.constant, data=w.constant.data[:0].copy()) for w in shared}
    emptied = (
        replace(x, op=hollow[x.op]) if isinstance(x.op, layers.Constant) and x.op in hollow else x for x in graph.layers
    )
    return replace(graph, layers=tuple(emptied)), [SharedWeight(hollow[w.constant], w.order) for w in shared]


def with_weights_as_inputs(graph: Graph, shared: Sequence[SharedWeight]) -> Graph:
    stored = {w.constant: Tensor(w.constant.dtype, tuple(w.constant.shape[axis] for axis in w.order)) for w in shared}
    orders = {w.constant: w.order for w in shared}
    made = []
    for layer in graph.layers:
        if isinstance(layer.op, layers.Constant) and layer.op in stored:
            back = layers.Transpose(tuple(map(orders[layer.op].index, range(len(layer.op.shape)))))
            made.append(replace(layer, op=back, inputs=(stored[layer.op],)))
        else:
            made.append(layer)
    return Graph((*graph.inputs, *stored.values()), tuple(made), graph.outputs)
