"""Runs an engine's parts with no GPU: TensorRT's on the evaluator, and a stack's kernels in Triton's interpreter."""

import math

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from stretto.graph.sizes import evaluate, evaluate_shape
from stretto.runtime.mixed import weight_on
from stretto.targets.kernels.blocks.bucket import Blocks, BlocksInBucket
from stretto.targets.kernels.blocks.values import Stack
from stretto.targets.kernels.blocks.weights import DTYPES, Packed
from stretto.targets.kernels.blocks.writing import Table
from stretto.targets.kernels.convolutions.claims import Network
from stretto.targets.kernels.convolutions.filters import Filters
from stretto.targets.kernels.convolutions.network import NetworkOnGpu
from stretto.targets.kernels.kernel import ITEM_BYTES, Clear, Launch, Pointer, Tiled
from stretto.targets.kernels.parts import split
from stretto.targets.tensorrt import reference
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.padding.capacity import ranged_symbols, true_sizes
from tests.kernels.without_gpu import interpreted, jitted

PROCESSORS = 132


def in_bucket(stack, graph, capability=0, skips_padding=False):
    """The bucket for the graph's whole range."""
    if isinstance(stack, Network):
        return NetworkOnGpu(stack, capability, PROCESSORS)
    true = true_sizes(graph)
    ranges = tuple((symbol.name, symbol.low, symbol.high) for symbol in ranged_symbols(true))
    return BlocksInBucket(Blocks(stack, skips_padding), ranges, true, capability, PROCESSORS)


def _spoiled(size):
    """NaN as any float, and far out of range as an index."""
    return torch.full((size // 2 + 1,), 0x7FFF, dtype=torch.int16).view(torch.uint8)


def dtype_named(name):
    return torch.int8 if name == "bool" else DTYPES.get(name) or getattr(torch, name)


def _corner(x, shape):
    return x[tuple(map(slice, shape))]


def _run_stack(bucket, chosen, values, point, true):
    """Returns how many rows it worked on."""
    scratch = _spoiled(bucket.scratch_bytes)
    memory = {key: scratch[offset:-2] for key, offset in bucket.offsets.items()}
    memory[Table.SIZES] = torch.tensor([evaluate(size, point) for size in true], dtype=torch.int64).view(torch.uint8)
    for tensor in (*bucket.inputs, *bucket.outputs):
        shape = bucket.shape_of(tensor)
        memory[tensor] = _spoiled(size := math.prod(shape) * ITEM_BYTES[tensor.dtype])[:size]
        inner = _corner(
            memory[tensor].view(getattr(torch, tensor.dtype)).view(shape), evaluate_shape(tensor.shape, point)
        )
        values[tensor] = inner.copy_(values[tensor]) if tensor in bucket.inputs else inner

    def typed(x):
        if isinstance(x.memory, Packed | Constant | Filters) and x.memory not in memory:
            memory[x.memory] = weight_on(x.memory, torch.device("cpu")).flatten().view(torch.uint8)
        flat = memory[x.memory].view(dtype_named(x.dtype))
        return flat[x.offset :] if isinstance(x, Pointer) else flat[: x.rows * x.columns].view(x.rows, x.columns)

    def argument(x, kind):
        if isinstance(x, Tiled):
            return TensorDescriptor.from_tensor(typed(x), list(map(int, kind.split("[")[1][:-2].split(","))))
        return typed(x) if isinstance(x, Pointer) else x

    for action in bucket.actions(chosen):
        if isinstance(action, Clear):
            memory[action.memory][: action.size] = 0
        elif isinstance(action, Launch):
            programs = min(action.programs, 3) if action.loops else action.programs
            with interpreted():
                jitted(action.kernel)[programs,](*map(argument, action.arguments, action.kernel.types))
        else:
            operand, matrix, bias, result, *scales = (x and typed(x) for x in action)
            scale = math.prod(scales) if action.matrix_scale else 1
            result.copy_(operand.float() @ matrix.float().T * scale + (0 if bias is None else bias))
    return int(memory[Table.COUNT].view(torch.int32)[0]) if bucket.setting.is_packed else bucket.setting.rows


def run_parts(graph, inputs, point, skips_padding=False):
    """The graph's outputs, and the rows that each stack worked on."""
    values, rows = dict(zip(graph.inputs, inputs, strict=True)), []
    for part in split(graph):
        if isinstance(part, Stack | Network):
            bucket = in_bucket(part, graph, skips_padding=skips_padding)
            chosen = [choices[0] for choices in bucket.choices]
            rows.append(_run_stack(bucket, chosen, values, point, true_sizes(graph)))
        else:
            results = reference.evaluate(part, [values[tensor] for tensor in part.inputs], point)
            values |= zip(part.outputs, results, strict=True)
    return [values[tensor] for tensor in graph.outputs], rows
