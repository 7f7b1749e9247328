"""Finds a layer graph's products with a weight, each with the bias that follows it."""

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from stretto.targets.kernels.blocks.indices import Unclaimed
from stretto.targets.kernels.blocks.values import Linear, Weights, Widened
from stretto.targets.kernels.blocks.widened import as_widened, fixed_layers
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

ALIGNED = 16
"""With sizes that are multiples of this, the rows of a weight and of a result can be moved 16 bytes at a time."""


class Found(NamedTuple):
    layer: Layer
    weights: Weights
    first_column: int


def find_linears(graph: Graph, floats: Collection[DType] = HALVES, widths: int = ALIGNED) -> dict[Tensor, Found]:
    """By the tensor that holds the result, bias included. The width of that must be a multiple of `widths`."""
    constants = {x.outputs[0]: x.op for x in graph.layers if isinstance(x.op, layers.Constant)}
    readers, unchanging = defaultdict(list), fixed_layers(graph)
    for layer in graph.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)

    def followed(tensor: Tensor, function: str, shapes: set[object]) -> tuple[Tensor, layers.Constant | None]:
        """The result of its only reader and that one's constant, if that has a number for each column."""
        if len(readers[tensor]) == 1 and tensor not in graph.outputs:
            (reader,) = readers[tensor]
            other = next((x for x in reader.inputs if x in constants), None)
            if reader.op == layers.Binary(function) and other and other.shape in shapes:
                return reader.outputs[0], constants[other]
        return tensor, None

    def weight_of(layer: Layer) -> layers.Constant | Widened | None:
        if isinstance(layer.op, layers.MatMul) and layer.inputs[1] not in constants:
            with suppress(Unclaimed):
                return as_widened(layer.inputs[1], layer.op.transpose_b, unchanging)
        return constants.get(layer.inputs[1])

    groups: defaultdict[tuple[Tensor, layers.EightBits | None, float, object], list[tuple[Tensor, Layer, Linear]]]
    groups = defaultdict(list)
    for layer in graph.layers:
        if not isinstance(op := layer.op, layers.MatMul | layers.QuantizedMatMul) or not (weight := weight_of(layer)):
            continue
        x, result = layer.inputs[0], layer.outputs[0]
        stacked = len(weight.shape) == 3 and x.shape[0] == 1
        if x.dtype not in floats or 0 in weight.shape or x.shape[-1] % ALIGNED != 0 or result.shape[-1] % widths != 0:
            continue
        if not stacked and math.prod(weight.shape[:-2]) != 1:
            continue
        last = result.shape[-1]
        shapes: set[object] = {(*(1,) * (x.rank - 1), last), (*weight.shape[:-2], 1, last)}
        if isinstance(op, layers.QuantizedMatMul):
            result, factor = followed(result, "prod", shapes)
            result, bias = followed(result, "sum", shapes)
            groups[x, op.kind, op.a_scale, None].append((result, layer, Linear(weight, True, op.b_scale, factor, bias)))
        else:
            result, bias = followed(result, "sum", shapes)
            form = (weight.bits, weight.group) if isinstance(weight, Widened) else None
            groups[x, None, 1.0, form].append((result, layer, Linear(weight, op.transpose_b, bias=bias)))

    found = {}
    for (_, kind, scale, _), members in groups.items():
        weights, first = Weights(tuple(linear for _, _, linear in members), kind, scale), 0
        for result, layer, linear in members:
            found[result] = Found(layer, weights, first)
            first += linear.width
    return found
