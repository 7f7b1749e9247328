"""What a network's kernels work on. An element is channel `c` of the pixel at `y` and `x` of sample `b`."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from stretto.graph.sizes import Shape
from stretto.targets.kernels.blocks.indices import Index, Position, claim_if, fixed, flattened, weighted, whole
from stretto.targets.kernels.blocks.values import Value, walk
from stretto.targets.kernels.convolutions.filters import Filters
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.graph import Tensor

VECTOR = 8
"""So many channels of a half type are moved at once."""
MAX_ELEMENTS, MAX_VECTORS = 2**30, 2**14 - 1
"""Kernels count elements in 32 bits, and the vectors of one sum in 14."""
_AXES = {2: "bc", 3: "bcx", 4: "bcyx"}


def has_pixels(tensor: Tensor) -> bool:
    return tensor.rank in _AXES and math.prod(tensor.shape) > 0


def each_element(shape: Shape) -> Index:
    claim_if(len(shape) in _AXES)
    return tuple(map(whole, _AXES[len(shape)], shape))


class Extent(NamedTuple):
    samples: int
    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Extent":
        claim_if(has_pixels(tensor))
        sizes = dict(zip(_AXES[tensor.rank], map(fixed, tensor.shape), strict=True))
        return cls(*(sizes.get(axis, 1) for axis in "bcyx"))

    @property
    def rows(self) -> int:
        return self.samples * self.height * self.width

    @property
    def pitch(self) -> int:
        """The channels that a pixel has room for. Those past its own hold zeros."""
        return VECTOR // 2 if self.channels <= VECTOR // 2 else math.ceil(self.channels / VECTOR) * VECTOR

    @property
    def room(self) -> int:
        """The rows in memory. A tile that reached past their end would load several times as slowly."""
        return math.ceil(self.rows / 256) * 256


@dataclass(frozen=True, eq=False)
class Image:
    """Scratch memory with a row for each pixel."""

    dtype: str
    extent: Extent

    def position(self, index: Index, first: int = 0) -> Position:
        _, _, height, width = self.extent
        steps = {"b": height * width * self.extent.pitch, "c": 1, "y": width * self.extent.pitch}
        return weighted(index, [steps.get(axis, self.extent.pitch) for axis in _AXES[len(index)]], first)


class Place(NamedTuple):
    """An element in memory. It is there only where each of `limits` is from 0 up to its size."""

    memory: Hashable
    dtype: str
    at: Position
    limits: tuple[tuple[Position, int], ...] = ()

    @classmethod
    def of(cls, memory: Image | Tensor | layers.Constant, shape: Shape, index: Index) -> "Place":
        claim_if(math.prod(shape) <= MAX_ELEMENTS)
        at = memory.position(index) if isinstance(memory, Image) else flattened(index, shape)
        return cls(memory, memory.dtype, at, limits_of(index, shape))


def limits_of(index: Index, shape: Shape) -> tuple[tuple[Position, int], ...]:
    """The positions that may be out of range, each with the size of its axis."""
    axes = zip(index, map(fixed, shape), strict=True)
    return tuple((at, size) for at, size in axes if at.offset < 0 or at.largest >= size)


class Product(NamedTuple):
    """A convolution as a matrix product, in which each pixel's row is all that its window covers."""

    image: Image
    first: int
    """The first channel that is read."""
    geometry: layers.Conv
    filters: Filters

    @property
    def is_pointwise(self) -> bool:
        op = self.geometry
        return self.filters.window == op.stride == (1, 1) and not any(op.before + op.after)


class Mean(NamedTuple):
    """Of a value over all pixels of a sample."""

    value: Value
    extent: Extent
    divisor: int
    """1 for a sum."""


Results = tuple[tuple[Value, Place], ...]


@dataclass(frozen=True, eq=False)
class Operation:
    """The work of one kernel."""

    core: Product | Mean | None
    extent: Extent
    results: dict[int, Results]
    """By how many neighbouring pixels of a line one thread takes, which then share what they load."""
    awaited: tuple[Hashable, ...] = ()
    """What the kernel before writes. All else is there before this one starts."""

    @property
    def loads(self) -> list[Value]:
        roots = [value for value, _ in self.results[1]] + ([self.core.value] if isinstance(self.core, Mean) else [])
        return [value for value in walk(roots) if value.function == "load"]

    @property
    def reads(self) -> list[Hashable]:
        return [x.detail.memory for x in self.loads] + ([self.core.image] if isinstance(self.core, Product) else [])

    @property
    def writes(self) -> list[Hashable]:
        return [place.memory for _, place in self.results[1]]
