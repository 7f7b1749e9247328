"""Puts a condition on sizes in few words: `n == 1 or 8 <= n <= 64`, however tracing came by it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from stretto.graph import grids, sizes
from stretto.graph.sizes import Call, Condition, Symbol, apply

MAX_VALUES = 1 << 20
MAX_RUNS = 3
"""With more stretches of values than this, as for `n % 2 == 0`, the formula says it better."""


def in_words(condition: Condition) -> str:
    """A Python expression that agrees with `condition` throughout the symbols' ranges."""
    return _text(condition, within_and=False)


def _text(condition: Any, within_and: bool) -> str:
    parts = _ranges(condition)
    if parts is None:
        if len(options := _operands(condition, "or")) > 1:
            parts = _joined(options, "or")
        else:
            return " and ".join(_joined(_operands(condition, "and"), "and"))
    return f"({' or '.join(parts)})" if within_and and len(parts) > 1 else " or ".join(parts)


def _operands(condition: Any, function: str) -> list[Any]:
    """What `function`, which is "and" or "or", joins to give `condition`."""

    def parts(part: Any) -> Iterator[Any]:
        match part:
            case Call(name, args) if name == function:
                yield from (found for arg in args for found in parts(arg))
            case Call("not", (Call("and" | "or" as name, args),)) if name != function:
                yield from (found for arg in args for found in parts(apply("not", arg)))
            case _:
                yield part

    return list(dict.fromkeys(parts(condition)))


def _joined(parts: list[Any], function: str) -> list[str]:
    if len(parts) == 1:
        return [sizes.spelled(parts[0])]
    groups = defaultdict(list)
    for part in parts:
        groups[frozenset(sizes.symbols(part))].append(part)
    texts: list[str] = []
    for group in groups.values():
        whole = reduce(partial(apply, function), group)
        texts += (_text(part, function == "and") for part in (group if _ranges(whole) is None else [whole]))
    idle = str(function == "and")
    return [text for text in dict.fromkeys(texts) if text != idle] or [idle]


def _ranges(condition: Any) -> list[str] | None:
    """The stretches of values at which it holds, if it is about one size and they are few."""
    symbol, *others = set(sizes.symbols(condition)) or [None]
    if symbol is None or others or not symbol.high - symbol.low < MAX_VALUES:
        return None
    holds = grids.evaluate(condition, {symbol.name: np.arange(symbol.low, symbol.high + 1)}).astype(bool)
    edges = np.flatnonzero(np.diff(holds, prepend=False, append=False)) + symbol.low
    runs = [_range(symbol, start, stop - 1) for start, stop in edges.reshape(-1, 2)[: MAX_RUNS + 1].tolist()]
    return (runs or ["False"]) if len(runs) <= MAX_RUNS else None


def _range(symbol: Symbol, low: int, high: int) -> str:
    name, _, step = symbol.name.partition("/")  # A size that must be a multiple of 32 is a symbol named "size/32".
    least, most = low * int(step or 1), high * int(step or 1)
    if low == high:
        return f"{name} == {least}"
    if high == symbol.high:
        return "True" if low == symbol.low else f"{name} >= {least}"
    return f"{name} <= {most}" if low == symbol.low else f"{least} <= {name} <= {most}"
