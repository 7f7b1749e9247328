"""Lays widened weights out in the one format that the kernels read."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from stretto import weights
from stretto.errors import StrettoError
from stretto.targets.kernels.blocks.indices import VIEWS
from stretto.targets.kernels.blocks.values import Linear, Widened
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor, needed_layers

_FAR = 256
"""The scale is the slope between a step of 0 and this one."""


def _applied(op: Op, *values: torch.Tensor) -> torch.Tensor:
    inputs = tuple(Tensor(DType.FLOAT32, tuple(value.shape)) for value in values)
    layer = Layer.of(op, inputs, "")
    return reference.evaluate(Graph(inputs, (layer,), layer.outputs), values, {})[0]


def _along_path(weight: Widened) -> list[torch.Tensor]:
    """In the weight's shape: its steps, and what it would be if they were all 0, and all `_FAR`.

    Casts are passed over, so that the scales are not rounded to a half type.
    """
    factors = [layer.inputs[1 - number] for layer, number in weight.path if isinstance(layer.op, layers.Binary)]
    wanted = weight.path[0][0].inputs[0], *factors
    graph = replace(weight.graph, layers=needed_layers(weight.graph.layers, wanted), outputs=wanted)
    steps, *values = (value.float() for value in reference.evaluate(graph, [], {}))
    for layer in graph.layers:
        if isinstance(layer.op, layers.Constant):
            weights.release(layer.op.data)
    ends = [torch.full_like(steps, step) for step in (0, _FAR)]
    for layer, number in weight.path:
        if isinstance(layer.op, VIEWS):
            steps, *ends = (_applied(layer.op, x) for x in (steps, *ends))
        elif isinstance(layer.op, layers.Binary):
            factor = values.pop(0)
            ends = [_applied(layer.op, *((factor, x) if number else (x, factor))) for x in ends]
    return [steps, *ends]


def _packed(linear: Linear) -> tuple[torch.Tensor, torch.Tensor]:
    weight = linear.weight
    assert isinstance(weight, Widened)
    shape = linear.width, -1, weight.group
    steps, near, far = ((x if linear.transposed else x.mT).reshape(shape) for x in _along_path(weight))
    lowest = steps.amin(2)
    steps = steps - lowest[..., None]
    if steps.max() >= 1 << weight.bits:
        raise StrettoError(f"a weight that is stored in {weight.bits} bits has steps that need more")
    scales = (far[..., 0] - near[..., 0]) / _FAR
    offsets = near[..., 0] + (lowest - (1 << weight.bits)) * scales
    digits = steps.to(torch.uint8).reshape(linear.width, 8 // weight.bits, -1)
    matrix = digits[:, 0] | digits[:, 1] << 4 if weight.bits == 4 else digits[:, 0]
    return matrix, torch.stack([scales.T, offsets.T], 1)


def packed_steps(linears: Sequence[Linear], device: torch.device) -> torch.Tensor:
    """Bytes: first a row of steps for each column of the result, and then for each group a row of float32 scales and
    one of offsets. A weight is `(2**bits + step) * scale + offset`.

    In 4 bits, the low digits of a row hold the first half of its steps, and the high ones the second.
    """
    with device, torch.autocast("cuda", enabled=False):
        matrices, factors = zip(*map(_packed, linears), strict=True)
    return torch.cat([torch.cat(matrices).flatten(), torch.cat(factors, 2).flatten().view(torch.uint8)])
