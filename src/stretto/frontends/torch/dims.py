"""Reads `dynamic_shapes`, in any of the forms that `torch.export` takes."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError, StrettoWarning
from stretto.frontends.shapes import MAX_SIZE
from stretto.graph import sizes
from stretto.graph.sizes import Size, Symbol
from stretto.program.signature import Input
from stretto.program.tree import Tree


def assumed_maximum(example: int) -> int:
    """An engine needs a largest size even where the user gave none."""
    return max(64, 4 * example)


class Dims:
    """Turns `Dim` objects into sizes, one symbol for each name."""

    def __init__(self) -> None:
        self._named: dict[str, Size] = {}
        self.loose: set[str] = set()
        """Symbols whose range is a guess or a hint, which the model may narrow without a word."""
        self.optional: set[str] = set()
        """Symbols that the model may even fix: those of `Dim.AUTO`."""

    def symbol(self, name: str, low: Any, high: Any, example: int) -> Size:
        low = min(example, 1) if not low else int(low)
        if high is None or high > MAX_SIZE:
            high = assumed_maximum(max(example, low))
            self.loose.add(name)
            warnings.warn(
                f"Dynamic size '{name}' has no maximum, so {high} is assumed. Give it `max=` or use `shapes`.",
                StrettoWarning,
                stacklevel=2,
            )
        return low if low == high else Symbol(name, low, int(high), min(max(example, low), int(high)))

    def size(self, dim: Any, place: str, example: int) -> Size:
        if dim is None or isinstance(dim, int):
            return example if dim is None else dim
        if isinstance(dim, torch.SymInt):
            return self._specified(dim, place, example)
        if hasattr(dim, "root"):  # Derived, as `2 * n + 1` is.
            offset, scale = dim.fn(0), dim.fn(1) - dim.fn(0)
            return self.size(dim.root, place, (example - offset) // scale) * scale + offset  # type: ignore[no-any-return]
        if isinstance(dim, torch.export.Dim):
            name = dim.__name__
            if name not in self._named:
                self._named[name] = self.symbol(name, dim.min, dim.max, example)
            return self._named[name]
        kind = getattr(getattr(dim, "type", None), "name", None)
        if kind == "STATIC":
            return example
        if kind not in ("AUTO", "DYNAMIC"):
            raise StrettoError(f"`dynamic_shapes` has {dim!r} for {place}. Use a `torch.export.Dim`, an int or None.")
        self.loose.add(place)
        if kind == "AUTO":
            self.optional.add(place)
        return self.symbol(place, dim.min, dim.max, example)

    def _specified(self, dim: torch.SymInt, place: str, example: int) -> Size:
        """A variable of a `ShapesSpec`, or an expression in them. Only a linear one ties sizes together."""
        expression = dim.node.expr
        symbol = min(expression.free_symbols, key=str)
        offset, scale = expression.subs(symbol, 0), expression.coeff(symbol)
        if not (offset.is_Integer and scale.is_Integer and scale > 0 and expression == symbol * scale + offset):
            symbol, offset, scale = expression, 0, 1
        if (key := str(symbol)) not in self._named:
            (low, high), name = compat.size_range(dim, symbol), key.partition("#")[0]
            is_taken = any(other.partition("#")[0] == name for other in self._named)
            name = name if symbol.is_Symbol and not is_taken else place
            own = (example - int(offset)) // int(scale)
            self._named[key] = self.symbol(name, max(low, 0), high, own)
        return self._named[key] * int(scale) + int(offset)

    def shape(self, spec: Any, name: str, example: tuple[int, ...]) -> tuple[Size, ...]:
        rank = len(example)
        if isinstance(spec, tuple | list) and len(spec) == rank:
            spec = dict(enumerate(spec))
        spec = {} if spec is None else spec
        if not isinstance(spec, Mapping) or not all(isinstance(axis, int) and -rank <= axis < rank for axis in spec):
            raise StrettoError(
                f"`dynamic_shapes` has {spec!r} for input '{name}', which has rank {rank}. "
                "Give a dict from dimension to `Dim`, or a tuple with one entry for each dimension."
            )
        dims = {axis % rank: dim for axis, dim in spec.items()}
        return tuple(self.size(dims.get(axis), f"{name}[{axis}]", size) for axis, size in enumerate(example))


def leaf_specs(spec: Any, arguments: dict[str, Tree], extra: dict[str, list[str]]) -> Iterator[Any]:
    """The part of `dynamic_shapes` for each leaf. `extra` lists what `*args` and `**kwargs` hold."""
    if isinstance(spec, tuple | list):
        spec = _ungrouped(spec, arguments, extra)
        if len(spec) != len(arguments):
            raise StrettoError(
                f"`dynamic_shapes` has {len(spec)} entries, but the arguments are {list(arguments)}. Give one for each."
            )
        spec = dict(zip(arguments, spec, strict=True))
    if not isinstance(spec, Mapping):
        raise StrettoError(f"`dynamic_shapes` is a {type(spec).__name__}. Give a dict by argument name, or a tuple.")
    spec = dict(spec)
    for group, names in extra.items():
        if group in spec and group not in arguments:
            held = spec.pop(group) or {}
            spec |= held if isinstance(held, Mapping) else dict(zip(names, held, strict=False))
    if unknown := [name for name in spec if name not in arguments]:
        raise StrettoError(f"`dynamic_shapes` names {unknown}, but the arguments are {list(arguments)}. Use those.")
    for name, tree in arguments.items():
        yield from _descend(spec.get(name), tree, name)


def _ungrouped(spec: Sequence[Any], arguments: dict[str, Tree], extra: dict[str, list[str]]) -> Sequence[Any]:
    """Export wants one entry for all of `*args`, and one for `**kwargs`. An entry for each argument is taken too."""
    groups = {name: held for held in extra.values() for name in held}
    parts = list(dict.fromkeys(tuple(groups.get(name, [name])) for name in arguments))
    if len(spec) != len(parts):
        return spec
    found: dict[str, Any] = {}
    for names, entry in zip(parts, spec, strict=True):
        if names[0] not in groups:
            found[names[0]] = entry
        elif entry is None or (isinstance(entry, Mapping) and set(entry) <= set(names)):
            found |= {name: (entry or {}).get(name) for name in names}
        elif isinstance(entry, tuple | list) and len(entry) == len(names):
            tree = arguments[names[0]]
            if len(names) == 1 and not _fits(entry[0], tree) and _fits(entry, tree):  # It is the one argument's own.
                return spec
            found |= zip(names, entry, strict=True)
        else:
            return spec
    return [found[name] for name in arguments]


def _fits(spec: Any, tree: Tree) -> bool:
    """Whether `spec` is nested like an argument."""
    if spec is None:
        return True
    if tree.kind == "leaf":
        return isinstance(spec, Mapping | tuple | list)
    if isinstance(spec, tuple | list) and len(spec) == len(tree.keys):
        spec = dict(zip(tree.keys, spec, strict=True))
    if not isinstance(spec, Mapping) or not set(spec) <= set(tree.keys):
        return False
    return all(_fits(spec.get(key), child) for key, child in zip(tree.keys, tree.children, strict=True))


def spanning(inputs: Sequence[Input], calls: Sequence[Sequence[Any]], dims: Dims) -> list[Input]:
    """`inputs`, with each size that differs among the example and `calls` dynamic, from its least to its most."""

    def size(place: str, seen: tuple[int, ...]) -> Size:
        if len(set(seen)) == 1:
            return seen[0]
        dims.loose.add(place)  # The calls are samples, so it is no surprise if the model refuses sizes between them.
        return Symbol(place, min(seen), max(seen), seen[0])

    found = []
    for spec, *others in zip(inputs, *calls, strict=True):
        if spec.dtype is not None and all(getattr(x, "ndim", None) == len(spec.shape) for x in others):
            axes = zip(sizes.evaluate_shape(spec.shape, {}), *(x.shape for x in others), strict=True)
            found.append(replace(spec, shape=tuple(size(f"{spec.name}[{i}]", seen) for i, seen in enumerate(axes))))
        elif spec.dtype is None and all(type(x) is int for x in (spec.value, *others)):
            found.append(replace(spec, value=size(spec.name, (spec.value, *others))))
        elif spec.dtype is None and all(type(x) is type(spec.value) and x == spec.value for x in others):
            found.append(spec)
        else:
            raise StrettoError(
                f"Input '{spec.name}' differs among the `AdditionalInputs` by more than its sizes. "
                "Give every call tensors of the same rank, and the same plain values."
            )
    return found


def _descend(spec: Any, tree: Tree, name: str) -> Iterator[Any]:
    if tree.kind == "leaf":
        yield spec
        return
    if isinstance(spec, tuple | list) and len(spec) == len(tree.keys):
        spec = dict(zip(tree.keys, spec, strict=True))
    if spec is not None and not (isinstance(spec, Mapping) and set(spec) <= set(tree.keys)):
        raise StrettoError(f"`dynamic_shapes` for '{name}' must be nested like it, with entries {list(tree.keys)}.")
    for key, child in zip(tree.keys, tree.children, strict=True):
        yield from _descend(spec and spec.get(key), child, f"{name}[{key!r}]")


def exported_size(size: Any, ranges: Mapping[Any, Any], dims: Dims, named: dict[Any, Size]) -> Size:
    """A size of an `ExportedProgram`'s input, which is linear in one symbol."""
    if isinstance(size, int) or not size.node.expr.free_symbols:
        return int(size)
    expression = size.node.expr
    symbol = min(expression.free_symbols, key=str)
    offset, scale = expression.subs(symbol, 0), expression.coeff(symbol)
    if not (offset.is_Integer and scale.is_Integer and scale > 0):
        raise StrettoError(f"An exported input has size {expression}. Export it with a `Dim` of its own.")
    if symbol not in named:
        limits = ranges.get(symbol) or size.node.shape_env.var_to_range[symbol]
        high = float(limits.upper)
        example = (int(size.node.hint or 0) - int(offset)) // int(scale)
        named[symbol] = dims.symbol(str(symbol), int(limits.lower), None if math.isinf(high) else high, example)
    return named[symbol] * int(scale) + int(offset)
