"""Reads a mixture of experts. Its router, however it chooses, becomes one formula along a row of the experts' scores.

What has a number for each expert is reduced along that row. What is smaller, as the chosen few are, is unrolled.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from stretto.graph.experts import Gate
from stretto.graph.sizes import exact_quotient
from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import Index, Position, claim_if, fixed, whole
from stretto.targets.kernels.blocks.linears import Found
from stretto.targets.kernels.blocks.reading import Reader
from stretto.targets.kernels.blocks.values import Routed, Value
from stretto.targets.kernels.blocks.weights import Resident
from stretto.targets.kernels.decoding.mixture import Mixture
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

MAX_UNROLLED = 32
_ALONG_AN_AXIS = (layers.TopK, layers.GatherElements, layers.ScatterElements, layers.Softmax, layers.Reduce)


def _at(index: Index, axis: int, number: int) -> Index:
    return (*index[:axis], Position(offset=number), *index[axis + 1 :])


class RoutingReader(Reader):
    def __init__(
        self, graph: Graph, makers: Mapping[Tensor, Layer], linears: Mapping[Tensor, Found], inside: set[Tensor]
    ) -> None:
        self._sequences, length = graph.inputs[0].shape
        super().__init__(makers, linears, inside, length)
        self._experts: dict[Tensor, int] = {}
        """For each tensor of a router, from its product on, how many experts it chooses among."""
        for layer in reversed(graph.layers):
            if isinstance(layer.op, Mixture):
                self._experts |= dict.fromkeys(layer.inputs[1:3], fixed(layer.inputs[3].shape[0]))
            for made in (x for x in layer.outputs if x in self._experts and x in inside and x not in linears):
                self._experts |= dict.fromkeys((*layer.inputs, *layer.outputs), self._experts[made])

    def _float(self, value: Value) -> Value:
        return value if value.dtype in FLOATS else self._value("cast", value)

    def _place_in(self, at: Position) -> Value:
        return (
            self._float(self._value("index", detail=at, dtype=DType.INT32))
            if at.terms
            else self._number(fixed(at.offset))
        )

    def _equal(self, a: Value, b: Value) -> Value:
        return self._value("equal", self._float(a), self._float(b), dtype=DType.BOOL)

    def _folded(self, function: str, values: Sequence[Value]) -> Value:
        if not (half := len(values) // 2):
            return values[0]
        return self._value(function, self._folded(function, values[:half]), self._folded(function, values[half:]))

    def _over(self, function: str, x: Tensor, axis: int, index: Index, term: Callable[[Value, Value], Value]) -> Value:
        """The "sum" or the "max" along that axis of `term`, which takes an element and its place."""
        tokens, count = (self._sequences, self._length), fixed(x.shape[axis])
        if exact_quotient(math.prod(x.shape), math.prod(tokens)) != (experts := self._experts[x]):
            claim_if(count <= MAX_UNROLLED)
            return self._folded(
                function, [term(self.value(x, _at(index, axis, n)), self._number(n)) for n in range(count)]
            )
        row = indices.reshaped(tuple(map(whole, "bsc", (*tokens, experts))), (*tokens, experts), x.shape)
        claim_if([at.only("bs") for at in row] == [at.only("bs") for at in index])
        value = term(self.value(x, row), self._place_in(row[axis]))
        for other in (other for other, at in enumerate(row) if other != axis and "c" in at.variables):
            is_own = self._value("is", detail=(row[other].only("c"), index[other].offset), dtype=DType.BOOL)
            value = self._value("select", is_own, value, self._number(0 if function == "sum" else -math.inf))
        return self._value(f"row_{function}", value, detail=experts)

    def _ranked(self, x: Tensor, axis: int, index: Index) -> tuple[Value, Value]:
        """The element with the rank that the index has on that axis, and its place. Of equal ones, the first wins."""
        places, lowest = list[Value](), self._number(-math.inf)

        def left(value: Value, place: Value) -> Value:
            return reduce(lambda kept, old: self._value("select", self._equal(place, old), lowest, kept), places, value)

        def early(value: Value, place: Value) -> Value:
            return self._value("select", self._equal(value, best), left(self._value("neg", place), place), lowest)

        for _ in range(fixed(index[axis].offset) + 1):
            best = self._over("max", x, axis, index, left)
            places.append(self._value("neg", self._over("max", x, axis, index, early)))
        return best, self._value("cast", places[-1], dtype=DType.INT32)

    def _in_router(self, tensor: Tensor, layer: Layer, index: Index) -> Value:
        x, op = layer.inputs[0], layer.op
        spread = op.axis if isinstance(op, layers.Softmax | layers.ScatterElements) else None
        for axis in (axis for axis, at in enumerate(index) if "c" in at.variables and axis != spread):
            column, tokens = index[axis].only("c", index[axis].offset), index[axis].only("bs")
            claim_if(len(numbers := range(fixed(column.offset), fixed(column.largest) + 1)) <= MAX_UNROLLED)
            each = {n: (*index[:axis], tokens._replace(offset=n), *index[axis + 1 :]) for n in numbers}
            return self._picked(column, {n: self.value(tensor, at) for n, at in each.items()}, tensor.dtype)
        match op:
            case layers.TopK(_, axis, True):
                return self._ranked(x, axis, index)[layer.outputs.index(tensor)]
            case layers.GatherElements(axis) if x.dtype in FLOATS and x in self._inside:
                is_wanted, zero = partial(self._equal, self.value(layer.inputs[1], index)), self._number(0)
                return self._over("sum", x, axis, index, lambda y, at: self._value("select", is_wanted(at), y, zero))
            case layers.ScatterElements(axis):
                value = self.value(x, index)
                claim_if((count := fixed(layer.inputs[1].shape[axis])) <= MAX_UNROLLED)
                for number in range(count):
                    place, new = (self.value(y, _at(index, axis, number)) for y in layer.inputs[1:])
                    is_hit = self._equal(self._place_in(index[axis]), place)
                    value = self._value("select", is_hit, new, value, dtype=tensor.dtype)
                return value
            case layers.Softmax(axis):
                peak = self._over("max", x, axis, index, lambda y, _: y)
                total = self._over("sum", x, axis, index, lambda y, _: self._value("exp", self._value("sub", y, peak)))
                return self._value("div", self._value("exp", self._value("sub", self.value(x, index), peak)), total)
            case layers.Reduce("sum" | "max", (axis,), keep) if x.dtype in FLOATS:
                full = index if keep else (*index[:axis], Position(), *index[axis:])
                return self._over(op.function, x, axis, full, lambda y, _: y)
        raise indices.Unclaimed

    def _weight(self, tensor: Tensor) -> Resident:
        layer = self._makers.get(tensor)
        if not layer or not isinstance(layer.op, Resident):
            raise indices.Unclaimed
        return layer.op

    def _mixture(self, layer: Layer, op: Mixture, index: Index) -> Value:
        x, choices, shares, *parameters = layer.inputs
        claim_if(all(at.variables <= set("bs") for at in index[:-1]) and index[-1].variables <= {"c"})
        up, down, up_bias, down_bias = [*map(self._weight, parameters), None, None][:4]
        assert up and down
        (experts, width, inner), depth, chosen = down.shape, up.shape[2], fixed(choices.shape[-1])
        claim_if(experts > 1 and not (depth | inner) % 16 and chosen <= MAX_UNROLLED)
        tokens = self._stored(self.value(x, (*index[:-1], whole("c", depth))), depth, x.dtype)
        both = [self.value(y, _at(index, x.rank - 1, n)) for y in (choices, shares) for n in range(chosen)]
        columns = math.ceil(len(both) / experts) * experts  # The kernel must span the scores.
        picked = self._picked(whole("c", columns), dict(enumerate(map(self._float, both))), DType.FLOAT32)
        routing, stage = self._stored(picked, columns, DType.FLOAT32), partial(self._matrix, Routed, experts, chosen)
        # A buffer has 128 rows at least, so each expert's start fits after the sorted entries.
        order = stage((routing,), chosen + experts // 128 + 1, DType.INT32)
        first = stage((routing, order, tokens), chosen * inner, x.dtype, up, up_bias, Gate(*op.gate))
        second = stage((routing, order, first), chosen * width, x.dtype, down, down_bias)
        reads = (index[-1]._replace(offset=index[-1].offset + n * width) for n in range(chosen))
        return self._folded("sum", [self._value("read", detail=(second, at), dtype=x.dtype) for at in reads])

    def _computed(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers[tensor]
        if isinstance(layer.op, Mixture):
            return self._mixture(layer, layer.op, index)
        if tensor in self._experts and tensor in self._inside and isinstance(layer.op, _ALONG_AN_AXIS):
            return self._in_router(tensor, layer, index)
        return super()._computed(tensor, index)
