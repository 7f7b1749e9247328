"""Makes a write to a buffer or an input cost what it writes.

A traced model gives the whole new value of such a tensor. Where that is the old value with a part replaced, the engines
give only the part, and the runtime puts it in its place.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import IN_PLACE, AtenGraph, Node, Update, Var, data_dependent_symbols, leaves
from stretto.graph.passes.parts import VIEWS, read_in_parts
from stretto.graph.patterns import Matcher

aten = torch.ops.aten
BYTES_AN_UPDATE = 256 << 10
"""Each update launches kernels of its own, so a tensor that is small for its number of updates is copied whole."""
MAX_UPDATES = 128


def _is_plain(node: Node) -> bool:
    """Whether its twin runs in place without waiting for the GPU, as a mask or `accumulate` would make it."""
    named, dtype = node.named_args, node.args[0].dtype
    indices = [x for x in leaves(named.get("indices", named.get("index"))) if x]
    alike = all(x.dtype == dtype for x in node.inputs if x not in indices)
    are_places = all(x.dtype in (torch.int32, torch.int64) for x in indices)
    return alike and are_places and not named.get("accumulate") and named.get("alpha", 1) == 1


class _Finder:
    def __init__(self, matcher: Matcher, is_dense: bool) -> None:
        """A tensor that `is_dense` has the strides that it was traced with, so any `view` of it succeeds."""
        self._matcher, self._undone = matcher, (aten.transpose.int, *[aten.view.default] * is_dense)
        self.passed: set[Var] = set()
        """The results of the writes that were followed."""

    def _plain(self, var: Var) -> Var:
        return self._matcher.back(var, (aten.clone, aten.alias, aten.detach), lambda node: True)[0]

    def _as_views(self, var: Var) -> list[Any]:
        """A tensor, and the calls that take this view of it. A trace takes the same view anew for each use."""
        node = self._matcher.maker(var := self._plain(var), *VIEWS.values(), *self._undone)
        return [*self._as_views(node.args[0]), (node.op, *node.args[1:])] if node else [var]

    def updates(self, value: Var, is_old: Callable[[Var], bool]) -> list[Update] | None:
        """Those that make `value` of the tensor that `is_old` recognises, if there are any such."""
        found: list[Update] = []
        while not is_old(value := self._plain(value)):
            node = self._matcher.maker(value, *VIEWS, *IN_PLACE, *self._undone)
            if not node or len(found) > MAX_UPDATES or not (last := self._last(node)):
                return None
            self.passed.add(value)
            value, found = last[0], last[1] + found
        return found

    def _last(self, node: Node) -> tuple[Var, list[Update]] | None:
        """The tensor before this write, and the write's updates."""
        if node.op in self._undone:
            return self._through(node)
        old, *rest = node.args[: len(node.args) - ("alpha" in node.named_args)]
        if node.op in IN_PLACE:
            return (old, [((IN_PLACE[node.op], *rest),)]) if _is_plain(node) else None
        part, *place = rest
        if data_dependent_symbols(place) - data_dependent_symbols(part):  # The host would wait for the number.
            return None
        view = (VIEWS[node.op], *place)
        inner = self.updates(part, lambda var: self._as_views(var) == [*self._as_views(old), view])
        return old, [(view, *update) for update in inner or [((aten.copy_.default, part),)]]

    def _through(self, back: Node) -> tuple[Var, list[Update]] | None:
        """For a write through a view of all elements, which the trace undoes with `back`."""
        views: list[Node] = []

        def is_view(var: Var) -> bool:
            views[:] = filter(None, [self._matcher.maker(var, back.op)])
            if not views or views[0].args[0].shape != back.results[0].shape:
                return False
            return back.op is aten.view.default or sorted(views[0].args[1:]) == sorted(back.args[1:])

        if (inner := self.updates(back.args[0], is_view)) is None:
            return None
        return views[0].args[0], [((back.op, *views[0].args[1:]), *update) for update in inner]


def write_in_parts(graph: AtenGraph) -> AtenGraph:
    """cache = slice_scatter(cache, new, 1, start, end)    ->    cache[:, start:end].copy_(new)"""
    if not graph.writes:
        return graph
    matcher, writes, passed = Matcher(graph), dict(graph.writes), set[Var]()
    for target, value in graph.writes.items():
        assert isinstance(value, Var)
        finder = _Finder(matcher, is_dense=target in graph.state and graph.state[target].is_contiguous())
        updates = finder.updates(value, partial(operator.is_, target))
        most_bytes = math.prod(sizes.bounds(size)[1] for size in target.shape) * target.dtype.itemsize
        if updates and len(updates) * BYTES_AN_UPDATE <= most_bytes:
            writes[target], passed = tuple(updates), passed | finder.passed
    return read_in_parts(replace(graph, writes=writes), passed)
