"""Grows the tables that a model caches, such as rotary or positional ones, to their largest before it is traced.

    if n > len(self.table):
        self.table = make_table(n)
    return x + self.table[:n]

Once grown, the table is a constant, and the branch is never taken. This is done only if the table does not depend on
the inputs' values, and holds the smaller ones unchanged. It is worked out from a trace, so the model is never run at
its largest sizes.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from stretto.compat import pytree
from stretto.errors import StrettoError
from stretto.frontends.torch.snapshot import Place, Snapshot, differing
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import EXPORTING, trace, without_autocast
from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Var
from stretto.graph.interpreter import Interpreter
from stretto.graph.sizes import Point

MAX_ELEMENTS = 1 << 25
"""A larger table, such as a long causal mask, is better computed at each call than stored in the engine."""

Kept = dict[tuple[Place, Any], Any]
"""What a call leaves under each key of a place."""


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class _Keeper(torch.nn.Module):
    """Calls the model, and returns the tensors that it kept in place of its results."""

    def __init__(self, model: torch.nn.Module, snapshot: Snapshot, kept: Kept) -> None:
        super().__init__()
        self.model = model
        self.notes: Callable[[], tuple[Snapshot, Kept]] = lambda: (snapshot, kept)
        """Neither export nor another snapshot looks into a function."""

    def forward(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        snapshot, kept = self.notes()
        found = snapshot.contents()
        self.model(*args, **kwargs)
        kept.clear()
        for place in snapshot.changed(found):
            now = place.read()
            if "{}" in place.name:  # The rest are arrays, generators and tensors' own memory.
                kept |= {(place, key): now[key] for key in differing(found[place], now) if key in now}
                place.write(found[place])
        return _tensors(list(kept.values()))


def _computed(graph: AtenGraph, var: Var, source: Source) -> torch.Tensor | None:
    """None if the tensor depends on an input, on state, on chance, or on a weight, which may be swapped later."""
    part = replace(graph, inputs=(), outputs=(var,), state={}, writes={}, checks=()).pruned()
    read, learned = part.uses(), {f"model.{name}" for name, _ in source.module.named_parameters()}
    if any(x in graph.inputs or x in graph.state or x.name in learned for x in read):
        return None
    if any(node.random for node in part.walk()) or math.prod(map(sizes.tuned, var.shape)) > MAX_ELEMENTS:
        return None
    with torch.inference_mode(False), torch.no_grad(), without_autocast():
        table: torch.Tensor = Interpreter(source.device).run(part, (), {}, {}).resolve(var).clone()
    return table


def _kept_at(source: Source, snapshot: Snapshot, point: Point) -> Kept:
    """What a first call at `point` leaves behind, whatever its values."""
    inputs = tuple(
        replace(spec, shape=sizes.evaluate_shape(spec.shape, point), value=sizes.evaluate(spec.value, point))
        for spec in source.signature.inputs
    )
    kept: Kept = {}
    fixed = replace(
        source, module=_Keeper(source.module, snapshot, kept), signature=replace(source.signature, inputs=inputs)
    )
    with warnings.catch_warnings(action="ignore"):
        graph = trace(fixed, {}).graph
    outputs, found = iter(graph.outputs), {}
    for spot, value in kept.items():
        leaves, nesting = pytree.tree_flatten(value)
        real = [_computed(graph, next(outputs), source) if isinstance(x, torch.Tensor) else x for x in leaves]
        if all(new is not None or old is None for old, new in zip(leaves, real, strict=True)):
            found[spot] = pytree.tree_unflatten(real, nesting)
    return found


def _holds(large: torch.Tensor, small: torch.Tensor) -> bool:
    """Whether `small` is the start of `large`, or its middle or end, as in tables of relative positions."""
    if not small.numel():
        return True
    if small.ndim != large.ndim or any(m > n for m, n in zip(small.shape, large.shape, strict=True)):
        return False
    # A vectorised kernel may round an element in another way than the loop over its remainder does.
    slack = 4 * max(torch.finfo(x.dtype).eps if x.is_floating_point() or x.is_complex() else 0 for x in (large, small))
    for halves in (0, 1, 2):
        starts = [(n - m) * halves // 2 for m, n in zip(small.shape, large.shape, strict=True)]
        part = large[tuple(slice(start, start + m) for start, m in zip(starts, small.shape, strict=True))]
        if torch.allclose(part, small.to(part), slack, slack, equal_nan=True):
            return True
    return False


def _extends(large: Kept, small: Kept) -> bool:
    pairs = ((_tensors(value), _tensors(small.get(spot))) for spot, value in large.items())
    return all(not old or (len(new) == len(old) and all(map(_holds, new, old))) for new, old in pairs)


@contextmanager
def grown_tables(source: Source) -> Iterator[dict[str, list[torch.Tensor]]]:
    """Leave the model, for a while, as a call at its largest sizes would. Gives its tables by name."""
    with EXPORTING:
        snapshot = Snapshot(source.module)
        try:
            large = _kept_at(source, snapshot, {symbol.name: symbol.high for symbol in source.symbols})
            tables = {place.name_of(key): found for (place, key), x in large.items() if (found := _tensors(x))}
            before = {(place, key): place.before.get(key) for place, key in large}
            if tables and not _extends(large, before):
                tables = {}
            if tables and source.symbols:
                least = {symbol.name: min(max(symbol.low, 2), symbol.tuned) for symbol in source.symbols}
                tables = tables if _extends(large, _kept_at(source, snapshot, least)) else {}
        except StrettoError:  # The model fails at those sizes.
            tables = {}
        try:
            for (place, key), value in large.items() if tables else ():
                place.write(place.read() | {key: value})
            yield tables
        finally:
            snapshot.restore()
