"""What a compiled model accepts, and the errors for what it does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Expr, Shape, Size, Symbol
from stretto.program.tree import Tree

KEYWORDS = "**kwargs"


@dataclass(frozen=True)
class Input:
    """One leaf of the arguments: a tensor if `dtype` is set, and otherwise `value`.

    Each size, and a `value` that is a dynamic integer, is `symbol * scale + offset`.
    """

    name: str
    dtype: torch.dtype | None = None
    shape: Shape = ()
    value: Any = None

    def __str__(self) -> str:
        if self.dtype is None:
            return f"{self.name}: {describe(self.value) if isinstance(self.value, Expr) else repr(self.value)}"
        return f"{self.name}: {dtype_name(self.dtype)}[{', '.join(map(describe, self.shape))}]"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(size: Size) -> str:
    """A size as it is written in `shapes`."""
    low, high = sizes.bounds(size)
    form = sizes.linear(size)
    step = f"/{form[1]}" if form and form[1] > 1 else ""
    return str(size) if isinstance(size, int) else f"{low}..{high}{step}"


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    """The names that positional arguments take, in order."""
    defaults: dict[str, Any]
    arguments: dict[str, Tree]
    """The arguments that the model was compiled with."""
    inputs: tuple[Input, ...]
    """Their leaves."""
    ordered: dict[str, tuple[tuple[Any, ...], str]] = field(default_factory=dict)
    """For each dict whose order the model depends on, `KEYWORDS` included: its keys, and the model's line."""
    distinct: tuple[tuple[tuple[int, ...], str], ...] = ()
    """Leaves that the model treats differently if they are one tensor, and its line."""
    outputs: tuple[str, ...] = ()
    """The names that the model's file gives its results, if it came from such a file."""

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of a call, in the order of `inputs`."""
        if len(args) > len(self.positional):
            raise StrettoError(f"The call has {len(args)} positional arguments. {self._usage()}")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in given:
                raise StrettoError(f"Argument '{name}' is given twice. {self._usage()}")
            given[name] = value
        leaves: list[Any] = []
        for name, tree in self.arguments.items():
            if name not in given and name not in self.defaults:
                raise StrettoError(f"Argument '{name}' is missing. {self._usage()}")
            tree.flatten(given.pop(name) if name in given else self.defaults[name], name, leaves)
        for name, value in given.items():
            if name not in self.defaults or not _same(value, self.defaults[name]):
                raise StrettoError(f"Argument '{name}' was not among the examples. {self._usage()}")
        if self.ordered:
            self._check_order(dict(zip(self.positional, args, strict=False)) | kwargs)
        for group, line in self.distinct:
            if all(leaves[index] is leaves[group[0]] for index in group):
                raise StrettoError(
                    f"Inputs {[self.inputs[index].name for index in group]} are one tensor, and the model then takes "
                    f"another way than was traced ({line}). Pass a clone, or wrap the model to take the tensor once."
                )
        return leaves

    def _check_order(self, given: dict[str, Any]) -> None:
        found = {
            at: value for name, tree in self.arguments.items() for at, _, value in tree.mappings(name, given.get(name))
        }
        for name, (keys, line) in self.ordered.items():
            order = [key for key in (given if name == KEYWORDS else found[name]) if key in keys]
            if order != list(keys):
                raise StrettoError(
                    f"Input '{name}' has its entries in the order {order}, but the model was compiled for {list(keys)} "
                    f"and depends on the order{f' ({line})' if line else ''}. Pass them so, or compile again."
                )

    def _usage(self) -> str:
        inputs = "; ".join(map(str, self.inputs))
        return f"The model was compiled for ({inputs}). Call it so, or compile it again with this call."

    def bind(self, leaves: Sequence[Any]) -> dict[str, int]:
        """Check each leaf, and return the value of each symbol."""
        point: dict[str, int] = {}
        set_by: dict[str, str] = {}
        for spec, leaf in zip(self.inputs, leaves, strict=True):
            for where, size, actual in _sizes_of(spec, leaf):
                wanted = _mismatch(size, actual, point, set_by)
                if wanted:
                    raise StrettoError(
                        f"Input {where} is {actual}, but must be {wanted}. "
                        "Pass such a size, or compile again with `shapes` that include this one."
                    )
                for symbol in sizes.symbols(size):
                    set_by.setdefault(symbol.name, f"{where}, which is {actual}")
        return point


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and (a is b or bool(a == b) or (a != a and b != b))  # noqa: PLR0124


def _sizes_of(spec: Input, leaf: Any) -> list[tuple[str, Size, int]]:
    """Check all but the sizes, and list those: where each is, what is expected, what was given."""
    if isinstance(spec.value, Expr) and type(leaf) is int:
        return [(f"'{spec.name}'", spec.value, leaf)]
    is_tensor = isinstance(leaf, torch.Tensor)
    if spec.dtype is None:
        if _same(leaf, spec.value):
            return []
        found, fix = "a tensor" if is_tensor else repr(leaf), "What is not a tensor is fixed at compile time"
    elif not is_tensor or leaf.layout != torch.strided or leaf.is_meta:
        found, fix = f"a {type(leaf).__name__} without dense data", "Pass a tensor or a NumPy array"
    elif leaf.dtype != spec.dtype:
        found, fix = dtype_name(leaf.dtype), f"Convert it with `.to({spec.dtype})`"
    elif leaf.ndim != len(spec.shape):
        found, fix = f"of rank {leaf.ndim}, {list(leaf.shape)}", f"Give it rank {len(spec.shape)}"
    else:
        return [(f"'{spec.name}' dimension {axis}", size, leaf.shape[axis]) for axis, size in enumerate(spec.shape)]
    raise StrettoError(
        f"Input '{spec.name}' is {found}, but the model was compiled for {spec}. "
        f"{fix}, or compile again with this input."
    )


def _mismatch(size: Size, actual: int, point: dict[str, int], set_by: dict[str, str]) -> str | None:
    """What `actual` should have been, or None after entering its symbol in `point`."""
    form = sizes.linear(size)
    if form is None:
        return None if actual == size else str(size)
    symbol, scale, offset = form
    assert isinstance(symbol, Symbol)
    value, rest = divmod(actual - offset, scale)
    if rest or not symbol.low <= value <= symbol.high:
        low, high = sizes.bounds(size)
        steps = f" and a multiple of {scale}" + (f" plus {offset % scale}" if offset % scale else "")
        return f"in the range {low}..{high}" + steps * (scale > 1)
    if point.setdefault(symbol.name, value) != value:
        return f"{sizes.evaluate(size, point)}: it is tied by '{symbol}' to {set_by[symbol.name]}"
    return None
