"""Arithmetic on sizes: the ops that a graph applies to a shape tensor, element by element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stretto.frontends.onnx.dtypes import carried
from stretto.frontends.onnx.known import is_constant, known
from stretto.frontends.onnx.registry import follows, translates
from stretto.frontends.translation.arithmetic import exactly, multiply
from stretto.frontends.translation.values import Known, Value, converted, is_symbolic, surely

_HOLD_SIZES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)


@translates("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return Known(torch.int64, tuple(x.shape[start:end]))


@translates("Size")
def size(x: Value) -> Known:
    return Known(torch.int64, (math.prod(x.shape),), 0)


def _each(function: Callable[..., Any], dtype: torch.dtype, *operands: Known) -> Known | None:
    if dtype not in _HOLD_SIZES:
        return None
    places = np.broadcast_arrays(*(np.arange(len(x.items)).reshape(x.shape) for x in operands))
    rows = zip(*([x.items[i] for i in place.flat] for x, place in zip(operands, places, strict=True)), strict=True)
    results = [function(*row) for row in rows]
    if any(item is None for item in results):
        return None
    return known((_settled(converted(item, dtype)) for item in results), dtype, places[0].shape)


def _settled(item: Any) -> Any:
    """A condition that the ranges decide, as a plain bool."""
    if isinstance(item, torch.SymBool):
        return True if surely(item) else False if surely(torch.sym_not(item)) else item
    return item


def _truncated(a: Any, b: Any) -> Any:
    if not surely(b > 0):
        return None
    return a // b if surely(a >= 0) else torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b


@follows("Div")
def divide(a: Known, b: Known) -> Known | None:
    return _each(exactly(operator.truediv if a.dtype.is_floating_point else _truncated, True), a.dtype, a, b)


@follows("Mod")
def remainder(a: Known, b: Known) -> Known | None:
    return _each(exactly(lambda m, n: m % n if surely(m >= 0) and surely(n > 0) else None), a.dtype, a, b)


@follows("Pow")
def power(a: Known, b: Known) -> Known | None:
    return _each(exactly(lambda m, n: m**n if isinstance(n, int) and 0 < n < 4 else None), a.dtype, a, b)


def _follow(name: str, function: Callable[[Any, Any], Any], dtype: torch.dtype | None = None) -> None:
    @follows(name)
    def binary(a: Known, b: Known) -> Known | None:
        return None if a.dtype == torch.bool and name == "Equal" else _each(function, dtype or a.dtype, a, b)


_follow("Add", exactly(operator.add))
_follow("Sub", exactly(operator.sub))
_follow("Mul", multiply)
_follow("And", operator.and_)
_follow("Or", operator.or_)
for _name, _test in {
    "Equal": operator.eq, "Less": operator.lt, "LessOrEqual": operator.le,
    "Greater": operator.gt, "GreaterOrEqual": operator.ge,
}.items():  # fmt: skip
    _follow(_name, exactly(_test), torch.bool)


def _follow_many(name: str, reduction: str, function: Callable[[Any, Any], Any]) -> None:
    def combined(*items: Any) -> Any:
        return functools.reduce(exactly(function), items) if items else None

    def pointwise(inputs: list[Known]) -> Known | None:
        return _each(combined, inputs[0].dtype, *inputs)

    @follows(reduction)
    def reduced(x: Known, axes: Any, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Known | None:
        total = combined(*x.items) if x.ndim == 1 and x.dtype != torch.bool and not noop_with_empty_axes else None
        return None if total is None else Known.of([total], x.dtype, keepdims)

    if name:
        follows(name)(pointwise)


_follow_many("Max", "ReduceMax", torch.sym_max)
_follow_many("Min", "ReduceMin", torch.sym_min)
_follow_many("Sum", "ReduceSum", operator.add)
_follow_many("", "ReduceProd", operator.mul)


def _follow_unary(name: str, function: Any) -> None:
    @follows(name)
    def unary(x: Known) -> Known | None:
        return _each(lambda n: function(n) if is_symbolic(n) or math.isfinite(n) else None, x.dtype, x)


for _name, _function in {
    "Floor": math.floor, "Ceil": math.ceil, "Neg": operator.neg, "Not": torch.sym_not, "Abs": abs,
}.items():  # fmt: skip
    _follow_unary(_name, _function)


@follows("Where")
def where(condition: Known, a: Known, b: Known) -> Known | None:
    def chosen(test: Any, m: Any, n: Any) -> Any:
        if is_constant(test):
            return m if test else n
        return n + converted(test, torch.int64) * (m - n) if a.dtype in (torch.int32, torch.int64) else None

    return _each(chosen, a.dtype, condition, a, b)


@follows("Cast")
def cast(x: Known, *, to: int) -> Known | None:
    return _each(lambda item: item, carried(to), x)
