"""Elementwise functions and reductions on values."""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from stretto.builder.value import Operand, Value, as_value, binary, emit, promote, same_rank
from stretto.ir import layers, sizes


def unary(function: str, x: Value) -> Value:
    """One of TensorRT's unary operations on floats. Integers and bools become float32."""
    return emit(layers.Unary(function), x.floating())


def activation(function: str, x: Value, alpha: float = 0.0, beta: float = 0.0) -> Value:
    return emit(layers.Activation(function, float(alpha), float(beta)), x.floating())


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return emit(layers.Select(), *same_rank([condition.to(torch.bool), *promote(yes, no)]))


def _extreme(function: str, a: Operand, b: Operand) -> Value:
    a, b = promote(a, b)
    result = binary(function, a, b)
    never_nan = not b.dtype.is_floating_point or (b.data is not None and not b.data.isnan().any())
    # TensorRT keeps a NaN only from the first operand.
    return result if never_nan else where(unary("isnan", b), b, result)


def maximum(a: Operand, b: Operand) -> Value:
    return _extreme("max", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return _extreme("min", a, b)


def trunc(x: Value) -> Value:
    return where(x < 0, unary("ceil", x), unary("floor", x)) if x.dtype.is_floating_point else x


def expm1(x: Value) -> Value:
    """exp(x) - 1, which near zero is a short series: the subtraction would cancel."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return where(abs(x) < 0.1, series, unary("exp", x) - 1)


def remainder(a: Operand, b: Operand) -> Value:
    """Of integers, with the sign of `b`."""
    a, b = promote(a, b)
    return a - binary("floor_div", a, b) * b


def axes_of(x: Value, dims: Sequence[int] | int | None) -> tuple[int, ...]:
    """PyTorch's `dim` argument as sorted axes. None and [] mean all."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted({x.axis(dim) for dim in dims or range(x.rank)})) if x.rank else ()


def reduce(
    function: Literal["sum", "prod", "max", "min", "avg"],
    x: Value,
    dims: Sequence[int] | int | None,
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
    if function == "avg" and not sizes.known(count > 0):  # The mean of nothing is NaN.
        return reduce("sum", x, axes, keep) / as_value(count, torch.float32)
    return emit(layers.Reduce(function, axes, keep), x)


def count_over(x: Value, axes: Sequence[int]) -> sizes.Size:
    """How many elements a reduction over `axes` combines."""
    return math.prod(x.shape[axis] for axis in axes)
