"""Arithmetic on known elements. Each function gives None where a symbol would not round as a tensor does."""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from stretto.frontends.translation.values import Known, converted, is_symbolic

_CHECKED_SIZES = 1 << 16


@functools.cache
def _as_fraction(factor: float) -> Fraction | None:
    """A fraction whose multiples fall between the same integers as float32's products with `factor`."""
    fraction = Fraction(factor).limit_denominator(4096)
    if fraction == factor:
        return fraction
    size = np.arange(_CHECKED_SIZES)
    product, exact = size.astype(np.float32) * np.float32(factor), size * fraction.numerator / fraction.denominator
    return fraction if all((way(product) == way(exact)).all() for way in (np.floor, np.ceil)) else None


def times(size: Any, factor: float) -> Any:
    """A size times a float32, or None if symbols cannot be trusted to round as float32 does."""
    if not is_symbolic(size):
        return converted(size * factor, torch.float32)
    fraction = _as_fraction(factor) if isinstance(size, torch.SymInt) and abs(factor) < _CHECKED_SIZES else None
    if fraction is None:
        return None
    return size * fraction.numerator / fraction.denominator if fraction.denominator > 1 else size * fraction.numerator


def _whole(item: Any) -> Any:
    """An element as an integer, or None if it is not one."""
    if isinstance(item, float):
        return int(item) if item.is_integer() else None
    return item if isinstance(item, int | torch.SymInt) else None


def pairwise(function: Callable[[Any, Any], Any], x: Known, y: Known, dtype: torch.dtype) -> Known | None:
    (count,) = np.broadcast_shapes(len(x.items), len(y.items))
    results = [function(x.items[i % len(x.items)], y.items[i % len(y.items)]) for i in range(count)]
    return None if any(item is None for item in results) else Known.of(results, dtype, max(x.ndim, y.ndim))


def exactly(function: Callable[[Any, Any], Any], divides: bool = False) -> Callable[[Any, Any], Any]:
    """`function` on constants and on whole symbolic numbers. Floats in symbols would not round as a tensor's do."""

    def apply(a: Any, b: Any) -> Any:
        if is_symbolic(a) or is_symbolic(b):
            a, b = _whole(a), _whole(b)
        if a is None or b is None or any(isinstance(n, float) and not math.isfinite(n) for n in (a, b)):
            return None
        return None if divides and not is_symbolic(b) and b == 0 else function(a, b)

    return apply


def multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if is_symbolic(b) else (a, b)
    return times(a, b) if is_symbolic(a) and isinstance(b, float) else exactly(operator.mul)(a, b)
