"""Finds how far an attention sees, by working its scores out for all keys at some distances from the query."""

import math
import operator
from typing import Any, NamedTuple

from stretto.targets.kernels.blocks.masks import CLOSED, folded
from stretto.targets.kernels.blocks.values import Attention, Value, walk


class _Line(NamedTuple):
    """An integer that is `place * query's + key * key's + offset`."""

    place: int
    key: int
    offset: int


def _line(value: Value, args: list[Any]) -> _Line | None:
    if value.function == "integer" and value.dtype != "bool":
        return _Line(0, 0, value.detail)
    if value.function == "index" and value.detail.variables <= set("st"):
        steps = {digit.variable: step for digit, step in value.detail.terms}
        return _Line(steps.get("s", 0), steps.get("t", 0), value.detail.offset)
    if not args or not all(isinstance(arg, _Line) for arg in args) or not value.dtype.startswith("int"):
        return None
    functions: dict[str, Any] = {"sum": operator.add, "sub": operator.sub, "neg": operator.neg, "cast": operator.pos}
    return _Line(*map(functions[value.function], *args)) if value.function in functions else None


def _compared(function: str, a: _Line, b: _Line, distances: tuple[float, float]) -> bool | None:
    slope, against, offset = map(operator.sub, a, b)
    if not slope or slope != -against:
        return None
    low, high = sorted(slope * distance + offset for distance in distances)
    if function == "equal":
        return False if low > 0 or high < 0 else None
    low, high = (low, high) if function == "greater" else (-high, -low)
    return True if low > 0 else False if high <= 0 else None


def _known(value: Value, args: list[Any], distances: tuple[float, float]) -> Any:
    """Its line, its truth, or minus infinity for a closed key. None if none of those is known."""
    if line := _line(value, args):
        return line
    if any(isinstance(arg, _Line) for arg in args):
        compares = value.function in ("greater", "less", "equal") and all(isinstance(arg, _Line) for arg in args)
        return _compared(value.function, args[0], args[1], distances) if compares else None
    match value.function:
        case "integer":
            return bool(value.detail)
        case "and" if all(args):
            return True
        case "or" if args == [False, False]:
            return False
        case "select" | "max" if args[-2:] == [-math.inf] * 2:
            return -math.inf
        case "prod" if args[0] == -math.inf and (args[1] or 0) >= 1:
            return -math.inf
    return folded(value, args, CLOSED)


def _values(attention: Attention, distances: tuple[float, float]) -> dict[Value, Any]:
    found: dict[Value, Any] = {}
    for value in walk([attention.scores]):
        found[value] = _known(value, [found[arg] for arg in value.args], distances)
    return found


def _closes(attention: Attention, distances: tuple[float, float]) -> bool:
    return bool(_values(attention, distances)[attention.scores] == -math.inf)


def is_causal(attention: Attention) -> bool:
    return attention.causal or _closes(attention, (-math.inf, -1))


def window_of(attention: Attention) -> int | None:
    """The most keys that a query sees, its own included, if there is a most."""
    found = _values(attention, (0, math.inf))
    pairs = [[found[arg] for arg in value.args] for value in found if value.function in ("greater", "less")]
    edges = {abs(a.offset - b.offset) for a, b in pairs if isinstance(a, _Line) and isinstance(b, _Line)}
    sizes = sorted({edge + more for edge in edges for more in (0, 1)})
    return next((size for size in sizes if size and _closes(attention, (size, math.inf))), None)
