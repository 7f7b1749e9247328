"""Finds the masks in an attention's scores, by working out what the scores are where a tensor closes a key."""

import math
from typing import Any, NamedTuple

from stretto.targets.kernels.blocks.values import Attention, Stack, Value, variables, walk

CLOSED = -6e4
"""Beside an open key, a key's weight is exactly zero once this is added. Masks hold a half type's lowest, or less."""


def is_float(value: Value) -> bool:
    return "float" in value.dtype


def when_open(mask: Value) -> str:
    """What a mask on keys holds where it leaves a score as it is."""
    return "0.0" if is_float(mask) else "True"


def folded(value: Value, args: list[Any], closed: float) -> Any:
    """The value, with minus infinity for all that is at most `closed`. None if it is not known."""
    match value.function:
        case "number":
            return -math.inf if value.detail <= closed else value.detail
        case "cast" if is_float(value) or args[0] in (0, 1):
            return args[0]
        case "select" if args[0] is not None:
            return args[1] if args[0] else args[2]
        case "and" if 0 in args:
            return 0
        case "or" if any(args):
            return 1
        case "not" if args[0] is not None:
            return not args[0]
        case "sum" if -math.inf in args:
            return -math.inf
    return None


def _closes(scores: Value, mask: Value, holding: float, closed: float) -> bool:
    found: dict[Value, Any] = {}
    for value in walk([scores]):
        found[value] = holding if value is mask else folded(value, [found[x] for x in value.args], closed)
    return bool(found[scores] == -math.inf)


def _leaves(attention: Attention, varying: str) -> list[Value]:
    leaves = (x for x in walk([attention.scores]) if x.function == "outside" and (is_float(x) or x.dtype == "bool"))
    return [x for x in leaves if variables(x) - {"b"} == set(varying)]


def key_masks(stack: Stack) -> tuple[Value, ...]:
    """The masks that close a key for all queries, by being false or at most `CLOSED`. Empty unless each has one."""
    masks = []
    for attention in stack.attentions:
        leaves = _leaves(attention, "t")
        masks += [x for x in leaves if _closes(attention.scores, x, -math.inf if is_float(x) else 0, CLOSED)][:1]
    return tuple(dict.fromkeys(masks)) if len(masks) == len(stack.attentions) else ()


def may_trim_keys(stack: Stack) -> bool:
    """Whether the keys after the last open one can be skipped.

    Another mask may hide all open keys from a query. Keys that were closed by a finite number then have weight.
    """
    return all(
        not _leaves(attention, "st")
        or any(_closes(attention.scores, x, 0, -math.inf) for x in _leaves(attention, "t") if not is_float(x))
        for attention in stack.attentions
    )


class Window(NamedTuple):
    """A mask for each query and key. It gives minus infinity, so a key that it closes has no weight at all."""

    mask: Value
    when_open: bool
    is_per_sequence: bool


def window_of(attention: Attention) -> Window | None:
    options = ((x, holding) for x in _leaves(attention, "st") if not is_float(x) for holding in (False, True))
    closing = ((x, holding) for x, holding in options if _closes(attention.scores, x, holding, -math.inf))
    return next((Window(x, not holding, "b" in variables(x)) for x, holding in closing), None)
