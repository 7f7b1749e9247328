"""Finds what a model reads from its arguments besides their values: a dict's order, or that two tensors are one.

A trace is made for one order and for distinct tensors. Calls that differ are refused only if that matters.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import torch

from stretto.frontends.torch.check.calls import Call, is_cheap, made_up, path_at
from stretto.frontends.torch.check.diagnosis import first_line
from stretto.frontends.torch.check.judge import differs
from stretto.frontends.torch.check.outcomes import random_tensors
from stretto.frontends.torch.check.runs import Sides
from stretto.frontends.torch.equivalence import same_at
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import ExportError, Trace, trace
from stretto.graph.sizes import Point
from stretto.program.ports import as_call
from stretto.program.signature import KEYWORDS, Signature
from stretto.program.tree import LEAF

MAX_PAIRS = 28


def with_reliances(sides: Sides, points: Sequence[Point]) -> Signature:
    source = sides.source
    ordered: dict[str, tuple[tuple[Any, ...], str]] = {}
    distinct: dict[tuple[int, ...], str] = {}
    mappings = dict(_mappings(source))
    if not mappings and sum(spec.dtype is not None for spec in source.signature.inputs) < 2:
        return source.signature
    for point in points:
        call = made_up(source, point, 0) if is_cheap(source, sides.captured, point) else None
        for name, keys in mappings.items():
            if name not in ordered and (line := _order_matters(sides, name, point, call)) is not None:
                ordered[name] = keys, line
        distinct |= _identities(sides, call) if call else {}
    signature = replace(source.signature, ordered=ordered, distinct=tuple(distinct.items()))
    if source.example and distinct:
        signature.flatten(*as_call(signature, source.example))
    return signature


def _mappings(source: Source) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for name, tree in source.signature.arguments.items():
        yield from ((found, keys) for found, keys, _ in tree.mappings(name) if len(keys) > 1)
    if len(source.extra_keywords) > 1:
        yield KEYWORDS, tuple(source.extra_keywords)


def _order_matters(sides: Sides, name: str, point: Point, call: Call | None) -> str | None:
    """The line at which it does, which may be unknown, or None if it does not."""
    turned = replace(sides, source=replace(sides.source, rotated=name))
    if call:
        found = differs(turned, call)
        if found:
            return first_line(turned, [call])
        tensors = [x for x in call.leaves if isinstance(x, torch.Tensor)]
        alike = any(a.dtype == b.dtype and torch.equal(a, b) for a, b in combinations(tensors, 2))
        if found is False and not alike and not random_tensors([path.graph for path in sides.captured.paths]):
            return None
    with warnings.catch_warnings(action="ignore"):
        try:
            first, second = (_by_name(trace(source, point)) for source in (sides.source, turned.source))
        except ExportError as error:
            return error.cause
    if same_at(first, second, point):
        return None
    places = [{var: i for i, var in enumerate(traced.graph.inputs) if var} for traced in (first, second)]
    for a, b in zip(first.graph.nodes, second.graph.nodes, strict=False):
        if list(map(places[0].get, a.inputs)) != list(map(places[1].get, b.inputs)):
            return a.origin.source
    return ""


def _by_name(traced: Trace) -> Trace:
    """A dict of results is the same in any order."""
    named = sorted(zip(traced.tree.names(""), traced.graph.outputs, strict=True), key=lambda pair: pair[0])
    return replace(traced, tree=LEAF, graph=replace(traced.graph, outputs=tuple(named)))


def _identities(sides: Sides, call: Call) -> dict[tuple[int, ...], str]:
    """The inputs that the model treats differently if they are one tensor, and where."""
    path, alike = path_at(sides.captured, call.point), defaultdict(list)
    assert path
    for index, (var, leaf) in enumerate(zip(path.graph.inputs, call.leaves, strict=True)):
        if var and var not in path.graph.writes:  # Every call is tested for overlaps with those.
            alike[leaf.dtype, leaf.shape].append(index)
    groups = [tuple(group) for group in alike.values() if len(group) > 1]

    def joined(groups: Sequence[tuple[int, ...]], copies: bool = False) -> Call:
        first = {index: call.leaves[group[0]] for group in groups for index in group}
        leaves = [(first[i].clone() if copies else first[i]) if i in first else x for i, x in enumerate(call.leaves)]
        return replace(call, leaves=leaves)

    def matters(groups: Sequence[tuple[int, ...]]) -> bool:
        return bool(differs(sides, joined(groups))) and differs(sides, joined(groups, copies=True)) is False

    found: list[tuple[int, ...]] = []
    for group in groups if groups and matters(groups) else ():
        if matters([group]):
            found += [pair for pair in islice(combinations(group, 2), MAX_PAIRS) if matters([pair])] or [group]
    return {group: first_line(sides, [joined([group])]) for group in found}
