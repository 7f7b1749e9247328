"""Reads the sizes that the user lists in `specialize`. Each gets a bucket of its own, which needs no padding."""

from collections.abc import Mapping, Sequence
from typing import Any

from stretto.errors import StrettoError
from stretto.graph.sizes import Symbol

MAX_LISTED = 16
"""Listed sizes are outside the memory budget of buckets."""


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


def listed_points(symbols: Sequence[Symbol], listed: Any) -> tuple[dict[str, int], ...]:
    """The `specialize` option, checked, as values of symbols."""
    if isinstance(listed, bool):
        return ()
    entries = listed if isinstance(listed, list | tuple) else [listed]
    if len(entries) > MAX_LISTED:
        raise StrettoError(f"`specialize` lists {len(entries)} sizes. List at most {MAX_LISTED}.")
    return tuple(_point(entry, symbols) for entry in entries)


def check_buckets(buckets: object, specialize: object) -> None:
    if buckets is not None and not isinstance(buckets, bool):
        raise StrettoError(f"`buckets` is {buckets!r}. Give True or False, or list sizes in `specialize`.")
    if buckets and specialize is False:
        raise StrettoError("`buckets=True` asks for static engines, and `specialize=False` forbids them. Drop one.")
