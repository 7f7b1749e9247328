"""Turns a difference between the model and its trace into a refusal that names the line."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.frontends.torch.check.calls import Call
from stretto.frontends.torch.check.judge import NEGLIGIBLE, differs, first_difference
from stretto.frontends.torch.check.outcomes import Sampled, distance
from stretto.frontends.torch.check.runs import Sides
from stretto.frontends.torch.lines import is_users, users_line
from stretto.frontends.torch.snapshot import Snapshot, differing
from stretto.graph.aten import Node, leaves

MAX_SUSPECTS = 8
Spot = tuple[int, Any]
"""The index of one of a snapshot's places, and a key in it."""


def compare(sides: Sides, calls: Sequence[Call]) -> int:
    """How many of the calls could be compared. Raises if one differs."""
    index, what = first_difference(sides, calls, sides.model(calls))
    if not what:
        return index
    if index and not differs(sides, calls[index]):
        name, line = _state(sides, calls[: index + 1])
        raise StrettoError(
            f"The model keeps state in Python{name}{within(line)}, which a trace freezes, so a later call would "
            "repeat the first. Keep it in a buffer of fixed shape (`register_buffer`), or pass it in and return it."
        )
    at = ", ".join(f"{name}={value}" for name, value in calls[index].point.items())
    raise StrettoError(
        f"The model computes something else when it is traced{within(first_line(sides, [calls[index]]))}: its {what} "
        f"differs{f' at {at}' if at else ''}. Look there for Python that can tell, such as `isinstance(size, int)` "
        "(a dynamic size is a `torch.SymInt`) or `torch.compiler.is_compiling()`. If the difference is meant, "
        "compile the result of `torch.export.export` instead."
    )


def within(line: str) -> str:
    return f" ({line})" if line else ""


def _state(sides: Sides, calls: Sequence[Call]) -> tuple[str, str]:
    """What the earlier calls changed that makes the last one differ, and the line that changes it."""
    spots: dict[Spot, str] = {}

    def gather(index: int, snapshot: Snapshot) -> None:
        for number, place in enumerate(snapshot.places):
            keys = differing(place.before, place.read())
            spots.update({(number, key): place.name_of(key) for key in keys})

    def cures(spot: Spot) -> bool:
        def reset(index: int, snapshot: Snapshot) -> None:
            place, key = snapshot.places[spot[0]], spot[1]
            kept = {k: value for k, value in place.read().items() if k != key or k in place.before}
            place.write(kept | ({key: place.before[key]} if key in place.before else {}))

        return first_difference(sides, calls, sides.model(calls, reset))[0] == len(calls)

    sides.model(calls, gather)
    if not spots:
        return "", first_line(sides, calls)
    spot = next(filter(cures, list(spots)[:MAX_SUSPECTS]), next(iter(spots)))
    return f", in `{spots[spot]}`", _changing_line(sides, calls, spot)


def _changing_line(sides: Sides, calls: Sequence[Call], spot: Spot) -> str:
    found: list[str] = []
    lines: dict[FrameType, str] = {}

    def start(index: int, snapshot: Snapshot) -> None:
        place = snapshot.places[spot[0]]

        def step(frame: FrameType, event: str, _: Any) -> Any:
            if found or not is_users(frame.f_code.co_filename):
                return None
            if spot[1] in differing(place.before, place.read()):
                found.append(lines.get(frame) or users_line(frame.f_back))
            lines[frame] = users_line(frame)
            return step

        sys.settrace(step)

    debugger = sys.gettrace()
    try:
        sides.model(calls, start)
    finally:
        sys.settrace(debugger)
    return found[0] if found else first_line(sides, calls)


def first_line(sides: Sides, calls: Sequence[Call]) -> str:
    """Where the model first computes a tensor that the trace does not, after the last that they have in common."""
    theirs: list[tuple[str, Sampled]] = []
    ours: list[tuple[str, Sampled]] = []
    source = [""]

    def note(seen: list[tuple[str, Sampled]], line: str, result: Any) -> None:
        seen += [(line, Sampled.of(x, 256)) for x in leaves(result) if isinstance(x, torch.Tensor)]

    def enter(node: Node, args: Any) -> Any:
        source[0] = node.origin.source
        return args

    replace(sides, watch=lambda result: note(theirs, users_line(sys._getframe()), result)).model(calls)
    replace(sides, watch=lambda result: note(ours, source[0], result)).trace(calls, enter)

    def find(x: Sampled, among: list[tuple[str, Sampled]]) -> int | None:
        alike = (i for i, (_, y) in enumerate(among) if y.shape == x.shape and distance(x, y) <= NEGLIGIBLE)
        return next(alike, None)

    common, last = 0, ""
    for last, x in ours:  # noqa: B007
        if (index := find(x, theirs)) is not None:
            common = max(common, index + 1)
        elif any(x.shape == y.shape for _, y in theirs):  # Otherwise it is a step that the trace takes its own way.
            break
    return next((line for line, x in theirs[common:] if line and find(x, ours) is None), last)
