"""Follows the two ways to a tensor that export loses. It takes each for a constant, and drops what is written to it.

One is `tensor.data`. The other is a buffer that some object holds too, as a static cache holds its model's.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch.lines import users_line
from stretto.graph.aten import leaves

_DATA: Any = torch.Tensor.data


class Rebindings:
    """After `x.data = y`, ops are given `y` in the place of `x`. Earlier views of `x` rightly keep their values."""

    def __init__(self) -> None:
        self._bound: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
        self.traced: dict[int, torch.Tensor] = {}
        """By the identity of each real buffer, the tensor that stands for it in the trace."""

    def current(self, value: Any) -> Any:
        if any(id(x) in self.traced for x in leaves(list(value.values()) if type(value) is dict else value)):
            value = compat.pytree.tree_map(lambda x: self.traced.get(id(x), x), value)
        if not self._bound:
            return value
        return compat.pytree.tree_map(lambda x: self._bound[id(x)][1] if id(x) in self._bound else x, value)

    def redirected(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The call to make instead."""
        if getattr(function, "__self__", None) is not _DATA:
            return function, self.current(args), self.current(kwargs)
        return (torch.Tensor.detach, self.current(args), {}) if len(args) == 1 else (self._bind, args, {})

    def _bind(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        self._bound[id(tensor)] = tensor, self.current(data).detach(), users_line(sys._getframe())

    def settle(self, lasting: Iterable[Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """End the rebindings. Returns those of the `lasting` tensors that must be written, with their new values."""
        bound, self._bound, writes = self._bound, {}, []
        for old, new, line in (bound.pop(id(x)) for x in lasting if id(x) in bound):
            if kind_of(old) != kind_of(new) or not compat.is_traced(old):
                raise StrettoError(
                    f"The model assigns `.data` that a compiled model cannot remember ({line}). "
                    "Only a weight, a buffer or an input can keep it, and only in the same shape and dtype."
                )
            writes.append((old, new.clone()))
        return writes


def kind_of(x: Any) -> object:
    return isinstance(x, torch.Tensor) and (x.dtype, [str(size) for size in x.shape])  # `==` would guard.
