"""Logarithms, exponentials and their kin, which TensorRT has only in the natural base."""

import math

import torch

from stretto.targets.tensorrt.builder.elementwise import expm1, log1p, maximum, minimum, unary, where
from stretto.targets.tensorrt.builder.layout import gather
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, equal, promote
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

_LN2 = math.log(2)
_FAR = 4096.0
"""From here on, x * x + 1 is x * x in float32."""


def _nearest_power(base: int, exponent: Value) -> tuple[Value, Value]:
    """The nearest whole exponent whose power is a normal float32, and that power."""
    limit = int(126 / math.log2(base))
    powers = torch.tensor([float(base) ** k for k in range(-limit, limit + 1)], dtype=torch.float32, device="cpu")
    whole = unary("round", where(exponent > -limit, minimum(exponent, limit), -limit))
    return whole, gather(Value(powers), 0, whole.to(torch.int32) + limit)


def _logarithm(base: int, x: Value) -> Value:
    """Exact at the powers of the base, on which `floor(log2(n))` depends."""
    x = x.widened()
    whole, power = _nearest_power(base, unary("log", x) * (1 / math.log(base)))
    return where(equal(x, power), whole, whole + unary("log", x / power) * (1 / math.log(base)))


@converts(aten.log2.default, prims.log2.default)
def log2(x: Value) -> Value:
    return _logarithm(2, x)


@converts(aten.log10.default, prims.log10.default)
def log10(x: Value) -> Value:
    return _logarithm(10, x)


@converts(aten.exp2.default, aten.special_exp2.default, prims.exp2.default)
def exp2(x: Value) -> Value:
    """Exact for whole numbers."""
    x = x.widened()
    whole, power = _nearest_power(2, x)
    return where(equal(x, whole + 1), 2.0, unary("exp", (x - whole) * _LN2)) * power


@converts(aten.frexp.Tensor, prims.frexp.default)
def frexp(x: Value) -> tuple[Value, Value]:
    x = x.widened()
    regular = (abs(x) > 0) & (abs(x) < math.inf)
    exponent = where(regular, unary("round", unary("log", abs(x)) * (1 / _LN2)), 0.0)
    half = unary("floor", exponent * 0.5)  # In two steps, so that neither factor overflows.
    mantissa = x * _nearest_power(2, -half)[1] * _nearest_power(2, half - exponent)[1]
    over = regular & (abs(mantissa) >= 1)
    return where(over, mantissa * 0.5, mantissa), where(over, exponent + 1, exponent)


converts(aten.log1p.default, aten.special_log1p.default, prims.log1p.default)(log1p)
converts(aten.expm1.default, aten.special_expm1.default, prims.expm1.default)(expm1)


@converts(aten.logaddexp.default)
def logaddexp(a: Value, b: Value) -> Value:
    a, b = promote(a, b, dtype=torch.float32)
    gap = where(equal(a, b), 0.0, abs(a - b))  # Equal infinities have no difference.
    return maximum(a, b) + log1p(unary("exp", -gap))


def _times_log(x: Operand, y: Value, logarithm: Value) -> Value:
    x = as_value(x, torch.float32)
    return where(equal(x, 0) & ~unary("isnan", y), 0.0, x * logarithm)


@converts(aten.xlogy.Tensor, aten.xlogy.Scalar_Other, aten.xlogy.Scalar_Self)
def xlogy(x: Operand, y: Operand) -> Value:
    y = as_value(y, torch.float32)
    return _times_log(x, y, unary("log", y))


@converts(aten.special_xlog1py.default, aten.special_xlog1py.other_scalar, aten.special_xlog1py.self_scalar)
def xlog1py(x: Operand, y: Operand) -> Value:
    y = as_value(y, torch.float32)
    return _times_log(x, y, log1p(y))


@converts(aten.asinh.default, prims.asinh.default)
def asinh(x: Value) -> Value:
    a = abs(x.widened())
    size = where(a > _FAR, unary("log", a) + _LN2, log1p(a + a * a / (1 + unary("sqrt", 1 + a * a))))
    return where(x < 0, -size, size)


@converts(aten.acosh.default, prims.acosh.default)
def acosh(x: Value) -> Value:
    over = x.widened() - 1
    near = log1p(over + unary("sqrt", over) * unary("sqrt", over + 2))
    return where(over > _FAR, unary("log", x.widened()) + _LN2, near)


@converts(aten.atanh.default, prims.atanh.default)
def atanh(x: Value) -> Value:
    a = abs(x.widened())
    size = 0.5 * (log1p(a) - log1p(-a))
    return where(x < 0, -size, size)


@converts(prims.cbrt.default)
def cbrt(x: Value) -> Value:
    size = binary("pow", abs(x.widened()), 1 / 3)
    return where(x < 0, -size, size)
