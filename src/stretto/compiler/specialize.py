"""Static engines for the sizes that the user lists. They run faster than a dynamic one does there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stretto.errors import StrettoError
from stretto.frontends.torch.capture import Capture
from stretto.graph import sizes
from stretto.graph.sizes import Symbol

MAX_LISTED = 16
"""Each listed size holds the weights again."""


def _point(entry: Any, symbols: Sequence[Symbol]) -> dict[str, int]:
    # A size that must be a multiple of 32 is a symbol named "size/32".
    named = {name: (symbol, int(step or 1)) for symbol in symbols for name, _, step in [symbol.name.partition("/")]}
    if not isinstance(entry, Mapping) or not entry or not set(entry) <= set(named):
        raise StrettoError(
            f"`specialize` has {entry!r}. Give dicts of sizes by name; the dynamic sizes are {list(named)}."
        )
    point = {}
    for name, value in entry.items():
        symbol, step = named[name]
        if type(value) is not int or value % step or not symbol.low <= value // step <= symbol.high:
            allowed = f"{symbol.low * step}..{symbol.high * step}" + f"/{step}" * (step > 1)
            raise StrettoError(f"`specialize` has {name}={value!r}, which is not in {allowed}. Pick a size in range.")
        point[symbol.name] = value // step
    return point


def with_specialized(captured: Capture, symbols: Sequence[Symbol], listed: Any) -> Capture:
    """`captured`, with a path of its own in front for each listed set of sizes."""
    if isinstance(listed, bool):
        return captured
    entries = listed if isinstance(listed, list | tuple) else [listed]
    if len(entries) > MAX_LISTED:
        raise StrettoError(f"`specialize` lists {len(entries)} sizes. List at most {MAX_LISTED}.")
    paths = []
    for point in (_point(entry, symbols) for entry in entries):
        fixed = sizes.all_of(sizes.apply("eq", s, point[s.name]) for s in symbols if s.name in point)
        for path in captured.paths:
            if (rest := sizes.substitute(path.condition, point)) is not False:
                paths.append(replace(path, graph=path.graph.substituted(point), condition=sizes.all_of([fixed, rest])))
    return replace(captured, paths=[*paths, *captured.paths])
