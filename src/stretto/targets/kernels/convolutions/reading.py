"""Reads layers as values of a pixel and a channel. Besides the elementwise functions, these have three:

load      the `Place`; 0 outside its limits
within    whether a position is from 0 up to a size
core      what the kernel's product or mean gives
"""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import accumulate, product

from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import ELEMENTWISE, Index, Position, claim_if, fixed, weighted
from stretto.targets.kernels.blocks.reading import Reader
from stretto.targets.kernels.blocks.values import Value
from stretto.targets.kernels.blocks.weights import as_tensor
from stretto.targets.kernels.convolutions.filters import Filters
from stretto.targets.kernels.convolutions.images import Image, Place, each_element, limits_of
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, DType
from stretto.targets.tensorrt.layers.graph import Layer, Tensor
from stretto.targets.tensorrt.layers.sampling import Resize

MAX_TAPS = 49
"""A kernel has a line for each tap of a pool or of a depthwise convolution."""
_LIGHT = (*ELEMENTWISE, *indices.VIEWS, layers.Concat)
"""The layers of which each element is made of one element of each input."""


def is_depthwise(layer: Layer) -> bool:
    return (
        isinstance(layer.op, layers.Conv)
        and 1 < layer.op.groups == layer.inputs[0].shape[1] == layer.outputs[0].shape[1]
    )


class PixelReader(Reader):
    def __init__(self, makers: Mapping[Tensor, Layer], inside: set[Tensor]) -> None:
        super().__init__(makers, {}, inside, 1)
        self.stored: dict[Tensor, tuple[Image, int]] = {}
        """The image that holds a tensor, and from which channel on."""
        self.core: Tensor | None = None
        """The product or the mean whose kernel is being read."""

    def value(self, tensor: Tensor, index: Index) -> Value:
        if tensor in self.stored:
            image, first = self.stored[tensor]
            return self._load(Place(image, image.dtype, image.position(index, first), limits_of(index, tensor.shape)))
        return super().value(tensor, index)

    def constant(self, tensor: Tensor) -> layers.Constant:
        op = self._makers[tensor].op if tensor in self._makers else None
        claim_if(isinstance(op, layers.Constant))
        assert isinstance(op, layers.Constant)
        return op

    def _load(self, place: Place) -> Value:
        if any(not at.terms for at, _ in place.limits):
            return self._number(0)
        return self._value("load", detail=place, dtype=place.dtype)

    def _given(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers.get(tensor)
        if layer and isinstance(layer.op, layers.Constant):
            if tensor.dtype in FLOATS and math.prod(tensor.shape) == 1:
                return self._number(as_tensor(layer.op).item())
            return self._load(Place.of(layer.op, tensor.shape, index))
        if layer and isinstance(layer.op, _LIGHT):
            try:
                return self._computed(tensor, index)
            except indices.Unclaimed:
                pass
        return self._load(Place.of(tensor, tensor.shape, index))

    def _computed(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers[tensor]
        if tensor is self.core:
            claim_if(index == each_element(tensor.shape))
            return self._with_bias(self._value("core", detail=tensor), layer, index)
        match layer.op:
            case layers.Conv() as op if is_depthwise(layer):
                return self._with_bias(self._depthwise(layer, op, index), layer, index)
            case layers.Pool() as op:
                return self._pooled(layer.inputs[0], op, index)
            case layers.Slice(start, _, stride, "fill"):
                claim_if(min(stride) >= 0)
                axes = zip(index, stride, start, strict=True)
                moved = tuple(weighted([at], [step], first) for at, step, first in axes)
                return self._or_else(layer.inputs[0], moved, self.value(layer.inputs[1], ()))
            case Resize(size, "nearest"):
                sides = zip(index[2:], layer.inputs[0].shape[2:], size, strict=True)
                nearest = (indices.unflattened(at, (old, new // old))[0] for at, old, new in sides)
                return self.value(layer.inputs[0], (*index[:2], *nearest))
            case layers.Activation("hard_sigmoid", slope, offset):
                scaled = self._value("prod", *self._operands(layer, index), self._number(slope))
                line = self._value("sum", scaled, self._number(offset))
                return self._value("clip", line, self._number(0), self._number(1), dtype=tensor.dtype)
        claim_if(isinstance(layer.op, _LIGHT))
        return super()._computed(tensor, index)

    def _elementwise(self, layer: Layer, args: list[Value]) -> Value:
        if layer.op == layers.Unary("isnan") and args[0].function == "number":  # A max pool's padding.
            return self._value("integer", detail=int(math.isnan(args[0].detail)), dtype=DType.BOOL)
        return super()._elementwise(layer, args)

    def _with_bias(self, total: Value, layer: Layer, index: Index) -> Value:
        return self._value("sum", total, self.value(layer.inputs[2], index[1:2])) if layer.inputs[2:] else total

    def _or_else(self, x: Tensor, index: Index, other: Value) -> Value:
        """The element of `x`, where it has one."""
        limits = limits_of(index, x.shape)
        if any(at.offset >= size or at.largest < 0 for at, size in limits):
            return other
        value = self.value(x, index)
        for limit in limits:
            within = self._value("within", detail=limit, dtype=DType.BOOL)
            value = self._value("select", within, value, other, dtype=x.dtype)
        return value

    def _joined(self, layer: Layer, axis: int, index: Index) -> Value:
        claim_if(layer.outputs[0].dtype in FLOATS)
        value, at = self._number(0), index[axis]
        for x, start in zip(layer.inputs, accumulate((x.shape[axis] for x in layer.inputs), initial=0), strict=False):
            value = self._or_else(x, (*index[:axis], at._replace(offset=at.offset - start), *index[axis + 1 :]), value)
        return value

    def _taps(self, op: layers.Window, window: tuple[int, ...], gaps: tuple[int, ...], index: Index) -> Iterator[Index]:
        """They index a tensor that is stored, so what lies outside it is read as 0."""
        claim_if(math.prod(window) <= MAX_TAPS and len(window) == 2)
        for tap in product(*map(range, window)):
            axes = zip(index[2:], op.stride, tap, gaps, op.before, strict=True)
            yield (*index[:2], *(weighted([at], [step], n * gap - edge) for at, step, n, gap, edge in axes))

    def _depthwise(self, layer: Layer, op: layers.Conv, index: Index) -> Value:
        x, filters = layer.inputs[0], Filters(self.constant(layer.inputs[1]), 1, transposed=True)
        channels, terms = fixed(x.shape[1]), []
        for number, tap in enumerate(self._taps(op, filters.window, op.dilation, index)):
            at = Position(index[1].terms, index[1].offset + number * channels)
            weight = self._load(Place(filters, x.dtype, at, limits_of(index[1:2], (channels,))))
            terms.append(self._value("prod", self.value(x, tap), weight))
        return reduce(lambda total, term: self._value("sum", total, term), terms)

    def _pooled(self, x: Tensor, op: layers.Pool, index: Index) -> Value:
        taps, lowest = list(self._taps(op, op.window, (1, 1), index)), self._number(-math.inf)
        if op.function == "max":
            return reduce(lambda most, tap: self._value("max", most, self._or_else(x, tap, lowest)), taps, lowest)
        total = reduce(lambda total, term: self._value("sum", total, term), (self.value(x, tap) for tap in taps))
        return self._value("prod", total, self._number(1 / len(taps)))
