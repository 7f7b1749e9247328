"""Answers what a model asks about a tensor's values, as far as the ops that made the tensor tell."""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch.lines import users_line
from stretto.frontends.torch.rebinding import Rebindings
from stretto.frontends.torch.values.history import Unknown
from stretto.frontends.torch.values.ranges import Range, Ranges, product
from stretto.frontends.torch.values.stored_sizes import is_small, stored_sizes
from stretto.frontends.torch.values.weights import from_weights
from stretto.graph import sizes
from stretto.graph.aten import leaves

MAX_BOUND = 2**24
"""An engine reserves memory for a size's bound, so a larger one is of no use."""

_TESTS = (Tensor.__bool__, Tensor.__int__, Tensor.__index__)
_READS = (Tensor.item, Tensor.tolist)
_REPEATS = (torch.repeat_interleave, Tensor.repeat_interleave)
_COUNTS = (torch.bincount, Tensor.bincount)
_MAKERS = {torch.arange, torch.linspace, torch.zeros, torch.ones, torch.empty}
_SHAPERS = {
    Tensor.view, Tensor.reshape, torch.reshape, Tensor.expand, Tensor.repeat, Tensor.split, torch.split,
    Tensor.unflatten, Tensor.new_zeros, Tensor.new_ones, torch.nn.functional.interpolate,
}  # fmt: skip
"""Functions that take only sizes after their first argument, as `_MAKERS` do from the start."""
_WATCHED = {*_TESTS, *_READS, *_REPEATS, *_COUNTS, *_MAKERS, *_SHAPERS}


def _named(model: torch.nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class Values(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module, translate: Callable[[Any], Any], rebindings: Rebindings) -> None:
        """Made before export swaps the model's weights for fakes, and entered after."""
        super().__init__()
        self._model, self._translate, self._real = model, translate, _named(model)
        self._rebindings = rebindings
        self.tested: dict[str, Tensor] = {}
        """The weights and buffers whose values decided what Python did, with those values."""
        self._lines: dict[str, str] = {}
        self.reads_weights = False
        """Whether `.item()` gives a weight's present value. That rules out changing it, so it is a second attempt."""
        self.has_read = False

    def __enter__(self) -> Any:
        self._fakes = _named(self._model)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def refuse_changes(self, changed: set[str]) -> None:
        for name in changed & self.tested.keys():
            raise StrettoError(
                f"The model tests '{name}' in Python ({self._lines[name]}) and also changes it, so a later call may "
                "go another way. Run the model until it has settled, or use `torch.where` or `torch.cond`."
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func not in _WATCHED:
            return func(*args, **kwargs)
        args, kwargs = self._rebindings.current((args, kwargs))
        if func in _MAKERS or func in _SHAPERS:
            kept = int(func in _SHAPERS)
            options = kwargs | {name: self._as_sizes(kwargs[name]) for name in ("size", "steps") if name in kwargs}
            return func(*args[:kept], *self._as_sizes(args[kept:]), **options)
        node = compat.traced_node(args[0]) if args else None
        with suppress(Unknown):
            if node and func in _READS and is_small(args[0]) and (func is Tensor.tolist or args[0].numel() == 1):
                found = stored_sizes(node)
                return found if func is Tensor.tolist else next(leaves(found))
        with suppress(Unknown):
            if node and (func in _TESTS or (func in _READS and self.reads_weights)):
                return self._test(func, args[0], node)
        result = func(*args, **kwargs)
        self.has_read = self.has_read or func in _READS
        if node:
            self._bound(func, args, kwargs, result, node)
        return result

    def _as_sizes(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._as_sizes, value))
        with suppress(Unknown):
            if is_small(value) and not value.ndim and (node := compat.traced_node(value)):
                return stored_sizes(node)
        return value

    def _test(self, func: Any, x: Tensor, node: Any) -> Any:
        with suppress(Unknown):
            if func in _TESTS and is_small(x) and x.numel() == 1:
                return (bool if func is Tensor.__bool__ else int)(next(leaves(stored_sizes(node))))
        weights = {compat.traced_node(self._fakes.get(name)): (name, data) for name, data in self._real.items()}
        value, read = from_weights(node, weights)
        self.tested |= read
        self._lines |= dict.fromkeys(read, users_line(sys._getframe()))
        with compat.untraced():
            return func(value)

    def _size_range(self, size: Any) -> Range:
        if isinstance(size, torch.SymInt) and free_unbacked_symbols(size):
            return compat.size_range(size)
        return sizes.bounds(self._translate(size))

    def _bound(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, node: Any) -> None:
        """Narrow each number or size that the call has just made up."""
        made = [n for n in leaves(result.shape if isinstance(result, Tensor) else result) if compat.is_unbacked(n)]
        if not made:
            return
        ranges = Ranges(node.graph, self._size_range)
        if func in _REPEATS:
            counts = args[1] if len(args) > 1 else kwargs.get("repeats", args[0])
            if not (counted := compat.traced_node(counts)):
                return
            dim = args[2] if len(args) > 2 else kwargs.get("dim")
            each, rows = ranges.of(counted), args[0].numel() if dim is None else args[0].shape[dim]
            low, high = product((max(each[0], 0), each[1]), self._size_range(rows))
            made = [size for size in [result.shape[dim or 0]] if compat.is_unbacked(size)]
        elif func in _COUNTS:
            least = args[2] if len(args) > 2 else kwargs.get("minlength", 0)
            low, high = self._size_range(least)
            high = max(high, ranges.of(node)[1] + 1)
        else:
            low, high = ranges.of(node)
        for size in made:
            compat.narrow_size(
                size, low if abs(low) <= MAX_BOUND else -math.inf, high if abs(high) <= MAX_BOUND else math.inf
            )
