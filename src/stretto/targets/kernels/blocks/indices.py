"""Says which element of a tensor is meant, in terms of a token and a column, so that views need no kernel.

A token is place `s` of sequence `b`. In attention's scores, `t` is the key's place. `c` is the column.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from stretto.graph.sizes import Shape, Size, exact_quotient, known
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.graph import Layer

ELEMENTWISE = (layers.Cast, layers.Unary, layers.Binary, layers.Activation, layers.Select)
VIEWS = (layers.Reshape, layers.Transpose, layers.Slice)


class Unclaimed(Exception):
    """The kernels have no way to compute this, so TensorRT keeps it."""


def claim_if(condition: object) -> None:
    if not condition:
        raise Unclaimed


def fixed(size: object) -> int:
    if type(size) is not int:
        raise Unclaimed
    return size


class Digit(NamedTuple):
    """`variable // unit % extent`. Only a column or a pixel's place is ever split into several."""

    variable: str
    unit: int
    extent: Size


class Position(NamedTuple):
    """A place along one axis: `offset`, plus each digit times its step."""

    terms: tuple[tuple[Digit, Size], ...] = ()
    offset: Size = 0

    @property
    def variables(self) -> set[str]:
        return {digit.variable for digit, _ in self.terms}

    @property
    def largest(self) -> Size:
        return sum((step * (digit.extent - 1) for digit, step in self.terms), self.offset)

    def only(self, variables: str, offset: Size = 0) -> "Position":
        return Position(tuple(term for term in self.terms if term[0].variable in variables), offset)


Index: TypeAlias = tuple[Position, ...]


def position(terms: Iterable[tuple[Digit, Size]], offset: Size = 0) -> Position:
    """In normal form, where neighbouring digits are joined."""
    joined: list[tuple[Digit, Size]] = []
    for digit, step in sorted(terms, key=lambda term: term[0][:2]):
        if digit.extent == 1 or step == 0:
            continue
        low, low_step = joined[-1] if joined else (Digit("", 0, 0), 0)
        if (digit.variable, digit.unit, step) == (low.variable, low.unit * low.extent, low_step * low.extent):
            joined[-1] = low._replace(extent=low.extent * digit.extent), low_step
        else:
            joined.append((digit, step))
    return Position(tuple(joined), offset)


def whole(variable: str, extent: Size) -> Position:
    return position([(Digit(variable, 1, extent), 1)])


def weighted(positions: Sequence[Position], steps: Sequence[Size], offset: Size = 0) -> Position:
    pairs = list(zip(positions, steps, strict=True))
    terms = ((digit, own * step) for at, step in pairs for digit, own in at.terms)
    return position(terms, sum((at.offset * step for at, step in pairs), offset))


def strides(shape: Shape) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flattened(index: Index, shape: Shape) -> Position:
    return weighted(index, strides(shape))


def _divided(at: Position, size: Size) -> tuple[Position, Position]:
    """The quotient and the remainder."""
    outer: list[tuple[Digit, Size]] = []
    inner = outer.copy()
    for digit, step in at.terms:
        if (quotient := exact_quotient(step, size)) is not None:
            outer.append((digit, quotient))
        elif known(step * digit.extent <= size) or digit.variable not in "cyx":
            inner.append((digit, step))
        else:
            low = fixed(exact_quotient(size, step))
            claim_if(low and digit.extent % low == 0)
            inner.append((digit._replace(extent=low), step))
            outer.append((Digit(digit.variable, digit.unit * low, digit.extent // low), 1))
    remainder = position(inner, at.offset % size)
    claim_if(known(remainder.largest < size))
    return position(outer, at.offset // size), remainder


def unflattened(at: Position, shape: Shape) -> Index:
    claim_if(0 not in shape)
    index: list[Position] = []
    for size in reversed(shape[1:]):
        at, remainder = _divided(at, size)
        index.insert(0, remainder)
    return (at, *index)[: len(shape)]


@lru_cache(4096)
def reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """The element of a tensor of the `source` shape that is at `index` once it has `shape`."""
    return unflattened(flattened(index, shape), source)


def viewed(layer: Layer, index: Index) -> Index:
    """The index into a view's input."""
    op, source, shape = layer.op, layer.inputs[0].shape, layer.outputs[0].shape
    if isinstance(op, layers.Transpose):
        return tuple(index[op.order.index(axis)] for axis in range(len(index)))
    if isinstance(op, layers.Slice):
        claim_if(op.mode == "strict_bounds" and all(fixed(step) >= 0 for step in op.stride))
        axes = zip(index, op.stride, op.start, strict=True)
        return tuple(weighted([at], [step], fixed(start)) for at, step, start in axes)
    return reshaped(index, shape, source)


def broadcast(index: Index, shape: Shape, operand: Shape) -> Index:
    claim_if(all(own in (1, size) for own, size in zip(operand, shape, strict=True)))
    return tuple(Position() if own == 1 else at for at, own in zip(index, operand, strict=True))


def columns(shape: Sequence[int]) -> Index:
    """Each element of that shape in turn, as the column counts up."""
    return unflattened(whole("c", math.prod(shape)), tuple(shape))


class Layout(NamedTuple):
    """A tensor as a matrix with a row for each token."""

    elements: Index
    """The element that a token has in column `c`."""
    width: int
    column: Position
    """The column of the element that was asked for."""


@lru_cache(4096)
def as_matrix(index: Index, shape: Shape) -> Layout:
    claim_if(all("t" not in at.variables for at in index))
    tokens, rest = [at.only("bs") for at in index], [at.only("c", at.offset) for at in index]
    rooms = [
        min((step for _, step in at.terms if type(step) is int), default=0) if at.terms else fixed(size)
        for at, size in zip(tokens, shape, strict=True)
    ]
    claim_if(all(known(at.largest < room) for at, room in zip(rest, rooms, strict=True)))
    own = tuple(weighted(pair, (1, 1)) for pair in zip(tokens, columns(rooms), strict=True))
    claim_if(all(known(at.largest < size) for at, size in zip(own, shape, strict=True)))
    return Layout(own, math.prod(rooms), flattened(tuple(rest), tuple(rooms)))
