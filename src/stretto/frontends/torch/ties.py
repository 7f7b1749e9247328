"""Finds the sizes that must be equal, for ranges in a form that cannot say so.

Left apart, the lengths of tokens and of their mask would be traced in every way in which they can differ.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stretto.errors import StrettoError
from stretto.frontends import profiles
from stretto.frontends.torch.samples import is_mask
from stretto.frontends.torch.source import Source
from stretto.frontends.torch.trace import trace
from stretto.graph import sizes
from stretto.graph.sizes import Call, Size, Symbol


def _equated(source: Source) -> Iterator[tuple[Size, ...]]:
    first, *others = (spec for spec in source.signature.inputs if spec.dtype)
    # A model may only index a mask by the batch, which shows in no trace.
    yield from ((*first.shape[:1], *spec.shape[:1]) for spec in others if is_mask(spec))
    try:
        traced = trace(source, {s.name: min(max(s.tuned, 2), s.high) for s in source.symbols})
    except StrettoError:  # The compile itself will say why.
        return
    yield from (test.args for test in traced.decisions if isinstance(test, Call) and test.function == "eq")


def tied(source: Source, shapes: Any) -> Source:
    """`source`, with one symbol for sizes that have the same min, opt and max, and that the model takes as equal."""
    inputs = source.signature.inputs
    named = profiles.inputs_in(shapes, [spec.name for spec in inputs if spec.dtype])
    example = source.signature.bind(source.example) if source.example and named else {}
    symbols = sizes.symbols([spec.shape for spec in inputs if spec.name in named])
    kinds: dict[Size, Any] = {s: (s.low, s.high, s.tuned, example.get(s.name)) for s in symbols}
    if len(set(kinds.values())) == len(kinds):
        return source
    leaders = {s.name: s for s in source.symbols}
    for pair in _equated(source):
        if len(pair) == 2 and pair[0] in kinds and kinds[pair[0]] == kinds.get(pair[1]):
            joined = [leaders[size.name] for size in pair if isinstance(size, Symbol)]
            first = min(joined, key=source.symbols.index)
            leaders = {name: first if leader in joined else leader for name, leader in leaders.items()}
    inputs = tuple(replace(spec, shape=tuple(sizes.substitute(s, leaders) for s in spec.shape)) for spec in inputs)
    return replace(source, signature=replace(source.signature, inputs=inputs))
