"""Has each quantised weight widened just before its product, so that all share one buffer (`EARLY_WIDENING`).

Every such weight is computed from a range, which keeps it from being folded. A zero that comes from the product's
other operand is added to that range.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from stretto.graph import sizes
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import INTEGERS, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, append_layer, needed_layers

MIN_BYTES = 1 << 14
"""Of a weight as it is stored. Smaller ones take too little room to matter."""


def _zero_after(x: Tensor, origin: str) -> list[Layer]:
    """Layers whose last gives a zero for any `x`, in a way that TensorRT does not see through."""
    made: list[Layer] = []
    emit = partial(append_layer, made, origin)
    first = emit(layers.Reshape((1,)), emit(layers.Slice((0,) * x.rank, (1,) * x.rank, (1,) * x.rank), x))
    zero = emit(layers.Constant(x.dtype, (1,), np.zeros(4 if x.dtype == DType.FLOAT32 else 2, np.uint8)))
    sides = [emit(layers.Binary(function), first, zero) for function in ("greater", "less")]
    emit(layers.Cast(DType.INT64), emit(layers.Binary("and"), *sides))
    return made


def _after(x: Tensor, computing: list[Layer]) -> list[Layer]:
    """New layers that do what `computing` does, but cannot start before `x` is there."""
    made = _zero_after(x, computing[-1].origin)
    zero, new = made[-1].outputs[0], dict[Tensor, Tensor]()
    for layer in computing:
        made.append(Layer.of(layer.op, [new.get(tensor, tensor) for tensor in layer.inputs], layer.origin))
        if isinstance(layer.op, layers.Iota):
            made.append(Layer.of(layers.Binary("sum"), [*made[-1].outputs, zero], layer.origin))
        new.update(zip(layer.outputs, made[-1].outputs, strict=True))
    return made


def widened_in_turn(graph: Graph) -> Graph:
    varying, stored = set(graph.inputs), set[Tensor]()
    ranged: dict[Tensor, Layer] = {}
    widened: dict[Tensor, Tensor] = {}
    made: list[Layer] = []
    for layer in graph.layers:
        op, inputs = layer.op, layer.inputs
        if varying.isdisjoint(inputs):
            if isinstance(op, layers.Iota) or not ranged.keys().isdisjoint(inputs):
                ranged |= dict.fromkeys(layer.outputs, layer)
            # By its shape, as a bucket is built without the elements of its weights.
            packed = isinstance(op, layers.Constant) and op.dtype in INTEGERS and np.prod(op.shape) * 4 >= MIN_BYTES
            stored.update(layer.outputs if packed or not stored.isdisjoint(inputs) else ())
            made.append(layer)
            continue
        varying.update(layer.outputs)
        if isinstance(op, layers.MatMul | layers.Conv):
            x, weight = inputs[:2] if inputs[0] in varying else inputs[1::-1]
            has_first = x in varying and all(sizes.bounds(size)[0] > 0 for size in x.shape)
            if has_first and weight in stored and weight in ranged and weight not in widened:
                made += _after(x, list(needed_layers(list(dict.fromkeys(ranged.values())), [weight])))
                widened[weight] = made[-1].outputs[ranged[weight].outputs.index(weight)]
        made.append(replace(layer, inputs=tuple(widened.get(tensor, tensor) for tensor in inputs)))
    return replace(graph, layers=needed_layers(made, graph.outputs)) if widened else graph
