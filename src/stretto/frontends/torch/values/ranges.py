"""Finds limits for a tensor's elements from the ops that made it, such as a `clamp`."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from stretto import compat
from stretto.frontends.torch.values.history import History, Unknown, literal, traced
from stretto.graph.aten import leaves

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
MAX_DEPTH = 40

_PICKING = {
    "to", "to_copy", "type_as", "detach", "clone", "alias", "contiguous", "view", "reshape", "flatten", "unflatten",
    "squeeze", "unsqueeze", "expand", "expand_as", "repeat", "permute", "transpose", "t", "flip", "roll", "select",
    "slice", "narrow", "index", "index_select", "gather", "masked_select", "repeat_interleave", "amax", "amin", "cat",
    "stack", "unbind", "split", "split_with_sizes", "chunk", "sort", "topk", "max", "min", "scalar_tensor",
}  # fmt: skip
"""Ops whose elements are among those of their first argument."""
_FIXED = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "sin": (-1, 1), "cos": (-1, 1), "ones": (1, 1)}
_FIXED |= {"ones_like": (1, 1), "zeros": (0, 0), "zeros_like": (0, 0)}


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _each(function: Any, a: Range, b: Range) -> Range:
    return function(a[0], b[0]), function(a[1], b[1])


def _whole(limits: Range) -> Range:
    low, high = limits
    return math.floor(low) if math.isfinite(low) else low, math.ceil(high) if math.isfinite(high) else high


class Ranges:
    def __init__(self, graph: fx.Graph, size_range: Callable[[Any], Range]) -> None:
        self._history, self._size_range, self._found = History(graph), size_range, dict[fx.Node, Range]()

    def of(self, value: Any, depth: int = 0) -> Range:
        """NaN is left aside: it makes no size."""
        if isinstance(value, list | tuple):
            return hull(*(self.of(item, depth) for item in value))
        if not isinstance(actual := traced(value), torch.Tensor):
            return self._size_range(actual) if isinstance(actual, int | float | torch.SymInt) else ANY
        if actual.dtype == torch.bool:
            return 0, 1
        if value not in self._found:
            limits = ANY
            with suppress(Unknown):
                limits = self._derived(value, depth + 1) if depth < MAX_DEPTH and not actual.is_complex() else ANY
            self._found[value] = _in_type(limits, actual.dtype)
        return self._found[value]

    def _derived(self, node: Any, depth: int) -> Range:
        def of(value: Any, absent: float = 0) -> Range:
            return (absent, absent) if value is None else self.of(value, depth)

        if node.target is operator.getitem:
            name, args = self._history.call(node.args[0])
            are_places = node.args[1] and name in ("sort", "topk", "max", "min")
            return of(args[0]) if name in _PICKING and not are_places else ANY
        name, args = self._history.call(node)
        match name, args:
            case "lift_fresh_copy", _:
                with compat.untraced():
                    data = literal(node)
                    return (data.min().item(), data.max().item()) if data.numel() else ANY
            case "clamp" | "clip", (x, low, high):
                return _each(min, _each(max, of(x), of(low, -math.inf)), of(high, math.inf))
            case "clamp_min" | "maximum" | "max", (x, y):
                return _each(max, of(x), of(y))
            case "clamp_max" | "minimum" | "min", (x, y):
                return _each(min, of(x), of(y))
            case "relu", (x,):
                return _each(max, of(x), (0, 0))
            case "abs", (x,):
                return 0, max(map(abs, of(x)))
            case "exp" | "softplus", _:
                return 0, math.inf
            case "round" | "floor" | "ceil" | "trunc", (x,):
                return _whole(of(x))
            case "add" | "sub", (x, y, alpha):
                return _each(operator.add, of(x), product(of(y), of(alpha if name == "add" else -alpha)))
            case "rsub", (x, y, alpha):
                return _each(operator.add, of(y), product(of(x), of(-alpha)))
            case "neg", (x,):
                return product(of(x), (-1, -1))
            case "mul", (x, y):
                return product(of(x), of(y))
            case "div" | "floor_divide", (x, y, *mode) if of(y)[0] > 0:
                quotient = product(of(x), (1 / of(y)[1], 1 / of(y)[0]))
                return _whole(quotient) if name != "div" or any(mode) else quotient
            case "remainder", (_, y) if of(y)[0] > 0:
                return 0, of(y)[1]
            case ("where", (_, x, y)) | ("masked_fill", (x, _, y)):
                return hull(of(x), of(y))
            case "sum" | "cumsum", (x, *rest):
                shape = traced(x).shape
                dims = [dim for dim in leaves(rest[:1]) if isinstance(dim, int) and shape] or range(len(shape))
                count = self._size_range(math.prod(shape[dim] for dim in dims))
                return product(of(x), (min(count[0], 1), count[1]) if name == "cumsum" else count)
            case "view", (_, torch.dtype()):
                return ANY
            case "repeat_interleave", (_, None | int()):  # The form that takes only counts.
                return ANY
        return of(args[0]) if name in _PICKING else _FIXED.get(name, ANY)


def _in_type(limits: Range, dtype: torch.dtype) -> Range:
    low, high = limits
    if not low <= high:
        return ANY
    if dtype.is_floating_point:  # A few roundings may pass a limit, unless it is a small whole number.
        slack = 4 * torch.finfo(dtype).eps
        low, high = (
            end if abs(end) < 1 / slack and end == int(end) else end + sign * slack * abs(end)
            for sign, end in ((-1, low), (1, high))
        )
        return (low, high) if low <= high else ANY
    if dtype.is_complex:
        return ANY
    low, high = (math.trunc(end) if math.isfinite(end) else end for end in limits)
    held = torch.iinfo(dtype)
    # Only int64 is taken never to wrap around.
    return (low, high) if dtype == torch.int64 or held.min <= low <= high <= held.max else ANY
