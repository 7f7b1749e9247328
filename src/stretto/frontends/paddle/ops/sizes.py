"""Arithmetic on sizes: the ops that Paddle applies to a shape tensor, element by element."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from stretto.frontends.paddle.registry import follows, translates
from stretto.frontends.translation.arithmetic import exactly, multiply, pairwise
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.values import Known, Number, Numbers, Value, converted, is_symbolic


@translates("shape", "shape64")
def shape(x: Value, *, out: Type) -> Known:
    return Known(out.dtype, tuple(x.shape))


@translates("numel")
def numel(x: Value) -> Known:
    return Known(torch.int64, (math.prod(x.shape),), 0)


@translates("is_empty")
def is_empty(x: Value) -> Known:
    return Known(torch.bool, (math.prod(x.shape) == 0,), 0)


def _follow_binary(name: str, function: Callable[[Any, Any], Any]) -> None:
    @follows(name)
    def binary(x: Known, y: Known, *, out: Type) -> Known | None:
        return pairwise(function, x, y, out.dtype)


for _name, _function in {
    "add": exactly(operator.add),
    "subtract": exactly(operator.sub),
    "multiply": multiply,
    "divide": exactly(operator.truediv, divides=True),
    "floor_divide": exactly(operator.floordiv, divides=True),
    "remainder": exactly(operator.mod, divides=True),
    "maximum": exactly(torch.sym_max),
    "minimum": exactly(torch.sym_min),
    "equal": exactly(operator.eq),
    "not_equal": exactly(operator.ne),
    "less_than": exactly(operator.lt),
    "less_equal": exactly(operator.le),
    "greater_than": exactly(operator.gt),
    "greater_equal": exactly(operator.ge),
    "logical_and": lambda a, b: converted(a, torch.bool) & converted(b, torch.bool),
    "logical_or": lambda a, b: converted(a, torch.bool) | converted(b, torch.bool),
}.items():
    _follow_binary(_name, _function)


@follows("scale")
def scale(x: Known, scale: Known, *, bias: float = 0.0, bias_after_scale: bool = True) -> Known | None:
    factor, offset = (Known.of([number], x.dtype, 0) for number in (scale.items[0], bias))
    steps = [(multiply, factor, 1), (exactly(operator.add), offset, 0)]
    result: Known | None = x
    for function, operand, neutral in steps if bias_after_scale else reversed(steps):
        if result and (is_symbolic(operand.items[0]) or operand.items[0] != neutral):
            result = pairwise(function, result, operand, x.dtype)
    return result


@follows("increment")
def increment(x: Known, *, value: float = 1.0) -> Known | None:
    return scale(x, Known(x.dtype, (1,)), bias=value)


@follows("logical_not")
def logical_not(x: Known) -> Known:
    return Known(torch.bool, tuple(torch.sym_not(converted(item, torch.bool)) for item in x.items), x.ndim)


def _follow_rounding(name: str, function: Callable[[Any], Any]) -> None:
    @follows(name)
    def rounded(x: Known) -> Known | None:
        finite = all(is_symbolic(item) or math.isfinite(item) for item in x.items)
        return Known.of(map(function, x.items), x.dtype, x.ndim) if finite else None


_follow_rounding("floor", math.floor)
_follow_rounding("ceil", math.ceil)


@follows("prod")
def prod(x: Known, axis: Any, *, out: Type) -> Known | None:
    return None if x.dtype.is_floating_point else Known.of([math.prod(x.items)], out.dtype, len(out.shape))


@follows("reshape", "squeeze", "unsqueeze", "flatten")
def same_elements(x: Known, how: Any, *, out: Type) -> Known | None:
    return Known(x.dtype, x.items, len(out.shape)) if out.shape in ((-1,), (len(x.items),), ()) else None


@follows("stack", "concat")
def join(x: list[Known], axis: Any, *, out: Type) -> Known | None:
    return Known(out.dtype, tuple(item for part in x for item in part.items)) if len(out.shape) == 1 else None


@follows("slice", "strided_slice")
def take_range(x: Known, starts: Numbers, ends: Numbers, strides: Numbers | None, *, out: Type) -> Known | None:
    bounds = [*starts, *ends, *(strides or [1])]
    if len(bounds) != 3 or any(map(is_symbolic, bounds)):
        return None
    start, end, step = bounds
    # An index of -1 is saved as the range from -1 to 0.
    items = x.items[start:end:step] if out.shape else (x.items[start],)
    return Known(x.dtype, items, len(out.shape))


@follows("gather", "index_select")
def take(x: Known, index: Known, axis: Any) -> Known | None:
    return (
        None
        if any(map(is_symbolic, index.items))
        else Known(x.dtype, tuple(x.items[i] for i in index.items), index.ndim)
    )


@follows("split_with_num")
def split_with_num(x: Known, axis: Number, *, num: int) -> list[Known]:
    size = len(x.items) // num
    return [Known(x.dtype, x.items[part * size : (part + 1) * size]) for part in range(num)]


@follows("unbind", "unstack")
def unbind(x: Known) -> list[Known]:
    return [Known(x.dtype, (item,), 0) for item in x.items]


@follows("set_value_with_tensor")
def put_range(x: Known, values: Known, starts: Numbers, ends: Numbers, steps: Numbers) -> Known | None:
    bounds = [*starts, *ends, *steps]
    if len(bounds) != 3 or any(map(is_symbolic, bounds)):
        return None
    places, items = range(len(x.items))[slice(*bounds)], list(x.items)
    if len(values.items) not in (1, len(places)):
        return None
    for count, place in enumerate(places):
        items[place] = values.items[count % len(values.items)]
    return Known.of(items, x.dtype)


@follows("set_value")
def put_constants(x: Known, starts: Numbers, ends: Numbers, steps: Numbers, *, values: list[Any]) -> Known | None:
    return put_range(x, Known.of(values, x.dtype), starts, ends, steps)
