"""The meaning of each kind of layer, TensorRT's quirks included."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError
from stretto.graph.sizes import Point, evaluate, evaluate_shape
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import require
from stretto.targets.tensorrt.reference.evaluator import defines


def _divide(a: Tensor, b: Tensor, rounding: str) -> Tensor:
    if a.is_floating_point():
        return (a / b).floor() if rounding == "floor" else a / b
    # As on a GPU, dividing by zero gives some number rather than an error.
    return torch.div(a, torch.where(b == 0, 1, b), rounding_mode=rounding)


def _extreme(beats: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    held, other = (b, a) if a.dtype in (torch.float16, torch.bfloat16) else (a, b)
    return torch.where(beats(other, held), other, held)


def _without_nan(x: Tensor, largest: bool) -> Tensor:
    """`x` with each NaN replaced by the number that loses to all others."""
    return x.masked_fill(x.isnan(), -math.inf if largest else math.inf) if x.is_floating_point() else x


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "not": torch.logical_not,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "recip": torch.reciprocal,
    **{name: getattr(torch, name) for name in ("abs", "neg", "ceil", "floor", "round", "isnan", "isinf")},
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh")},
    **{name: getattr(torch, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "sub": torch.sub,
    "prod": torch.mul,
    "div": lambda a, b: _divide(a, b, "trunc"),
    "floor_div": lambda a, b: _divide(a, b, "floor"),
    "pow": torch.pow,
    "min": partial(_extreme, torch.lt),
    "max": partial(_extreme, torch.gt),
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "equal": torch.eq,
    "greater": torch.gt,
    "less": torch.lt,
}
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "relu": lambda x, alpha, beta: x.relu(),
    "sigmoid": lambda x, alpha, beta: x.sigmoid(),
    "tanh": lambda x, alpha, beta: x.tanh(),
    "leaky_relu": lambda x, alpha, beta: F.leaky_relu(x, alpha),
    "clip": lambda x, alpha, beta: x.clamp(alpha, beta),
    "hard_sigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    # On some CPUs `F.gelu` gives NaN for infinity, and is 0.2% off at -4.
    "gelu_erf": lambda x, alpha, beta: x * 0.5 * (1 + (x * math.sqrt(0.5)).erf()),
    "gelu_tanh": lambda x, alpha, beta: F.gelu(x, approximate="tanh"),
}


@defines(layers.Constant)
def constant(op: layers.Constant, point: Point) -> Tensor:
    dtype = getattr(torch, op.dtype)
    if not op.data.size:
        return torch.empty(op.shape, dtype=dtype)
    return torch.as_tensor(op.data).view(dtype).reshape(op.shape)


@defines(layers.SizeValue)
def size_value(op: layers.SizeValue, point: Point) -> Tensor:
    return torch.tensor(int(evaluate(op.size, point)))


@defines(layers.Iota)
def iota(op: layers.Iota, point: Point) -> Tensor:
    return torch.arange(evaluate(op.length, point))


@defines(layers.Cast)
def cast(op: layers.Cast, point: Point, x: Tensor) -> Tensor:
    return x.to(getattr(torch, op.dtype))


@defines(layers.Unary)
def unary(op: layers.Unary, point: Point, x: Tensor) -> Tensor:
    return _UNARY[op.function](x)


@defines(layers.Binary)
def binary(op: layers.Binary, point: Point, a: Tensor, b: Tensor) -> Tensor:
    return _BINARY[op.function](a, b)


@defines(layers.Activation)
def activation(op: layers.Activation, point: Point, x: Tensor) -> Tensor:
    if (op.function, x.dtype == torch.float32) in (("clip", True), ("hard_sigmoid", False)):
        x = _without_nan(x, largest=op.function == "clip")
    return _ACTIVATIONS[op.function](x.float(), op.alpha, op.beta).to(x.dtype)


@defines(layers.Select)
def select(op: layers.Select, point: Point, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return torch.where(condition, yes, no)


@defines(layers.Reshape)
def reshape(op: layers.Reshape, point: Point, x: Tensor) -> Tensor:
    return x.reshape(evaluate_shape(op.shape, point))


@defines(layers.Transpose)
def transpose(op: layers.Transpose, point: Point, x: Tensor) -> Tensor:
    return x.permute(op.order)


@defines(layers.Slice)
def slice_(op: layers.Slice, point: Point, x: Tensor, *fill: Tensor) -> Tensor:
    start, shape, stride = (evaluate_shape(v, point) for v in (op.start, op.shape, op.stride))
    if 0 in shape or (fill and not x.numel()):
        return (fill[0] if fill else x.new_zeros(())).expand(shape)
    for axis, size in enumerate(x.shape):
        if (start[axis], shape[axis], stride[axis]) == (0, size, 1):
            continue
        index = start[axis] + torch.arange(shape[axis]) * stride[axis]
        outside = (index < 0) | (index >= size)
        require(op.mode != "strict_bounds" or not outside.any(), f"{op} leaves {tuple(x.shape)}")
        if op.mode == "wrap":
            index = index % size
        elif op.mode == "reflect":
            index = size - 1 - (index % max(2 * size - 2, 1) - size + 1).abs()
        x = x.index_select(axis, index.clamp(0, size - 1))
        if fill:
            x = torch.where(outside.reshape(-1, *[1] * (x.ndim - axis - 1)), fill[0], x)
    return x


@defines(layers.Concat)
def concat(op: layers.Concat, point: Point, *parts: Tensor) -> Tensor:
    return torch.cat(parts, op.axis)


def _in_range(indices: Tensor, size: int) -> Tensor:
    if (outside := indices[(indices < 0) | (indices >= size)]).numel():
        raise StrettoError(f"Index {int(outside[0])} is out of range for an axis of size {size}.")
    return indices.long()


@defines(layers.Gather)
def gather(op: layers.Gather, point: Point, x: Tensor, indices: Tensor) -> Tensor:
    picked = x.index_select(op.axis, _in_range(indices, x.shape[op.axis]).reshape(-1))
    return picked.reshape((*x.shape[: op.axis], *indices.shape, *x.shape[op.axis + 1 :]))


@defines(layers.GatherElements)
def gather_elements(op: layers.GatherElements, point: Point, x: Tensor, indices: Tensor) -> Tensor:
    others = [layers.replaced(tuple(t.shape), op.axis) for t in (x, indices)]
    require(others[0] == others[1], f"{op} of {x.shape} at {indices.shape}")
    return x.gather(op.axis, _in_range(indices, x.shape[op.axis]))


@defines(layers.ScatterElements)
def scatter(op: layers.ScatterElements, point: Point, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    require(indices.shape == updates.shape, f"{op} of {updates.shape} at {indices.shape}")
    require(updates.shape[op.axis] <= x.shape[op.axis], f"{op} of {updates.shape} into {x.shape}")
    return x.scatter(op.axis, _in_range(indices, x.shape[op.axis]), updates)


@defines(layers.Reduce)
def reduce(op: layers.Reduce, point: Point, x: Tensor) -> Tensor:
    if op.function == "prod":
        for axis in sorted(op.axes, reverse=True):
            x = x.prod(axis, op.keep, dtype=x.dtype)
        return x
    if op.function in ("max", "min"):
        x = _without_nan(x, op.function == "max")
    function = {"sum": Tensor.sum, "avg": Tensor.mean, "max": Tensor.amax, "min": Tensor.amin}
    return function[op.function](x, op.axes, op.keep).to(x.dtype)  # type: ignore[operator,no-any-return]


@defines(layers.CumSum)
def cumsum(op: layers.CumSum, point: Point, x: Tensor) -> Tensor:
    return x.cumsum(op.axis, dtype=x.dtype)


@defines(layers.TopK)
def top_k(op: layers.TopK, point: Point, x: Tensor) -> tuple[Tensor, Tensor]:
    require(evaluate(op.k, point) > 0, "top-k of no elements")
    # A NaN comes last, as the worst number there is, and loses its index.
    ranks = (-x if op.largest else x) if x.is_floating_point() else ~x if op.largest else x
    indices = ranks.argsort(dim=op.axis, stable=True)
    values = x.gather(op.axis, indices)
    values, indices = _without_nan(values, op.largest), indices.masked_fill(values.isnan(), x.shape[op.axis] - 1)
    k = evaluate(op.k, point)
    return values.narrow(op.axis, 0, k), indices.narrow(op.axis, 0, k).int()


@defines(layers.Softmax)
def softmax(op: layers.Softmax, point: Point, x: Tensor) -> Tensor:
    return x.softmax(op.axis)


@defines(layers.Normalize)
def normalize(op: layers.Normalize, point: Point, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    centred = x.float() - x.float().mean(op.axes, keepdim=True)
    variance = centred.square().mean(op.axes, keepdim=True)
    return (centred * (variance + op.epsilon).rsqrt() * scale + bias).to(x.dtype)


@defines(layers.MatMul)
def matmul(op: layers.MatMul, point: Point, a: Tensor, b: Tensor) -> Tensor:
    return (a.float() @ (b.mT if op.transpose_b else b).float()).to(a.dtype)


@defines(layers.WideMatMul)
def wide_matmul(op: layers.WideMatMul, point: Point, a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float().mT


def _rounded(x: Tensor, kind: layers.EightBits, scale: float) -> Tensor:
    steps, top = x.float() / scale, layers.LARGEST[kind]
    if kind == "int8":
        return steps.round().clamp(-top - 1, top) * scale
    return steps.clamp(-top, top).to(torch.float8_e4m3fn).float() * scale


@defines(layers.QuantizedMatMul)
def quantized_matmul(op: layers.QuantizedMatMul, point: Point, a: Tensor, b: Tensor) -> Tensor:
    return (_rounded(a, op.kind, op.a_scale) @ _rounded(b, op.kind, op.b_scale).mT).to(a.dtype)


@defines(layers.HideLater)
def hide_later(op: layers.HideLater, point: Point, scores: Tensor) -> Tensor:
    seen = torch.ones(evaluate_shape((op.rows, op.columns), point), dtype=torch.bool).tril()
    return scores.where(seen, -math.inf)


def _pad(x: Tensor, op: layers.Window, value: float = 0) -> Tensor:
    pairs = reversed(list(zip(op.before, op.after, strict=True)))
    return F.pad(x, [amount for pair in pairs for amount in pair], value=value)


def _functional(name: str, x: Tensor) -> Callable[..., Tensor]:
    function: Any = getattr(F, f"{name}{x.ndim - 2}d")
    return function  # type: ignore[no-any-return]


@defines(layers.Conv)
def conv(op: layers.Conv, point: Point, x: Tensor, *weights: Tensor) -> Tensor:
    geometry = {"stride": op.stride, "dilation": op.dilation, "groups": op.groups}
    # Each kind of CPU rounds float32 sums in its own way, and a deep network magnifies the difference.
    wide = torch.float64 if x.is_cpu else torch.float32
    return _functional("conv", x)(_pad(x.to(wide), op), *(w.to(wide) for w in weights), **geometry).to(x.dtype)


@defines(layers.Pool)
def pool(op: layers.Pool, point: Point, x: Tensor) -> Tensor:
    name, edge = "avg_pool", 0.0
    if op.function == "max":
        name, edge = "max_pool", torch.finfo(x.dtype).min
        x = _without_nan(x, largest=True).clamp(min=edge)
    return _functional(name, x)(_pad(x.float(), op, value=edge), op.window, op.stride).to(x.dtype)
