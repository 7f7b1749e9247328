"""Finds or replaces every instance of a class inside nested dataclasses, however the nesting grows."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from stretto.graph.sizes import Expr
from stretto.program.signature import Signature
from stretto.program.tree import Tree

Whole = TypeVar("Whole")
Part = TypeVar("Part")

_CLOSED = (Expr, Signature, Tree)
"""Sizes hold nothing of interest, and the other two may hold the user's own objects."""


def rewritten(whole: Whole, cls: type[Part], change: Callable[[Part], Part]) -> Whole:
    """A copy of `whole` with each `cls` changed, once, in the order in which they first appear."""
    made: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(visit, value))
        if type(value) is dict:
            return {visit(key): visit(item) for key, item in value.items()}
        if not dataclasses.is_dataclass(value) or isinstance(value, (type, *_CLOSED)):
            return value
        if id(value) not in made:
            if isinstance(value, cls):
                made[id(value)] = change(value)
            else:
                fields = {f.name: visit(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
                made[id(value)] = dataclasses.replace(value, **fields)
        return made[id(value)]

    return visit(whole)  # type: ignore[no-any-return]


def instances(whole: Any, cls: type[Part]) -> list[Part]:
    found: list[Part] = []

    def note(part: Part) -> Part:
        found.append(part)
        return part

    rewritten(whole, cls, note)
    return found
