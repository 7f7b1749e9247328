"""Reads the layers of a model over whole sequences as formulas for any token, given the keys and values so far."""

import math
import operator
from collections.abc import Mapping
from functools import cache
from itertools import accumulate

from stretto.graph import sizes
from stretto.graph.sizes import Size
from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import (
    ELEMENTWISE,
    VIEWS,
    Index,
    Layout,
    Position,
    Unclaimed,
    claim_if,
    fixed,
    position,
    whole,
)
from stretto.targets.kernels.blocks.linears import find_linears
from stretto.targets.kernels.blocks.reading import is_addressable, softmax_before
from stretto.targets.kernels.blocks.values import Output, Value, walk
from stretto.targets.kernels.blocks.weights import as_tensor
from stretto.targets.kernels.decoding.routing import RoutingReader
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, INTEGERS
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

_ON_INTEGERS = ("cast", "select", "sum", "sub", "prod", "neg", "abs", "min", "max", "equal", "greater", "less")


def _distinct_columns(index: Index) -> Layout:
    """Only the columns that the index reads, each once. They may be shared by heads, or lie among the queries."""
    digits = sorted({digit for at in index for digit, _ in at.terms if digit.variable == "c"})
    units = list(accumulate((fixed(digit.extent) for digit in digits), operator.mul, initial=1))
    packed = {digit: digit._replace(unit=unit) for digit, unit in zip(digits, units, strict=False)}
    elements = tuple(
        position(((packed.get(digit, digit), step) for digit, step in at.terms), at.offset) for at in index
    )
    return Layout(elements, units[-1], position(zip(digits, units, strict=False)))


class DecoderReader(RoutingReader):
    """A tensor with an element for each query and key is never computed, so that a step costs only the keys in use."""

    floats = FLOATS
    not_in_scores = ("read", "row_sum", "count", "later")

    def __init__(self, graph: Graph, makers: Mapping[Tensor, Layer], inside: set[Tensor]) -> None:
        super().__init__(graph, makers, find_linears(graph, FLOATS, widths=1), inside)
        self._embedded = set()
        self._symbols = {symbol.name for x in graph.inputs for size in x.shape for symbol in sizes.symbols(size)}
        self._is_counted = cache(self._only_counts)
        self._cached: dict[object, Tensor] = {}
        self._tokens, self.uncounted = graph.inputs[0], set[int]()
        self.reshapes: list[Layer] = []
        """They give the keys and values that are computed outside."""

    def is_square(self, tensor: Tensor) -> bool:
        """Whether it grows faster than the sequences do."""
        points = (dict.fromkeys(self._symbols, size) | {str(self._sequences): 2} for size in (64, 256))
        small, large = (math.prod(sizes.evaluate_shape(tensor.shape, point)) for point in points)
        return large > 8 * small

    def _only_counts(self, tensor: Tensor) -> bool:
        """Whether it is whole arithmetic on places, from which `reach` can tell what a mask does."""
        layer = self._makers.get(tensor)
        if not layer or tensor.dtype in FLOATS:
            return False
        if isinstance(layer.op, layers.Constant):
            return math.prod(layer.op.shape) == 1
        return isinstance(layer.op, (layers.Iota, *ELEMENTWISE, *VIEWS)) and all(map(self._is_counted, layer.inputs))

    def _key(self, count: Size) -> Position:
        return whole("t", count)

    def _given(self, tensor: Tensor, index: Index) -> Value:
        if self.is_square(tensor):
            claim_if(tensor in self._makers)
            return self._computed(tensor, index)
        if self._is_counted(tensor):
            try:
                return self._computed(tensor, index)
            except Unclaimed:
                pass
        return super()._given(tensor, index)

    def _computed(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers[tensor]
        first, *_, last = [self._makers.get(x) for x in layer.inputs] * 2 or [None, None]
        match layer.op:
            case layers.Constant():
                claim_if(abs(number := int(as_tensor(layer.op).item())) < 2**31)
                return self._value("integer", detail=number, dtype=tensor.dtype)
            case layers.Iota():
                claim_if(is_addressable(index))
                return self._value("index", detail=index[0], dtype=tensor.dtype)
            case layers.Gather(0) if first and isinstance(first.op, layers.Constant) and len(first.op.shape) == 2:
                return self._looked_up(layer, index)
            case layers.CumSum(1) if tensor in self._inside and index[1:] == (self._place,):
                return self._count(layer, index)
            case layers.Select() if last and last.origin == layer.origin and softmax_before(last, self._makers, FLOATS):
                return self.value(layer.inputs[2], index)  # For a query that sees no key, the kernel gives zeros too.
        return super()._computed(tensor, index)

    def _count(self, layer: Layer, index: Index) -> Value:
        """Of the tokens so far that are not padding. A model with a cache takes all cached ones for such."""
        own = self.value(layer.inputs[0], index)
        steps = [x for x in walk([own]) if x.function != "cast"]
        claim_if([x.function for x in steps] == ["outside", "integer", "equal", "not"])
        claim_if(steps[0].detail[0] is self._tokens)
        self.uncounted.add(steps[1].detail)
        return self._value("sum", self._value("index", detail=self._place, dtype=own.dtype), own, dtype=own.dtype)

    def _elementwise(self, layer: Layer, args: list[Value]) -> Value:
        if not {layer.inputs[-1].dtype, (dtype := layer.outputs[0].dtype)} & INTEGERS:
            return super()._elementwise(layer, args)
        name = "cast" if isinstance(layer.op, layers.Cast) else getattr(layer.op, "function", "select")
        claim_if(name in _ON_INTEGERS)
        return self._value(name, *args, dtype=dtype)

    def _for_keys(self, tensor: Tensor, index: Index) -> Value:
        """What is cached is the tensor before any view or cast, in the type that attention takes."""
        tensor, index = self._source(tensor, index)
        dtype = tensor.dtype
        while layer := self._makers.get(tensor):
            is_cast = isinstance(layer.op, layers.Cast) and tensor in self._inside and layer.inputs[0].dtype in FLOATS
            if not is_cast and not isinstance(layer.op, VIEWS):
                break
            tensor, index = layer.inputs[0], index if is_cast else indices.viewed(layer, index)
        extents = {digit.variable: digit.extent for at in index for digit, _ in at.terms}
        claim_if(extents.keys() == set("bsc"))
        elements, width, column = _distinct_columns(index)
        shape = extents["b"], extents["s"], width
        in_order = tuple(map(whole, "bsc", shape))
        if (key := (tensor, elements)) not in self._cached:
            cached = Tensor(dtype, shape)
            if tensor in self._inside:
                self.matrices.append(Output(cached, in_order, self.value(tensor, elements), width))
            else:
                is_whole = indices.flattened(elements, tensor.shape) == indices.flattened(in_order, shape)
                claim_if(is_whole and math.prod(shape) == math.prod(tensor.shape))
                self.reshapes.append(Layer(layers.Reshape(shape), (tensor,), (cached,), ""))
            self._cached[key] = cached
        return self._value("cached", detail=(self._cached[key], column), dtype=dtype)

    def logits(self, tensor: Tensor) -> Output:
        elements, width, _ = self.whole[tensor]
        stored = self._stored(self.value(tensor, elements), width, tensor.dtype)
        self.matrices.append(self.matrices.pop(self.matrices.index(stored)))
        return Output(tensor, elements, self._value("read", detail=(stored, whole("c", width))), width)
