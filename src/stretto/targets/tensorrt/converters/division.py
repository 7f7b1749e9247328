"""Quotients and remainders, with PyTorch's signs.

There is no `&` or `|` here, since one of its operands could be a constant (`DECIDED_LOGIC`).
"""

import math

import torch

from stretto.targets.tensorrt.builder import elementwise
from stretto.targets.tensorrt.builder.elementwise import trunc, unary, where
from stretto.targets.tensorrt.builder.layout import gather
from stretto.targets.tensorrt.builder.value import (
    HALVES,
    Operand,
    Value,
    binary,
    equal,
    promote,
    result_type,
    true_divide,
)
from stretto.targets.tensorrt.converters.registry import aten, converts

_MANTISSA_BITS = 25  # Float32's 24, and one for a logarithm that is off by one.


def _operands(a: Operand, b: Operand) -> list[Value]:
    """Promoted, and then in float32 if they are halves."""
    return [x.widened() if x.dtype in HALVES else x for x in promote(a, b)]


def _scaled(x: Value, exponent: Value) -> Value:
    """x * 2**exponent exactly, in two steps so that neither factor overflows."""
    powers = Value(2.0 ** torch.arange(-100.0, 101.0, dtype=torch.float32, device="cpu"))
    half = binary("floor_div", exponent, 2)
    return x * gather(powers, 0, half + 100) * gather(powers, 0, exponent - half + 100)


def _as_integer(x: Value) -> tuple[Value, Value]:
    """A positive, finite float as mantissa * 2**exponent, both int64."""
    exponent = unary("floor", unary("log", x) * (1 / math.log(2))).to(torch.int64) - _MANTISSA_BITS
    exponent = elementwise.maximum(exponent, -180)
    return _scaled(x, -exponent).to(torch.int64), exponent


def _float_fmod(a: Value, b: Value, dtype: torch.dtype) -> Value:
    """The exact remainder, by long division on integers.

    `a - trunc(a / b) * b` is off by a whole `b` when the quotient rounds up, as in 1.0 % 0.1.
    """
    divides = where(abs(a) < math.inf, abs(a), 0.0) >= where(abs(b) > 0, abs(b), math.inf)
    (rest, high), (divisor, low) = (_as_integer(where(divides, abs(x), 1.0)) for x in (a, b))
    divisor = where(high < low, divisor * 2, divisor)
    low = elementwise.minimum(low, high)
    shifts = Value(2 ** torch.arange(63, device="cpu"))
    span = math.log2(torch.finfo(dtype).max / torch.finfo(dtype).smallest_normal) + _MANTISSA_BITS
    divisor = elementwise.maximum(divisor, 1)
    steps = (elementwise.maximum(high - low - done, 0) for done in range(0, math.ceil(span), 62))
    factors = [rest, *(elementwise.remainder(gather(shifts, 0, elementwise.minimum(n, 62)), divisor) for n in steps)]
    # In a tree, since a chain can stall the build (`REMAINDER_CHAIN`).
    while len(factors) > 1:
        factors = [*factors[2:], elementwise.remainder(factors[0] * factors[1], divisor)]
    (rest,) = factors
    magnitude = _scaled(rest.widened(), low)
    return where(divides, magnitude * unary("sign", a), where(abs(a) < abs(b), a, math.nan))


def _wrong_side(rest: Value, b: Value) -> Value:
    return rest * unary("sign", b) < 0


@converts(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(x: Operand, other: Operand) -> Value:
    a, b = _operands(x, other)
    return _float_fmod(a, b, result_type(x, other)) if a.dtype.is_floating_point else a - binary("div", a, b) * b


@converts(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(x: Operand, other: Operand) -> Value:
    a, b = _operands(x, other)
    if not a.dtype.is_floating_point:
        return elementwise.remainder(a, b)
    rest = fmod(x, other)
    return where(_wrong_side(rest, b), rest + b, rest)


@converts(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(x: Operand, other: Operand) -> Value:
    a, b = _operands(x, other)
    if not a.dtype.is_floating_point:
        return binary("floor_div", a, b)
    rest = fmod(x, other)
    whole = unary("round", (a - rest) / b)
    return where(equal(b, 0), a / b, where(_wrong_side(rest, b), whole - 1, whole))


@converts(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
@converts(aten.divide.Tensor, aten.divide.Scalar, aten.divide.Tensor_mode, aten.divide.Scalar_mode)
@converts(aten.true_divide.Tensor, aten.true_divide.Scalar)
def div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, other)
    return trunc(elementwise.exact_divide(x, other)) if rounding_mode else true_divide(x, other)
