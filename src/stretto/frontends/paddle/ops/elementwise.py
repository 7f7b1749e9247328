"""Arithmetic, comparisons and logic. Paddle saves type promotion as casts, so operands agree in dtype."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.values import Number, Value, converted, scalar

_UNARY = (
    "abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp expm1 floor isfinite isinf "
    "isnan log log10 log1p log2 logical_not reciprocal rsqrt sign sin sinh sqrt square tan tanh trunc"
)
_BINARY = (
    "add atan2 bitwise_and bitwise_or bitwise_xor copysign floor_divide fmax fmin logical_and logical_or logical_xor "
    "maximum minimum remainder"
)
_RENAMED = {
    "subtract": "sub", "multiply": "mul", "elementwise_pow": "pow", "equal": "eq", "not_equal": "ne",
    "less_than": "lt", "less_equal": "le", "greater_than": "gt", "greater_equal": "ge",
}  # fmt: skip


def as_declared(x: Tensor, out: Type) -> Tensor:
    """Where PyTorch widens an integer result, or makes it a float, Paddle may keep the operand's dtype."""
    return x if x.dtype == out.dtype or (x.is_floating_point() and out.dtype.is_floating_point) else x.to(out.dtype)


def translate_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @translates(name)
    def unary(x: Tensor, *, out: Type) -> Tensor:
        return as_declared(function(x), out)


def _translate_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @translates(name)
    def binary(x: Tensor, y: Tensor, *, out: Type) -> Tensor:
        return as_declared(function(x, y), out)


for _name in _UNARY.split():
    translate_unary(_name, getattr(torch, _name))
for _name in (*_BINARY.split(), *_RENAMED):
    _translate_binary(_name, getattr(torch, _RENAMED.get(_name, _name)))


@translates("divide")
def divide(x: Tensor, y: Tensor, *, out: Type) -> Tensor:
    return x / y if out.dtype.is_floating_point or out.dtype.is_complex else torch.div(x, y, rounding_mode="trunc")


@translates("scale")
def scale(x: Tensor, scale: Value, *, bias: float = 0.0, bias_after_scale: bool = True) -> Tensor:
    factor: Any = scalar(scale, x.device)
    offset: Any = bias
    if not x.is_floating_point() and not x.is_complex():
        factor = factor.to(x.dtype) if isinstance(factor, Tensor) else converted(factor, x.dtype)
        offset = converted(bias, x.dtype)
    dtype = x.dtype
    if offset and not bias_after_scale:
        x = x + offset
    if isinstance(factor, Tensor) or factor != 1:
        x = x * factor
    x = x + offset if offset and bias_after_scale else x
    return x if x.dtype == dtype else x.to(dtype)


@translates("increment")
def increment(x: Tensor, *, value: float = 1.0) -> Tensor:
    return torch.add(x, converted(value, x.dtype))


@translates("pow")
def power(x: Tensor, *, y: float, out: Type) -> Tensor:
    return as_declared(x ** (y if out.dtype.is_floating_point else int(y)), out)


@translates("round")
def rounded(x: Tensor, *, decimals: int = 0) -> Tensor:
    return torch.round(x * 10.0**decimals) / 10.0**decimals if decimals and x.is_floating_point() else torch.round(x)


@translates("clip")
def clip(x: Tensor, low: Value, high: Value) -> Tensor:
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)

    def bound(value: Value) -> Any:
        found = scalar(value, x.device)
        if isinstance(found, Tensor):
            return found.to(x.dtype)
        return found if abs(found) == torch.inf else converted(min(max(found, limits.min), limits.max), x.dtype)

    least, most = bound(low), bound(high)
    if isinstance(least, Tensor) or isinstance(most, Tensor):
        return x.clamp(min=least).clamp(max=most)
    return x.clamp(least, most)


@translates("where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@translates("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x.dtype), x)


@translates("add_n")
def add_n(inputs: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, inputs)


@translates("lerp")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@translates("equal_all")
def equal_all(x: Tensor, y: Tensor) -> Tensor:
    return (x == y).all() if x.shape == y.shape else x.new_zeros((), dtype=torch.bool)


@translates("isclose")
def isclose(x: Tensor, y: Tensor, rtol: Number, atol: Number, *, equal_nan: bool = False) -> Tensor:
    return torch.isclose(x, y, rtol, atol, equal_nan)
