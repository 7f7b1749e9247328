"""Activation functions."""

import math

import torch

from stretto.errors import Unsupported
from stretto.graph.rewrites import prefers
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import (
    activation,
    expm1,
    log1p,
    maximum,
    minimum,
    polynomial,
    reduce,
    unary,
    where,
)
from stretto.targets.tensorrt.builder.layout import along, full, narrow
from stretto.targets.tensorrt.builder.value import HALVES, Value, as_value, emit, equal
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

_GELU_ARGUMENT = {
    "tanh": [math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)],
    "none": [0.797828137, 0.0364687858, -1.24857928e-4, -3.05817847e-5, 1.11912921e-6],
}
"""The tanh's argument over x, in powers of x². The exact GELU's is a minimax fit, which is within 4e-6 of it.

The usual tanh form will not do for it. That is up to 5e-4 off, always in the same direction, which makes a
trained BERT's error five times as large.
"""


@converts(aten.relu.default)
def relu(x: Value) -> Value:
    return activation("relu", x) if x.dtype.is_floating_point else maximum(x, 0)


@converts(aten.leaky_relu.default)
def leaky_relu(x: Value, negative_slope: float) -> Value:
    return where(x > 0, x, x * negative_slope)


@converts(aten.prelu.default)
def prelu(x: Value, slopes: Value) -> Value:
    return prelu_kernel(x, slopes.reshape() if slopes.numel == 1 else along(slopes, 1, x.rank))


@converts(aten._prelu_kernel.default)
def prelu_kernel(x: Value, slopes: Value) -> Value:
    return where(x > 0, x, x * slopes)


@converts(aten.rrelu.default)
def rrelu(x: Value, lower: float, upper: float, training: bool) -> Value:
    if training:
        raise Unsupported("it draws random slopes in training mode; call `model.eval()`")
    return leaky_relu(x, (lower + upper) / 2)


@converts(aten.threshold.default)
def threshold(x: Value, limit: float, value: float) -> Value:
    return where(x <= as_value(limit, x.dtype), as_value(value, x.dtype), x)


@converts(aten.softplus.default)
def softplus(x: Value, beta: float = 1, limit: float = 20) -> Value:
    x = x.widened()
    return where(x * beta > limit, x, log1p(unary("exp", x * beta)) / beta)


@converts(aten.mish.default)
def mish(x: Value) -> Value:
    return x.widened() * tanh(softplus(x))


@converts(aten.log_sigmoid.default)
def log_sigmoid(x: Value) -> Value:
    return minimum(x.widened(), 0) - log1p(unary("exp", -abs(x.widened())))


@converts(aten.glu.default)
def glu(x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    return narrow(x, dim, 0, half) * sigmoid(narrow(x, dim, half, half))


@converts(aten.elu.default)
def elu(x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    x = x.widened()
    return where(x > 0, x, alpha * expm1(x * input_scale)) * scale


@converts(aten.selu.default)
def selu(x: Value) -> Value:
    return elu(x, 1.6732632423543772, 1.0507009873554805)


@converts(aten.celu.default)
def celu(x: Value, alpha: float) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@converts(aten.hardtanh.default, aten.relu6.default)
def hardtanh(x: Value, low: float = 0, high: float = 6) -> Value:
    return minimum(maximum(x, as_value(low, x.dtype)), as_value(high, x.dtype))


@converts(aten.sigmoid.default, aten.special_expit.default)
def sigmoid(x: Value) -> Value:
    return activation("sigmoid", x)


@converts(aten.tanh.default, prims.tanh.default)
def tanh(x: Value) -> Value:
    return activation("tanh", x)


@converts(aten.silu.default)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@converts(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    # In a half type it would drop a NaN. Without the axes of a 1x1 map, it joins the product before it.
    flat = x.reshape(*x.shape[:2]) if x.shape[2:] == (1, 1) else x
    return activation("hard_sigmoid", flat.widened(), 1 / 6, 0.5).to(x.dtype).reshape(*x.shape)


@converts(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return x * activation("hard_sigmoid", x, 1 / 6, 0.5)


@converts(aten.gelu.default)
def gelu(x: Value, approximate: str) -> Value:
    if x.dtype not in HALVES or not prefers("GELU as a polynomial and a tanh"):
        return activation("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)
    x = x.widened()
    return x * (tanh(x * polynomial(x * x, _GELU_ARGUMENT[approximate])) * 0.5 + 0.5)


@converts(aten.softmax.int, aten._softmax.default)
def softmax(x: Value, dim: int) -> Value:
    ranked = x.widened().ranked(max(x.rank, 2))
    return emit(layers.Softmax(ranked.rank - max(x.rank, 1) + x.axis(dim)), ranked).reshape(*x.shape)


@converts(aten._safe_softmax.default)
def safe_softmax(x: Value, dim: int) -> Value:
    return where(equal(reduce("max", x, dim, keep=True), -math.inf), 0.0, softmax(x, dim))


@converts(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(x: Value, dim: int) -> Value:
    shifted = x.widened() - reduce("max", x, dim, keep=True)
    return shifted - unary("log", reduce("sum", unary("exp", shifted), dim, keep=True))


@converts(aten.dropout.default, aten.feature_dropout.default)
@converts(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
def dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Unsupported("dropout is active in training mode; call `model.eval()`")
    return x


@converts(aten.native_dropout.default)
def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    return dropout(x, p, train is not False), full(x.shape, True, torch.bool)
