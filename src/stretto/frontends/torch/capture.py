"""Covers a model's whole range of sizes with graphs that are right there.

One trace follows one path through the model. Where its assumptions fail inside the range, the model
is traced again: if it computes the same there, the first graph takes those sizes too; if not, they
get a graph of their own; if the model itself fails there, calls at those sizes are refused.
"""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from stretto import compat
from stretto.errors import StrettoError, StrettoWarning
from stretto.frontends.torch.attributes import LostState
from stretto.frontends.torch.domain import Domain, Mask, narrowed
from stretto.frontends.torch.equivalence import same_at
from stretto.frontends.torch.shape_check import ShapeCheck
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.tables import grown_tables
from stretto.frontends.torch.trace import ExportError, Trace, trace
from stretto.frontends.torch.unrolling import LoopWatcher, Unrolling
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.sizes import Condition, Point, Symbol, all_of, apply
from stretto.program.tree import Tree

MAX_TRACES = 16


@dataclass(frozen=True)
class Path:
    """One way through the model, and the sizes at which it is taken."""

    graph: AtenGraph
    tree: Tree
    condition: Condition


@dataclass(frozen=True)
class Capture:
    paths: list[Path]
    refusals: list[tuple[Condition, str]]
    changes_python: bool = False
    """Whether a call changes something that is no tensor of a graph's, such as a counter or a cache."""
    kept: frozenset[str] = frozenset()
    """The attributes in which a call leaves new tensors."""
    tested: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights and buffers whose values decided what Python did, with those values."""


@dataclass
class _Region:
    trace: Trace
    point: Point
    alternatives: list[list[Condition]]
    """The graph is right wherever all the conditions of one of these hold."""

    @property
    def condition(self) -> Any:
        return apply("not", all_of(apply("not", all_of(part)) for part in self.alternatives))


def capture(source: Source, max_traces: int = MAX_TRACES) -> Capture:
    grown = cache(partial(_with_grown_tables, source, max_traces))
    try:
        return _capture(source, max_traces, grown)
    except LostState:
        if found := grown():
            return found
        raise
    except Unrolling as loop:
        raise _too_many_paths([(loop.decision, loop.where)], loop.point, max_traces) from None


def _with_grown_tables(source: Source, max_traces: int) -> Capture | None:
    """None if the model has no tables, or would still replace them."""
    with grown_tables(source) as tables, suppress(StrettoError, Unrolling):
        if tables and not (found := _capture(source, max_traces, lambda: None)).kept & tables.keys():
            memory = {compat.storage_id(table) for held in tables.values() for table in held}
            for var in (var for path in found.paths for node in path.graph.walk() for var in node.inputs):
                if var.data is not None and compat.storage_id(var.data) in memory:
                    var.name = ""  # The model as it is has no such weight.
            return replace(found, changes_python=True)
    return None


def _capture(source: Source, max_traces: int, grown: Callable[[], Capture | None]) -> Capture:
    """`grown` is asked for a better capture if the model keeps tensors, and one trace does not cover its range."""
    symbols = source.symbols

    def traced(point: Point) -> Trace:
        return trace(source, point, lambda: LoopWatcher(domain, source.optional) if symbols else None)

    # A size of 0 or 1 would be frozen into the trace, so the first one avoids them.
    start = {symbol.name: min(max(symbol.tuned, 2), symbol.high) for symbol in symbols}
    domain = Domain(symbols, start)
    try:
        first = traced(start)
    except ExportError:
        if start == (start := {symbol.name: symbol.tuned for symbol in symbols}):
            raise
        domain = Domain(symbols, start)
        first = traced(start)
    if not symbols:
        return Capture([Path(first.graph, first.tree, True)], [], first.changes_python, first.kept, first.tested)

    regions = [_region(first, start, domain)]
    refusals: list[tuple[Condition, str]] = []
    tested = dict(first.tested)
    settled = domain.where(regions[0].condition) | _given_up(source, regions[0], domain)
    for traces in range(1, max_traces + 1):
        if settled.all():
            break
        if first.kept and (better := grown()):
            return better
        point = domain.extremes(~settled)[0]
        if traces + _fewest_more_traces(first, domain, ~settled) > max_traces:
            raise _too_many_paths(first.decisions.items(), point, max_traces)
        try:
            new = _region(traced(point), point, domain)
        except ExportError as error:
            refusals.append((_alike(regions, point), error.cause))
            settled = settled | domain.where(refusals[-1][0])
            continue
        if new.trace.kept and (better := grown()):
            return better
        tested |= new.trace.tested
        covered = domain.where(new.condition)
        for old in regions:
            # An earlier region has the first claim, so it would also take sizes that a later one has settled.
            gained = covered & ~domain.where(old.condition)
            agree = all(same_at(old.trace, new.trace, probe) for probe in (point, *domain.probes(gained)))
            if agree and ShapeCheck(old.trace.graph.walk(), domain).holds(gained):
                old.alternatives += new.alternatives
                break
        else:
            regions.append(new)
        settled = settled | covered
    taken = np.logical_or.reduce([domain.where(region.condition) for region in regions])
    _report_refusals(source, domain, taken, refusals)
    paths = [_path(region, domain) for region in regions]
    state = {var.name: value for path in paths for var, value in path.graph.state.items()}
    paths = [replace(path, graph=_with_state(path.graph, state)) for path in paths]
    for name in tested.keys() & state.keys():
        raise StrettoError(
            f"The model tests '{name}' in Python at some sizes, and changes it at others. "
            "Use `torch.where` or `torch.cond` for the test."
        )
    kept = frozenset(name for region in regions for name in region.trace.kept)
    return Capture(paths, refusals, any(region.trace.changes_python for region in regions), kept, tested)


def _with_state(graph: AtenGraph, state: dict[str, torch.Tensor]) -> AtenGraph:
    """A buffer that one path writes is no constant to the paths that only read it."""
    frozen = {var for var in graph.uses() if var.data is not None and var.name in state} if state else set()
    for node in graph.nodes if state else ():
        for var in (var for body in node.bodies for inner in body.walk() for var in inner.inputs):
            if var.data is not None and var.name in state:
                raise StrettoError(
                    f"The model writes buffer '{var.name}' only at some sizes, and reads it in a branch or loop at "
                    "others. Compile each range of sizes on its own, or pass the buffer as an argument."
                )
    if not frozen:
        return graph
    live = {var: replace(var, data=None) for var in frozen}

    def thaw(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        return [node.with_args(current)]

    def current(leaf: Any) -> Any:
        return live.get(leaf, leaf) if isinstance(leaf, Var) else leaf

    held = graph.state | {var: state[var.name] for var in live.values()}
    writes = {target: current(value) for target, value in graph.writes.items()}
    return replace(graph, outputs=tuple(map(current, graph.outputs)), state=held, writes=writes).rewritten(thaw)


def _region(traced: Trace, point: Point, domain: Domain) -> _Region:
    """Find which of the ops' guards matter, by checking shapes where each fails."""
    check = ShapeCheck([*traced.calls, *traced.graph.walk()], domain)
    needed = list(traced.decisions)
    inside = domain.where(all_of(needed))
    failures = {guard: mask for guard in traced.guards if (mask := inside & ~domain.where(guard)).any()}
    crowding = np.sum(list(failures.values()), axis=0)
    # Where few guards fail together, a wrong shape is most likely this guard's doing.
    for guard in sorted(failures, key=lambda guard: crowding[failures[guard]].min()):
        if (mask := inside & failures[guard]).any():
            alone = mask & (crowding == crowding[mask].min())
            if not check.holds(alone, thorough=False):
                needed.append(guard)
                inside = inside & ~failures[guard]
    for guard, failing in failures.items():
        if not check.holds(inside & failing):
            needed.append(guard)
            inside = inside & ~failing
    needed += [condition for condition in check.exact if (inside & ~domain.where(condition)).any()]
    return _Region(traced, point, [needed])


def _given_up(source: Source, region: _Region, domain: Domain) -> Mask:
    """Sizes not to try, because the model fixes or ties dimensions that were only hinted at."""
    settled = [
        condition
        for condition in region.alternatives[0]
        if isinstance(condition, sizes.Call)
        and condition.function == "eq"
        and all(isinstance(side, int | Symbol) for side in condition.args)
        and all(symbol.name in source.optional for symbol in sizes.symbols(condition))
    ]
    return ~domain.where(all_of(settled))


def _fewest_more_traces(traced: Trace, domain: Domain, unsettled: Mask) -> int:
    """A lower bound, so that a loop over a long dynamic size is refused before it is unrolled many times."""
    earlier: list[Condition] = []
    for decision in traced.decisions:
        if decision in traced.numbers:
            same_way = all_of([*earlier, *(guard for guard in traced.guards if guard not in traced.numbers)])
            return max(1, domain.count_values(traced.numbers[decision], unsettled & domain.where(same_way)))
        earlier.append(decision)
    return 1


def _alike(regions: list[_Region], point: Point) -> Condition:
    """The sizes that pass and fail the same tests as `point`."""
    tests = [test for region in regions for part in region.alternatives for test in part]
    return all_of(test if sizes.evaluate(test, point) else apply("not", test) for test in tests)


def _path(region: _Region, domain: Domain) -> Path:
    """The region's graph, with each symbol cut down to the values that it takes there."""
    condition = region.condition
    tuned = {symbol.name: symbol.tuned for symbol in domain.symbols}
    tuned = tuned if sizes.evaluate(condition, tuned) else dict(region.point)
    values = {}
    for symbol in domain.symbols:
        lows, highs = zip(*(narrowed(symbol, part) for part in region.alternatives), strict=True)
        narrow = replace(symbol, low=min(lows), high=max(highs), tuned=tuned[symbol.name])
        if narrow != symbol:
            values[symbol.name] = narrow.low if narrow.low == narrow.high else narrow
    graph = region.trace.graph
    return Path(graph.substituted(values) if values else graph, region.trace.tree, condition)


def _at(point: Point) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def _too_many_paths(decisions: Iterable[tuple[Condition, str]], point: Point, limit: int) -> StrettoError:
    broken = [(c, where) for c, where in decisions if not sizes.evaluate(c, point)]
    example = (
        f" Its trace holds only if {broken[0][0]}{f' ({broken[0][1]})' if broken[0][1] else ''}." if broken else ""
    )
    return StrettoError(
        f"The model takes more than {limit} different paths over its range of sizes, for instance at {_at(point)}."
        f"{example} Make that size fixed, or keep it out of Python loops, branches, indices of lists and keys of dicts."
    )


def _report_refusals(source: Source, domain: Domain, taken: Mask, refusals: list[tuple[Condition, str]]) -> None:
    if not refusals:
        return
    point = domain.extremes(domain.where(refusals[0][0]))[0]
    problem = f"The model fails at some sizes in its range, such as {_at(point)}: {refusals[0][1]}."
    for symbol in domain.symbols:
        only = domain.extremes(taken)[0][symbol.name]
        if symbol.name not in source.optional and not (taken & ~domain.where(apply("eq", symbol, only))).any():
            raise StrettoError(f"{problem} It works only at {symbol}={only}: make that size fixed.")
    if not source.loose.issuperset(symbol.name for symbol in sizes.symbols(refusals[0][0])):
        warnings.warn(
            f"{problem} Calls at such sizes will be refused. "
            "Narrow the range, tie sizes with `name=`, or add `/MULTIPLE`.",
            StrettoWarning,
            stacklevel=2,
        )
