"""Follows sizes through a small tensor of integers, so that they come out as the sizes that went in.

height, width = torch.tensor([x.shape[2:] for x in levels])[0].tolist()
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import fx

from stretto import compat
from stretto.frontends.torch.values.history import History, Unknown, literal, traced
from stretto.graph.aten import leaves, map_leaves

MAX_ELEMENTS = 256


def _array(value: Any) -> Any:
    """Of Python objects, so that NumPy uses their own arithmetic."""
    if isinstance(value, np.ndarray):
        return value
    held = np.empty((), object)
    held[()] = value
    return held


def _divided(x: Any, y: Any, rounding_mode: Any = "floor") -> Any:
    if rounding_mode != "floor" or not all(isinstance(n, int) and n > 0 for n in _array(y).flat):
        raise Unknown
    return x // y


def _reduced(function: Any) -> Callable[..., Any]:
    def reduce(x: Any, dims: Any = None, keep: Any = False, *_: Any) -> Any:
        axes = tuple(axis for axis in leaves(dims) if isinstance(axis, int))
        return function(x, axis=axes or None, keepdims=bool(keep))

    return reduce


_SAME = (
    "to", "to_copy", "detach", "clone", "alias", "contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze",
)  # fmt: skip
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*_SAME, "scalar_tensor"), lambda x, *_: x),
    "stack": lambda parts, dim: np.stack(parts, dim),
    "cat": np.concatenate,
    "select": lambda x, dim, index: np.take(x, [int(index)], dim),
    "slice": lambda x, dim, *span: x[(*[slice(None)] * (dim % x.ndim), slice(*span))],
    "flip": lambda x, dims: np.flip(x, tuple(dims)),
    "add": lambda x, y, alpha: x + _array(y) * alpha,
    "sub": lambda x, y, alpha: x - _array(y) * alpha,
    "mul": lambda x, y: x * _array(y),
    "div": _divided,
    "floor_divide": _divided,
    "sum": _reduced(np.sum),
    "prod": _reduced(np.prod),
    "cumsum": lambda x, dim, *_: np.cumsum(x, dim),
    "zeros": lambda shape, *_: np.zeros(shape, object),
}


def is_small(x: Any) -> bool:
    """Whether `x` is a tensor that could hold a few sizes."""
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64):
        return False
    return all(isinstance(size, int) for size in x.shape) and x.numel() <= MAX_ELEMENTS


def stored_sizes(node: fx.Node) -> Any:
    """The elements as `tolist` would give them."""
    history, found = History(node.graph), dict[fx.Node, Any]()

    def elements(leaf: Any) -> Any:
        if not isinstance(leaf, fx.Node):
            return leaf
        if isinstance(value := traced(leaf), int | torch.SymInt):
            return value
        if not is_small(value) or not history.is_intact(leaf):
            raise Unknown
        if leaf not in found:
            found[leaf] = _array(computed(leaf)).reshape(tuple(value.shape))
        return found[leaf]

    def computed(made: Any) -> Any:
        if made.target is operator.getitem:
            name, args = history.call(made.args[0])
            if name != "unbind":
                raise Unknown
            return np.take(elements(args[0]), [made.args[1]], args[1])
        name, args = history.call(made)
        if name == "lift_fresh_copy":
            with compat.untraced():
                return np.array(literal(made).tolist(), object)
        if name == "new_zeros":
            name, args = "zeros", args[1:]
        if name not in _RULES:
            raise Unknown
        return _RULES[name](*map_leaves(elements, args[:1] if name in _SAME else args))

    return elements(node).tolist()
