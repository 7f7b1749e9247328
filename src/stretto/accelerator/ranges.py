"""Turns the sizes that a part was seen to take into ranges to compile it for."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from stretto.accelerator.calls import Call
from stretto.graph.sizes import Expr, Shape, Size, Symbol
from stretto.program.tree import Tree

ROOM, ROOM_IN_IMAGES = 2, 1.5
"""How far a range goes past the largest size seen. An image grows along two axes at once."""
LEAST_TOP = 8
MAX_MULTIPLE = 64

Seen = Collection[tuple[int, ...]]
Works = Callable[[list[int]], bool]
"""Whether the part runs when its call is cut down to these sizes."""


def learn(call: Call, seen: Seen, declared: Mapping[int, Shape], works: Works | None) -> list[Size]:
    """A size for each of the call's places. `declared` has the user's own, by leaf.

    With no `works`, the ranges are as narrow as they can be: no room, and every multiple that was seen.
    """
    columns = list(zip(call.sizes, *seen, strict=True))
    found: dict[int, Size] = {}
    shapes = {leaf: [c for c, (i, _) in zip(columns, call.places, strict=True) if i == leaf] for leaf, _ in call.places}
    for place, (leaf, axis) in enumerate(call.places):
        # An input that always had the shape of a declared one, as a mask has, goes on having it.
        like = leaf if leaf in declared else next((i for i in declared if shapes.get(i) == shapes[leaf]), None)
        if like is not None and axis is not None:
            found[place] = declared[like][axis]
    bases = [place for place in found if len(set(columns[place])) > 1]
    # Of sizes that are tied, the first decides the range, and an image says more about that than its mask does.
    owners = [leaf for leaf, _ in call.places]
    floats = [axis is not None and call.leaves[leaf].is_floating_point() for leaf, axis in call.places]
    for place in sorted(range(len(columns)), key=lambda place: (min(columns[place]), not floats[place])):
        column = columns[place]
        if place in found:
            continue
        if len(set(column)) == 1:
            found[place] = column[0]
        elif ties := [(t, b) for b in bases if (t := _tie(columns[b], column, owners[b] == owners[place]))]:
            (scale, offset), base = min(ties)
            found[place] = found[base] * scale + offset
        else:
            step = _multiple(call, columns, place, works)
            found[place] = _range(call, place, column, step, roomy=works is not None)
            bases.append(place)
    return [found[place] for place in range(len(columns))]


def _tie(base: tuple[int, ...], column: tuple[int, ...], in_one_tensor: bool) -> tuple[int, int] | None:
    """The scale and offset that give `column` from `base`.

    It is probably chance if there are only two points, or if a sample's batch and length just grew together.
    """
    scale, offset = column[0] // base[0], column[0] - base[0]
    if (in_one_tensor and offset) or (len(set(base)) < 3 and offset not in (0, 1)):
        return None
    if offset >= 0 and all(size == other + offset for other, size in zip(base, column, strict=True)):
        return 1, offset
    return (scale, 0) if all(size == other * scale for other, size in zip(base, column, strict=True)) else None


def _multiple(call: Call, columns: list[tuple[int, ...]], place: int, works: Works | None) -> int:
    """Round sizes are often chance, so a multiple counts only if the part fails between its steps."""
    common = math.gcd(*columns[place])
    if works is None:
        return common
    owners = [leaf for leaf, _ in call.places]
    ties = [_tie(columns[place], c, owner == owners[place]) for c, owner in zip(columns, owners, strict=True)]
    for step in (step for step in range(1, min(common, MAX_MULTIPLE + 1)) if common % step == 0):
        # Just below a multiple and just above one, since a model may round either way.
        top = call.sizes[place]
        tried = {top - step, max(top - common, top // 2) // step * step + step}
        pairs = list(zip(ties, call.sizes, strict=True))
        if all(works([size * tie[0] + tie[1] if tie else now for tie, now in pairs]) for size in tried):
            return step
    return common


def _range(call: Call, place: int, column: tuple[int, ...], step: int, roomy: bool) -> Size:
    index, axis = call.places[place]
    low, high, leaf = min(column), max(column), call.leaves[index]
    if roomy:
        # A signal may be too short for its convolutions, but a batch or a text can have any length.
        is_signal = bool(axis) and leaf.is_floating_point() and low > 16
        in_image = is_signal and leaf.ndim > 3 and (axis or 0) > 1
        low = low // 2 if is_signal else 1
        high = max(math.ceil(high * (ROOM_IN_IMAGES if in_image else ROOM)), LEAST_TOP)
    name = call.names[index] + ("" if axis is None else f"[{axis}]") + (f"/{step}" if step > 1 else "")
    size: Size = step * Symbol(name, max(low // step, 1), -(-high // step), call.sizes[place] // step)
    return size


def varies(learnt: list[Size]) -> bool:
    return any(isinstance(size, Expr) for size in learnt)


def as_dynamic_shapes(call: Call, learnt: list[Size]) -> dict[str, Any]:
    specs: list[Any] = [{} if isinstance(leaf, torch.Tensor) else None for leaf in call.leaves]
    for (index, axis), size in zip(call.places, learnt, strict=True):
        specs[index] = size if axis is None else specs[index] | {axis: size}

    def nested(tree: Tree, remaining: Iterator[Any]) -> Any:
        if tree.kind == "leaf":
            return next(remaining)
        return {key: nested(child, remaining) for key, child in zip(tree.keys, tree.children, strict=True)}

    remaining = iter(specs)
    return {name: nested(tree, remaining) for name, tree in call.trees.items()}
