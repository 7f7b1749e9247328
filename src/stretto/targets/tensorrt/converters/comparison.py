"""Comparisons, logic, and choosing between values."""

import operator
from collections.abc import Callable
from functools import partial

import torch

from stretto.targets.tensorrt.builder.elementwise import is_nan, maximum, minimum, where
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, equal, promote
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

_COMPARISONS: dict[str, Callable[[Value, Operand], Value]] = {
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
for _name, _compare in _COMPARISONS.items():
    converts(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, getattr(prims, _name).default)(_compare)


def _logical(function: str, a: Value, b: Value) -> Value:
    return binary(function, a, b, torch.bool)


for _name in ("and", "or", "xor"):
    converts(getattr(aten, f"logical_{_name}").default)(partial(_logical, _name))


@converts(aten.logical_not.default)
def logical_not(x: Value) -> Value:
    return ~x.to(torch.bool)


converts(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)(where)
converts(aten.maximum.default, aten.max.other)(maximum)
converts(aten.minimum.default, aten.min.other)(minimum)


@converts(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, as_value(value, x.dtype), x)


@converts(aten.clamp.default, aten.clamp.Tensor, aten.clip.default, aten.clip.Tensor)
@converts(aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(x: Value, low: "Operand | None", high: "Operand | None" = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@converts(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(x: Value, high: Operand) -> Value:
    return minimum(x, high)


@converts(aten.fmax.default, prims.fmax.default)
def fmax(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    return where(is_nan(a), b, binary("max", a, where(is_nan(b), a, b)))


@converts(aten.fmin.default, prims.fmin.default)
def fmin(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    return where(is_nan(a), b, binary("min", a, where(is_nan(b), a, b)))
