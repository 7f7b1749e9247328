"""One call of a part, split into its sizes and its form, which is all the rest that a compile fixes."""

import enum
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch

from stretto.frontends.torch.source import PLAIN
from stretto.program.tree import LEAF, Tree

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_LEAVES = frozenset((*_TENSORS, *PLAIN))


def positional_names(function: Callable[..., Any]) -> tuple[list[str], str]:
    """The names that `compile` gives to positional arguments, and that of `*args`."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names, next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")


def foreign(leaves: Iterable[Any]) -> str:
    """The type of the first leaf that a compiled model cannot take or give, if there is one."""
    for leaf in leaves:
        if type(leaf) in _TENSORS:
            if leaf.layout is not torch.strided or leaf.is_nested or leaf.is_meta:
                return "tensor without dense data"
        elif type(leaf) not in _LEAVES and not isinstance(leaf, enum.Enum):
            return type(leaf).__name__
    return ""


def _nesting(tree: Tree) -> Any:
    return tree.cls and (tree.cls.__name__, tree.keys, repr(tree.context), *map(_nesting, tree.children))


class Call:
    def __init__(self, names: tuple[list[str], str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs
        # Pipelines hand a generator to parts that may never draw from it. A trial finds out whether this one does.
        self.generators = {name: value for name, value in kwargs.items() if type(value) is torch.Generator}
        self.args, self.kwargs = args, kwargs | dict.fromkeys(self.generators)
        named, star = names
        self.positional = named[: len(args)] + [f"{star}[{index}]" for index in range(len(args) - len(named))]
        given = dict(zip(self.positional, args, strict=True)) | self.kwargs
        self.leaves: list[Any] = []
        self.trees: dict[str, Tree] = {}
        form: list[Any] = []
        for name in sorted(given):
            if type(value := given[name]) in _LEAVES:
                self.leaves.append(value)
                self.trees[name] = LEAF
                form.append(name)
            else:
                self.trees[name] = Tree.of(value, self.leaves)
                form.append((name, _nesting(self.trees[name])))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        odd = foreign(self.leaves)
        self.problem = f"it is given a {odd}" if odd else "" if self.tensors else "it is given no tensor"
        if self.problem:
            return
        self.device = max((x.device for x in self.tensors), key=lambda device: device.type != "cpu")
        self.autocast = torch.is_autocast_enabled(kind := self.device.type) and torch.get_autocast_dtype(kind)
        for leaf in self.leaves:
            if isinstance(leaf, torch.Tensor):
                form.append((leaf.dtype, leaf.ndim) if leaf.numel() else (leaf.dtype, *map(bool, leaf.shape)))
            else:
                form.append(int if _is_size(leaf) else repr(leaf))
        self.form = (*form, self.autocast, *self.generators)

    @cached_property
    def names(self) -> list[str]:
        """Those of the leaves."""
        return [leaf for name, tree in self.trees.items() for leaf in tree.names(name)]

    @cached_property
    def places(self) -> list[tuple[int, int | None]]:
        """The leaf and the axis of each size that may vary. An integer counts as a size, with no axis."""
        found: list[tuple[int, int | None]] = []
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                found += [(index, axis) for axis, size in enumerate(leaf.shape) if size]
            elif _is_size(leaf):
                found.append((index, None))
        return found

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.leaves[i] if axis is None else self.leaves[i].shape[axis] for i, axis in self.places)

    @cached_property
    def outline(self) -> str:
        """Equal for calls whose sizes mean the same, whatever their dtypes and plain values."""
        return " ".join(f"{self.names[index]}:{axis}" for index, axis in self.places)

    def rebuilt(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments in new containers, with other leaves."""
        remaining = iter(leaves)
        given = {name: tree.build(remaining) for name, tree in self.trees.items()}
        return tuple(given[name] for name in self.positional), {name: given[name] for name in self.kwargs}

    def copied(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments that a run may change, and that leave the caller's as they are."""
        return self.rebuilt(x.detach().clone() if isinstance(x, torch.Tensor) else x for x in self.leaves)


def _is_size(leaf: Any) -> bool:
    return type(leaf) is int and 0 < leaf < 2**24
