"""Elementwise functions and reductions on values."""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from stretto.graph import sizes
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.layout import common_shape, expand, full, pad
from stretto.targets.tensorrt.builder.value import HALVES, Operand, Value, as_value, binary, emit, promote, same_rank

Dims = Sequence[int] | int | None
"""PyTorch's `dim` argument. None and [] mean every axis."""
_WRITTEN_OUT = 6
"""TensorRT writes out a sum of up to so many terms."""


def unary(function: str, x: Value) -> Value:
    """One of TensorRT's unary operations on floats. Integers and bools become float32."""
    return emit(layers.Unary(function), x.floating())


def activation(function: str, x: Value, alpha: float = 0.0, beta: float = 0.0) -> Value:
    return emit(layers.Activation(function, float(alpha), float(beta)), x.floating())


def _same_constant(a: Value, b: Value) -> bool:
    if a.data is None or b.data is None:
        return False
    first, second = a.data.cpu(), b.data.cpu()
    return torch.equal(first, second) and torch.equal(first.signbit(), second.signbit())


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    condition, yes, no = same_rank([condition.to(torch.bool), *promote(yes, no)])
    if _same_constant(yes, no):
        return expand(yes, common_shape(condition, yes))  # A selection may not build (`EQUAL_CHOICES`).
    return emit(layers.Select(), condition, yes, no)


def exact_divide(a: Operand, b: Operand) -> Value:
    """Correctly rounded, for a result that decides an integer. TensorRT sees no constant (`RECIPROCAL_DIVISION`)."""
    a, b = promote(a, b)
    hidden = a.dtype.is_floating_point and a.data is None and b.data is not None
    return binary("div", a, where(binary("equal", a, a), b, a) if hidden else b)


def _extreme(function: str, a: Operand, b: Operand) -> Value:
    a, b = promote(a, b)
    result = binary(function, a, b)
    # TensorRT keeps the NaN of only one operand: the first in float32, the second in a half type.
    for x in (a, b) if a.dtype in HALVES else (b,) * a.dtype.is_floating_point:
        if x.data is None or x.data.isnan().any():
            result = where(is_nan(x), x, result)
    return result


def maximum(a: Operand, b: Operand) -> Value:
    return _extreme("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return _extreme("min", a, b)


def trunc(x: Value) -> Value:
    return where(x < 0, unary("ceil", x), unary("floor", x)) if x.dtype.is_floating_point else x


def is_nan(x: Value) -> Value:
    return unary("isnan", x) if x.dtype.is_floating_point else full(x.shape, False, torch.bool)


def sign_bit(x: Value) -> Value:
    """True for -0.0 too. An engine cannot read the sign of a NaN, which counts as positive."""
    return (x < 0) | (unary("recip", x.widened()) < 0) if x.dtype.is_floating_point else x < 0


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant coefficient comes first."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def expm1(x: Value) -> Value:
    """exp(x) - 1 in float32, which near zero is a short series: the subtraction would cancel."""
    x = x.widened()
    return where(abs(x) < 0.1, x * polynomial(x, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120]), unary("exp", x) - 1)


def log1p(x: Value) -> Value:
    """log(1 + x) in float32, which near zero is the series of 2 atanh(x / (2 + x)): the sum would round."""
    x = x.widened()
    ratio = x / (x + 2)
    return where(abs(x) < 0.25, ratio * polynomial(ratio * ratio, [2, 2 / 3, 2 / 5, 2 / 7]), unary("log", x + 1))


def remainder(a: Operand, b: Operand) -> Value:
    """Of integers, with the sign of `b`."""
    a, b = promote(a, b)
    return a - binary("floor_div", a, b) * b


def axes_of(x: Value, dims: Dims) -> tuple[int, ...]:
    """Sorted, and counted from the front."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted({x.axis(dim) for dim in dims or range(x.rank)})) if x.rank else ()


def reduce(
    function: Literal["sum", "prod", "max", "min", "avg"],
    x: Value,
    dims: Dims,
    keep: bool = False,
) -> Value:
    """Sums, products and means of floats are computed, and returned, in float32."""
    if function == "avg" or (x.dtype.is_floating_point and function in ("sum", "prod")):
        x = x.widened()
    elif x.dtype == torch.bool:
        x = x.to(torch.int32)
    axes = axes_of(x, dims)
    if not axes:
        return x
    count = count_over(x, axes)
    if count == 0 and function in ("sum", "prod"):  # TensorRT does not say what these are of nothing.
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        return full(shape, int(function == "prod"), x.dtype)
    if function in ("max", "min") and not sizes.known(count > 0):  # Nor these: add an element that never wins.
        most = math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).max
        least = -most if x.dtype.is_floating_point else -most - 1
        x = pad(x, dict.fromkeys(axes, (0, 1)), value=least if function == "max" else most)
    # The mean of nothing is NaN, and a short one can be wrong (`WEIGHTED_MEAN`).
    if function == "avg" and (not sizes.known(count > 0) or sizes.known(count <= _WRITTEN_OUT)):
        return reduce("sum", x, axes, keep) / as_value(count, torch.float32)
    result = emit(layers.Reduce(function, axes, keep), x)
    if function in ("max", "min") and x.dtype.is_floating_point:  # TensorRT passes over a NaN.
        return where(emit(layers.Reduce("max", axes, keep), is_nan(x).to(x.dtype)) > 0, math.nan, result)
    return result


def count_over(x: Value, axes: Sequence[int]) -> sizes.Size:
    """How many elements a reduction over `axes` combines."""
    return math.prod(x.shape[axis] for axis in axes)
