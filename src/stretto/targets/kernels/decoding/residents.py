"""Puts a model's own weights into a layer graph that takes them as inputs. Views of them copy nothing."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from stretto.targets.kernels.blocks.indices import fixed
from stretto.targets.kernels.blocks.weights import Resident
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import FLOATS
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers


def _resident(tensor: Tensor, value: torch.Tensor, origin: str = "") -> Layer:
    value = value.clone() if value.data_ptr() % 16 else value  # Kernels load 16 bytes at a time.
    return Layer(Resident(tensor.dtype, tuple(value.shape), np.empty(0, np.uint8), value), (), (tensor,), origin)


def _folded(layer: Layer, operands: list[Layer]) -> torch.Tensor:
    if isinstance(source := operands[0].op, Resident):
        if isinstance(layer.op, layers.Reshape):
            return source.tensor.reshape(list(map(fixed, layer.op.shape)))
        if isinstance(layer.op, layers.Transpose):
            return source.tensor.permute(layer.op.order)
    return reference.evaluate(Graph((), (*operands, layer), layer.outputs), [], {})[0]


def with_residents(graph: Graph, weights: Mapping[Tensor, torch.Tensor], device: torch.device) -> Graph:
    """What depends only on floats that never change is computed here. Integers stay small until they are used."""
    made = {tensor: _resident(tensor, value.detach().to(device)) for tensor, value in weights.items()}
    kept = list(made.values())
    for layer in graph.layers:
        operands = [made[tensor] for tensor in layer.inputs if tensor in made and tensor.dtype in FLOATS]
        is_fixed = len(operands) == len(layer.inputs) and len(layer.outputs) == 1 and not list(layer.sizes())
        if is_fixed and any(isinstance(operand.op, Resident) for operand in operands):
            with device:
                kept.append(_resident(layer.outputs[0], _folded(layer, operands), layer.origin))
        else:
            kept.append(layer)
        if isinstance(kept[-1].op, layers.Constant):
            made[layer.outputs[0]] = kept[-1]
    inputs = tuple(tensor for tensor in graph.inputs if tensor not in weights)
    return replace(graph, inputs=inputs, layers=needed_layers(kept, graph.outputs))
