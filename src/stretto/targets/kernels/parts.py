"""Cuts a layer graph into what Stretto's own kernels can take, and the graphs around that, which TensorRT keeps."""

import math
from dataclasses import replace
from typing import TypeAlias

from stretto.graph.sizes import bounds
from stretto.targets.kernels.blocks import claims as blocks
from stretto.targets.kernels.blocks.indices import Unclaimed
from stretto.targets.kernels.blocks.values import Stack
from stretto.targets.kernels.convolutions import claims as convolutions
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import HALVES, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, append_layer

FEW_ROWS, FEW_WEIGHTS = 64, 1 << 21

Part: TypeAlias = Graph | Stack | convolutions.Network


def _summed_in_float32(graph: Graph) -> Graph:
    """TensorRT-RTX sums halves in a half type. For a few rows, as in a classifier, float32 costs little more."""
    made: list[Layer] = []
    for layer in graph.layers:
        is_small = isinstance(layer.op, layers.MatMul) and bounds(math.prod(layer.outputs[0].shape[:-1]))[1] <= FEW_ROWS
        if is_small and layer.inputs[1].dtype in HALVES and bounds(math.prod(layer.inputs[1].shape))[1] <= FEW_WEIGHTS:
            wide = [append_layer(made, layer.origin, layers.Cast(DType.FLOAT32), x) for x in layer.inputs]
            product = append_layer(made, layer.origin, layer.op, *wide)
            made.append(replace(layer, op=layers.Cast(layer.outputs[0].dtype), inputs=(product,)))
        else:
            made.append(layer)
    return replace(graph, layers=tuple(made))


def _around_network(graph: Graph) -> list[Part]:
    try:
        parts: list[Part] = [*convolutions.cut(graph)]
    except (Unclaimed, RecursionError):  # The second is for a formula that is far too long for one kernel.
        parts = [graph]
    return [_summed_in_float32(x) if isinstance(x, Graph) else x for x in parts if not isinstance(x, Graph) or x.layers]


def split(graph: Graph) -> list[Part]:
    """The parts in the order in which they run. They share the graph's tensors."""
    return [x for part in blocks.split(graph) for x in (_around_network(part) if isinstance(part, Graph) else [part])]
