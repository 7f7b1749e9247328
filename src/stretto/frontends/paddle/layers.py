"""Names the layers of a Paddle model, for `in_fp32`, `in_pytorch` and `verify`.

An op's scope is its layer's path, the name that its weights begin with, and its own: `Net.Head.Conv2D.conv2d_3.conv2d`.
A legacy file has no paths.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stretto.frontends.translation.blocks import Block, Op

SCOPE = "scope"
"""The attribute that holds it."""


def _parts(name: str) -> list[str]:
    return [part for part in re.split("[/.]", name) if part]


def with_scopes(block: Block, parameters: Mapping[int, str]) -> Block:
    def scoped(op: Op) -> Op:
        owners = [part for value in op.operands for part in _parts(parameters.get(value, ""))[:1]]
        parts = [
            *_parts(str(op.attributes.get("struct_name", ""))),
            *owners[:1],
            op.name.rpartition(".")[2].rstrip("_"),
        ]
        blocks = tuple(with_scopes(inner, parameters) for inner in op.blocks)
        return replace(op, attributes=op.attributes | {SCOPE: ".".join(parts)}, blocks=blocks)

    return replace(block, ops=tuple(map(scoped, block.ops)))


def resolved(names: Iterable[str], scopes: Collection[str]) -> tuple[str, ...]:
    """Each name as the scopes that it is a stretch of, cut off after it. Any other, such as an ATen op's, is kept."""
    found: set[str] = set()
    for name in names:
        stretch = f".{'.'.join(_parts(name.removeprefix('pd_op.')))}."
        cut = (f".{scope}.".partition(stretch) for scope in scopes)
        found |= {(before + middle).strip(".") for before, middle, _ in cut if middle} or {name}
    return tuple(sorted(found))


def by_weights(selection: Any, model: Any) -> Any:
    """`selection`, with each sublayer of a live layer, or its name there, as the names that its weights begin with."""
    if not hasattr(model, "named_sublayers") or selection is None:
        return selection
    sublayers, names = dict(model.named_sublayers()), []
    for item in selection if isinstance(selection, list | tuple | set | frozenset) else [selection]:
        layer: Any = sublayers.get(item.strip()) if isinstance(item, str) else item
        weights = layer.parameters() if hasattr(layer, "named_sublayers") else []
        names += [_parts(weight.name)[0] for weight in weights] or [item]
    return names
