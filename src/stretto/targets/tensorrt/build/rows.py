"""Keeps what flows between linear layers as one matrix, with a row for each token.

TensorRT fuses a product with the work after it only if no reshape comes between, and splits a norm in
two if a transpose follows. Attention wants its rows length first. So layers that treat each row alone
are moved onto the matrix, in whichever order its rows are, and the reshapes and transposes drop out.
"""

import math
from dataclasses import dataclass, replace

from stretto.graph.sizes import Shape
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor, append_layer, needed_layers

_ELEMENTWISE = (layers.Cast, layers.Unary, layers.Binary, layers.Activation, layers.Select)
_SWAP = layers.Transpose((1, 0, 2))


@dataclass(frozen=True)
class _Rows:
    matrix: Tensor
    swapped: bool
    """Whether the tensor that this stands for has rank 3, and its first two axes are in the other order."""


class _Flattening:
    def __init__(self) -> None:
        self.made: list[Layer] = []
        self.makers: dict[Tensor, Layer] = {}
        self.rows: dict[Tensor, _Rows] = {}
        self.origin = ""

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        return append_layer(self.made, self.origin, op, *inputs)

    def matrix(self, x: Tensor, leading: Shape, swapped: bool) -> Tensor:
        """`x`, broadcast to the `leading` axes, as rows."""
        if x in self.rows and (x.shape[:-1], self.rows[x].swapped) == (leading, swapped):
            return self.rows[x].matrix
        if all(size == 1 for size in x.shape[:-1]):
            return self.add(layers.Reshape((1, x.shape[-1])), x)
        if x.shape[:-1] != leading:
            strides = (*(int(size != 1) for size in x.shape[:-1]), 1)
            x = self.add(layers.Slice((0,) * x.rank, (*leading, x.shape[-1]), strides), x)
        return self.add(layers.Reshape((math.prod(leading), x.shape[-1])), self.add(_SWAP, x) if swapped else x)

    def by_rows(self, layer: Layer) -> _Rows | None:
        """The layer's result as rows, if it can be computed so."""
        op, (x, *rest), leading = layer.op, layer.inputs, layer.outputs[0].shape[:-1]
        if op == _SWAP and x in self.rows:
            return _Rows(self.rows[x].matrix, not self.rows[x].swapped)
        known = [self.rows[t].swapped for t in layer.inputs if t in self.rows and t.shape[:-1] == leading]
        swapped = any(known)
        if isinstance(op, layers.MatMul | layers.QuantizedMatMul) and x.dtype in HALVES and self.is_weight(rest[0]):
            weight = self.add(layers.Reshape(rest[0].shape[-2:]), rest[0])
            return _Rows(self.add(op, self.matrix(x, leading, swapped), weight), swapped)
        if isinstance(op, layers.Normalize | layers.Reduce) and op.axes == (x.rank - 1,) and x.rank == len(leading) + 1:
            op = replace(op, axes=(1,))
        elif not isinstance(op, _ELEMENTWISE):
            return None
        if not known or any(
            size not in (1, whole) for t in layer.inputs for size, whole in zip(t.shape, leading, strict=False)
        ):
            return None
        return _Rows(self.add(op, *(self.matrix(t, leading, swapped) for t in layer.inputs)), swapped)

    def is_weight(self, x: Tensor) -> bool:
        maker = self.makers.get(x)
        return maker is not None and isinstance(maker.op, layers.Constant) and math.prod(x.shape[:-2]) == 1

    def take(self, layer: Layer) -> None:
        self.origin, result = layer.origin, layer.outputs[0]
        self.makers[result] = layer
        rows = self.by_rows(layer) if layer.inputs and result.rank >= 3 else None
        if rows is None:
            self.made.append(layer)
            return
        self.rows[result] = rows
        if rows.swapped:
            stored = self.add(layers.Reshape((result.shape[1], result.shape[0], result.shape[2])), rows.matrix)
            self.made.append(replace(layer, op=_SWAP, inputs=(stored,)))
        else:
            self.made.append(replace(layer, op=layers.Reshape(result.shape), inputs=(rows.matrix,)))


def by_rows(graph: Graph) -> Graph:
    flattening = _Flattening()
    for layer in graph.layers:
        flattening.take(layer)
    flat = replace(graph, layers=needed_layers(flattening.made, graph.outputs))
    return graph if flat.missing_sizes() else flat
