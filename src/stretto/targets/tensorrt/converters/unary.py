"""Functions of one tensor that TensorRT has as they are, or nearly."""

import math
from functools import partial

import torch

from stretto.targets.tensorrt.builder.elementwise import exact_divide, is_nan, sign_bit, trunc, unary, where
from stretto.targets.tensorrt.builder.value import Value, as_value, equal
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

for _name in ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan"):
    converts(getattr(aten, _name).default, getattr(prims, _name).default)(partial(unary, _name))
converts(aten.reciprocal.default, prims.reciprocal.default)(partial(unary, "recip"))
converts(aten.isnan.default)(is_nan)
converts(aten.isinf.default)(partial(unary, "isinf"))
converts(aten.trunc.default, prims.trunc.default)(trunc)
converts(aten.signbit.default, prims.signbit.default)(sign_bit)


def _rounded(function: str, x: Value) -> Value:
    return unary(function, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "round"):
    converts(getattr(aten, _name).default, getattr(prims, _name).default)(partial(_rounded, _name))


@converts(aten.round.decimals)
def round_to(x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    x = x.widened()
    return unary("round", x * scale) / scale if decimals >= 0 else unary("round", exact_divide(x, scale)) * scale


@converts(aten.frac.default)
def frac(x: Value) -> Value:
    return x - trunc(x)


@converts(aten.rsqrt.default, prims.rsqrt.default)
def rsqrt(x: Value) -> Value:
    return unary("recip", unary("sqrt", x.widened()))


@converts(aten.sign.default, aten.sgn.default, prims.sign.default)
def sign(x: Value) -> Value:
    """The sign of NaN is 0."""
    return (x > 0).to(torch.int32) - (x < 0).to(torch.int32)


@converts(aten.isfinite.default, prims.isfinite.default)
def isfinite(x: Value) -> Value:
    return ~(is_nan(x) | unary("isinf", x))


@converts(aten.nan_to_num.default)
def nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    infinite = where(x > 0, as_value(limits.max if high is None else high, x.dtype), limits.min if low is None else low)
    return where(is_nan(x), 0.0 if nan is None else nan, where(unary("isinf", x), infinite, x))


@converts(aten.sinc.default, aten.special_sinc.default)
def sinc(x: Value) -> Value:
    angle = x.widened() * math.pi
    return where(equal(x, 0), 1.0, unary("sin", angle) / angle)


@converts(aten.angle.default)
def angle(x: Value) -> Value:
    return where(is_nan(x), math.nan, where(x < 0, math.pi, 0.0))
