"""Sums, products, powers, and other functions of two tensors."""

import math

import torch

from stretto.graph.aten import Var
from stretto.graph.sizes import Scalar
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, remainder, sign_bit, unary, where
from stretto.targets.tensorrt.builder.layout import full
from stretto.targets.tensorrt.builder.value import (
    HALVES,
    Operand,
    Value,
    as_value,
    binary,
    equal,
    promote,
    result_type,
    true_divide,
)
from stretto.targets.tensorrt.converters.registry import aten, converts, prims


def _scaled_sum(function: str, x: Operand, other: Operand, alpha: Scalar) -> Value:
    if alpha == 1:
        return binary(function, x, other)
    dtype = result_type(x, other)
    dtype = torch.float32 if dtype in HALVES else dtype
    return binary(function, x, binary("prod", other, alpha, dtype), dtype)


@converts(aten.add.Tensor, aten.add.Scalar)
def add(x: Operand, other: Operand, alpha: Scalar) -> Value:
    return _scaled_sum("sum", x, other, alpha)


@converts(aten.sub.Tensor, aten.sub.Scalar, aten.subtract.Tensor, aten.subtract.Scalar)
def sub(x: Operand, other: Operand, alpha: Scalar) -> Value:
    return _scaled_sum("sub", x, other, alpha)


@converts(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(x: Operand, other: Operand, alpha: Scalar) -> Value:
    return _scaled_sum("sub", other, x, alpha)


@converts(aten.mul.Tensor, aten.mul.Scalar, aten.multiply.Tensor, aten.multiply.Scalar)
def mul(x: Operand, other: Operand) -> Value:
    return binary("prod", x, other)


@converts(aten.neg.default, aten.negative.default)
def neg(x: Value) -> Value:
    return -x


@converts(aten.abs.default, aten.absolute.default)
def absolute(x: Value) -> Value:
    return abs(x)


@converts(aten.square.default)
def square(x: Value) -> Value:
    return x * x


def _by_squaring(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _by_squaring(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _integer_power(base: Value, exponent: Value) -> Value:
    """TensorRT's own goes through float. From 64 on, only bases 0, 1 and -1 do not overflow."""
    odd = remainder(exponent, 2)
    left = where((exponent < 0) | (exponent > 63), odd + 64, exponent)
    result, factor = as_value(1, base.dtype), base
    for _ in range(7):
        result = where(equal(remainder(left, 2), 1), result * factor, result)
        left, factor = binary("floor_div", left, 2), factor * factor
    return where((exponent < 0) & ~equal(abs(base), 1), 0, result)


@converts(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Operand, exponent: Operand, *, out: Var) -> Value:
    floats = result_type(base, exponent).is_floating_point
    dtype = torch.float32 if floats else torch.int64
    if isinstance(exponent, int | float):
        x = as_value(base, dtype)
        if exponent == 0:
            return full(out.shape, 1, out.dtype)
        if abs(exponent) == 0.5:
            return unary("sqrt", x) if exponent > 0 else unary("recip", unary("sqrt", x))
        if exponent in (-2, -1, 1, 2, 3, 4) if floats else exponent > 0:
            raised = _by_squaring(x, abs(int(exponent)))
            return raised if exponent > 0 else true_divide(1, raised)
    return binary("pow", base, exponent, dtype) if floats else _integer_power(*promote(base, exponent, dtype=dtype))


@converts(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """From the nearer end, so that both ends are exact."""
    start, end, weight = promote(start, end, weight, dtype=torch.float32)
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@converts(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Value, other: Operand) -> Value:
    size = abs(x.floating())
    return where(sign_bit(as_value(other, torch.float32)), -size, size)


def _ratio(a: Value, b: Value) -> Value:
    """The smaller of two sizes over the larger: 0 for two zeros, and 1 for two infinities."""
    return where(equal(a, b), (a > 0).widened(), minimum(a, b) / maximum(a, b))


@converts(aten.hypot.default, prims.hypot.default)
def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a.widened()), abs(b.widened())
    ratio = _ratio(a, b)  # The squares themselves may overflow.
    return where(unary("isinf", a) | unary("isinf", b), math.inf, maximum(a, b) * unary("sqrt", 1 + ratio * ratio))


@converts(aten.atan2.default, aten.arctan2.default, prims.atan2.default)
def atan2(y: Value, x: Value) -> Value:
    y, x = y.widened(), x.widened()
    angle = unary("atan", _ratio(abs(y), abs(x)))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(sign_bit(x), math.pi - angle, angle)
    return where(sign_bit(y), -angle, angle)
