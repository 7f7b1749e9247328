"""Reads layers as values. It works back from a tensor and an index into it, so it follows any view of any layout."""

import math
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any, TypeVar

from stretto.graph.sizes import Size, known
from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import (
    ELEMENTWISE,
    VIEWS,
    Index,
    Position,
    Unclaimed,
    claim_if,
    fixed,
    whole,
)
from stretto.targets.kernels.blocks.linears import Found
from stretto.targets.kernels.blocks.values import Attention, Count, Matrix, Output, Product, Routed, Stored, Value, walk
from stretto.targets.kernels.blocks.weights import as_tensor
from stretto.targets.kernels.blocks.writing import FORMULAS
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, HALVES, INTEGERS, DType
from stretto.targets.tensorrt.layers.graph import Layer, Tensor

MAX_SUMMED, MAX_HEAD_SIZE, MAX_PIECES = 1 << 14, 256, 8
_ALONG_ROWS = (*ELEMENTWISE, *VIEWS, layers.Normalize, layers.Reduce)
Kind = TypeVar("Kind", Stored, Count, Product, Attention, Routed)


def softmax_before(layer: Layer, makers: Mapping[Tensor, Layer], floats: Collection[DType] = HALVES) -> Layer | None:
    """If the layer is the product that ends an attention, the softmax that gives its weights."""
    if layer.op != layers.MatMul() or layer.inputs[0].dtype not in floats:
        return None
    maker = makers.get(layer.inputs[0])
    while maker and isinstance(maker.op, layers.Cast | layers.Reshape):
        maker = makers.get(maker.inputs[0])
    return maker if maker and maker.op == layers.Softmax(maker.outputs[0].rank - 1) else None


def _moves_last_axis(layer: Layer) -> bool:
    """Reading through such a view would take one element from each line of memory."""
    return isinstance(layer.op, layers.Transpose) and layer.op.order[-1] != len(layer.op.order) - 1


def is_addressable(index: Index) -> bool:
    """Whether it holds for a tensor that has room for a bucket's largest sizes."""
    return all(type(size) is int for at in index for size in (at.offset, *(step for _, step in at.terms)))


def _embedded(makers: Mapping[Tensor, Layer], inside: Collection[Tensor]) -> set[Tensor]:
    """Rows of tables, and their sums and norms. The stack computes those itself, so that it can skip their padding."""
    found: set[Tensor] = set()
    for tensor, layer in makers.items():
        if layer.op == layers.Gather(0):
            table = makers.get(layer.inputs[0])
            is_new = table and isinstance(table.op, layers.Constant) and len(table.op.shape) == 2
        else:
            is_new = isinstance(layer.op, _ALONG_ROWS) and not found.isdisjoint(layer.inputs)
        found.update([tensor] if is_new and tensor not in inside and tensor.dtype in FLOATS else [])
    return found


class Reader:
    floats: Collection[DType] = HALVES
    """What the operands of attention may be."""
    not_in_scores: Collection[str] = ("read", "row_sum", "lookup", "count", "later")

    def __init__(
        self, makers: Mapping[Tensor, Layer], linears: Mapping[Tensor, Found], inside: Collection[Tensor], length: Size
    ) -> None:
        """Tensors that are not `inside` are computed before the stack. Each sequence has `length` tokens."""
        self._makers, self._linears, self._inside, self._length = makers, linears, inside, length
        self._place = whole("s", length)
        self._embedded = _embedded(makers, inside)
        self._values: dict[tuple[Tensor, Index], Value | None] = {}
        self._made: dict[object, Any] = {}
        self.matrices: list[Matrix | Output] = []
        self.whole: dict[Tensor, indices.Layout] = {}
        """The tensors that have been read in full, with a row for each token."""

    def _value(self, function: str, *args: Value, detail: Any = None, dtype: str = DType.FLOAT32) -> Value:
        if (key := (function, args, detail, dtype)) not in self._made:
            self._made[key] = Value(*key)
            _ = self._made[key].is_given  # Worked out now, it needs no deep recursion.
        return self._made[key]  # type: ignore[no-any-return]

    def _matrix(self, kind: type[Kind], *fields: Any) -> Kind:
        if (key := (kind, fields)) not in self._made:
            self._made[key] = kind(*fields)
            self.matrices.append(self._made[key])
        return self._made[key]  # type: ignore[no-any-return]

    def _number(self, number: float) -> Value:
        return self._value("number", detail=float(number))

    def _key(self, count: Size) -> Position:
        """For an attention with so many keys."""
        claim_if(count == self._length)
        return whole("t", count)

    def value(self, tensor: Tensor, index: Index) -> Value:
        """Raises `Unclaimed` if no kernel can compute it."""
        if (key := (tensor, index)) not in self._values:
            self._values[key] = None
            self._values[key] = self._computed(tensor, index) if tensor in self._inside else self._given(tensor, index)
        if (found := self._values[key]) is None:
            raise Unclaimed
        return found

    def _is_spread(self, tensor: Tensor) -> bool:
        """Whether it only spreads smaller tensors, as a mask does, so that reading those is cheaper."""
        layer = self._makers.get(tensor)
        if layer and isinstance(layer.op, VIEWS):
            return 0 in getattr(layer.op, "stride", ()) or self._is_spread(layer.inputs[0])
        if not layer or not isinstance(layer.op, ELEMENTWISE):
            return False
        return all(x.shape != tensor.shape or self._is_spread(x) for x in layer.inputs)

    def _given(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers.get(tensor)
        if layer and isinstance(layer.op, layers.Constant):
            if tensor.dtype in FLOATS and math.prod(layer.op.shape) == 1:
                return self._number(as_tensor(layer.op).item())
            claim_if(is_addressable(index))
            return self._value("outside", detail=(layer.op, index), dtype=tensor.dtype)
        is_embedded = tensor in self._embedded and all("t" not in at.variables for at in index)
        is_view = layer and isinstance(layer.op, VIEWS)
        if layer and not _moves_last_axis(layer) and (is_view or is_embedded or self._is_spread(tensor)):
            try:
                return self._computed(tensor, index)
            except Unclaimed:
                pass
        claim_if(is_addressable(index))
        return self._value("outside", detail=(tensor, index), dtype=tensor.dtype)

    def _operands(self, layer: Layer, index: Index) -> list[Value]:
        return [self.value(x, indices.broadcast(index, layer.outputs[0].shape, x.shape)) for x in layer.inputs]

    def _computed(self, tensor: Tensor, index: Index) -> Value:
        layer = self._makers[tensor]
        if tensor in self._linears:
            return self._product(self._linears[tensor], index)
        match layer.op:
            case layers.Reshape() | layers.Transpose() | layers.Slice():
                return self.value(layer.inputs[0], indices.viewed(layer, index))
            case layers.Concat(axis):
                return self._joined(layer, axis, index)
            case layers.Reduce("sum" | "avg") as op:
                return self._reduced(layer.inputs[0], op, index)
            case layers.Normalize() as op:
                return self._normalized(layer, op, index)
            case layers.Gather() if tensor in self._embedded:
                return self._looked_up(layer, index)
            case layers.HideLater():
                claim_if(index[-2:] == (self._place, self._key(tensor.shape[-1])))
                return self._value("later", *self._operands(layer, index))
            case layers.MatMul() | layers.WideMatMul():
                softmax = softmax_before(layer, self._makers, self.floats)
                return self._attention(layer, softmax, index) if softmax else self._scores(layer, index)
        claim_if(isinstance(layer.op, ELEMENTWISE))
        value = self._elementwise(layer, self._operands(layer, index))
        if tensor.dtype in HALVES and value.function == "sum" and any("t" in at.variables for at in index):
            return self._value("cast", value, dtype=tensor.dtype)  # In a half type, a mask swallows the score.
        return value

    def _looked_up(self, layer: Layer, index: Index) -> Value:
        claim_if(index[-1].terms and index[-1].variables == {"c"})
        claim_if(all("c" not in at.variables for at in index[:-1]))
        detail, row = (self._makers[layer.inputs[0]].op, index[-1]), self.value(layer.inputs[1], index[:-1])
        return self._value("lookup", row, detail=detail, dtype=layer.outputs[0].dtype)

    def _elementwise(self, layer: Layer, args: list[Value]) -> Value:
        op, source, dtype = layer.op, layer.inputs[0].dtype, layer.outputs[0].dtype
        claim_if(dtype not in INTEGERS)
        if isinstance(op, layers.Cast):
            return args[0] if source in FLOATS and dtype == DType.FLOAT32 else self._value("cast", *args, dtype=dtype)
        claim_if(source not in INTEGERS)
        name = getattr(op, "function", "select")
        if name == "log" and args[0].function == "cast" and args[0].args[0].dtype == DType.BOOL:
            return self._value("select", args[0].args[0], self._number(0), self._number(-math.inf), dtype=dtype)
        if name == "isinf" and source in HALVES:
            args = [self._value("cast", *args, dtype=source)]
        if name in ("min", "max"):  # The NaN that is kept is that of the first operand.
            args = args[::-1] if dtype in HALVES else args
        if isinstance(op, layers.Activation) and name in ("clip", "leaky_relu"):
            args += [self._number(op.alpha), self._number(op.beta)]
        claim_if(name in FORMULAS)
        return self._value(name, *args, dtype=dtype)

    def _joined(self, layer: Layer, axis: int, index: Index) -> Value:
        """Cut into equal pieces, each of which is read at a position that is valid in all of them."""
        piece = math.gcd(*(fixed(x.shape[axis]) for x in layer.inputs))
        claim_if(piece and index[axis].variables <= {"c"})
        pieces = [(x, start) for x in layer.inputs for start in range(0, fixed(x.shape[axis]), piece)]
        which, within = indices.unflattened(index[axis], (len(pieces), piece))
        claim_if(len(numbers := range(fixed(which.offset), fixed(which.largest) + 1)) <= MAX_PIECES)

        def read(number: int) -> Value:
            x, start = pieces[number]
            return self.value(x, (*index[:axis], within._replace(offset=within.offset + start), *index[axis + 1 :]))

        return self._picked(which, {number: read(number) for number in numbers}, layer.outputs[0].dtype)

    def _picked(self, at: Position, values: Mapping[int, Value], dtype: str) -> Value:
        """The value for the number that the position has."""

        def pick(other: Value, number: int) -> Value:
            chosen = self._value("is", detail=(at, number), dtype=DType.BOOL)
            return self._value("select", chosen, values[number], other, dtype=dtype)

        first, *rest = values
        return reduce(pick, rest, values[first])

    def _along(self, x: Tensor, axes: Collection[int], index: Index) -> tuple[Value, int]:
        """`x`, with the lowest digit of the column running over `axes`; and how many elements those have."""
        shape = [fixed(x.shape[axis]) for axis in sorted(axes)]
        count, running = math.prod(shape), iter(indices.columns(shape))
        others = [digit for axis, at in enumerate(index) if axis not in axes for digit, _ in at.terms]
        claim_if(x.dtype in FLOATS and 1 < count <= MAX_SUMMED)
        claim_if(all(digit.variable in "bs" or (digit.variable == "c" and digit.unit % count == 0) for digit in others))
        return self.value(x, tuple(next(running) if axis in axes else at for axis, at in enumerate(index))), count

    def _mean(self, value: Value, count: int) -> Value:
        return self._value("prod", self._value("row_sum", value, detail=count), self._number(1 / count))

    def _reduced(self, x: Tensor, op: layers.Reduce, index: Index) -> Value:
        if len(op.axes) == x.rank and op.function == "sum":
            claim_if(x in self.whole)
            value = self.value(x, self.whole[x].elements)
            claim_if(value.function == "cast" and value.args[0].dtype == DType.BOOL)
            return self._value("count", detail=(self._matrix(Count, value, self.whole[x].width),))
        kept = iter(index)
        full = index if op.keep else tuple(Position() if axis in op.axes else next(kept) for axis in range(x.rank))
        value, count = self._along(x, op.axes, full)
        return self._mean(value, count) if op.function == "avg" else self._value("row_sum", value, detail=count)

    def _normalized(self, layer: Layer, op: layers.Normalize, index: Index) -> Value:
        (row, count), (x, scale, bias) = self._along(layer.inputs[0], op.axes, index), self._operands(layer, index)
        mean = self._mean(row, count)
        centred = self._value("sub", row, mean)
        variance = self._mean(self._value("prod", centred, centred), count)
        inverse = self._value("recip", self._value("sqrt", self._value("sum", variance, self._number(op.epsilon))))
        scaled = self._value("prod", self._value("prod", self._value("sub", x, mean), inverse), scale)
        return self._value("sum", scaled, bias, dtype=layer.outputs[0].dtype)

    def _stored(self, value: Value, width: int, dtype: str) -> Stored:
        return self._matrix(Stored, value if value.dtype == dtype else self._value("cast", value, dtype=dtype), width)

    def _product(self, found: Found, index: Index) -> Value:
        (x, weight), shape, weights = found.layer.inputs, found.layer.outputs[0].shape, found.weights
        own = [axis == x.rank - 1 or (axis < x.rank - 2 and weight.shape[axis] != 1) for axis in range(x.rank)]
        claim_if(all(at.variables <= set("c" if mine else "bs") for at, mine in zip(index, own, strict=True)))
        depth, tokens = fixed(x.shape[-1]), [Position() if mine else at for at, mine in zip(index, own, strict=True)]
        value = self.value(x, (*tokens[:-1], whole("c", depth)))
        if weights.eight_bits:
            value = self._value("prod", value, self._number(1 / weights.input_scale))
        product = self._matrix(Product, self._stored(value, depth, weights.eight_bits or x.dtype), weights, x.dtype)
        steps = [(1 if axis == x.rank - 1 else shape[-1]) * mine for axis, mine in enumerate(own)]
        return self._value("read", detail=(product, indices.weighted(index, steps, found.first_column)), dtype=x.dtype)

    def _source(self, tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
        """An operand of attention before any view, and before any cast to float32, as its sums are that anyway."""
        while tensor in self._inside:
            layer = self._makers[tensor]
            if layer.op != layers.Cast(DType.FLOAT32) and not isinstance(layer.op, VIEWS):
                break
            tensor, index = layer.inputs[0], indices.viewed(layer, index) if isinstance(layer.op, VIEWS) else index
        claim_if(tensor.dtype in self.floats)
        return tensor, index

    def _in_memory(self, tensor: Tensor, index: Index) -> Value:
        """A plain read. What is stored for it is the tensor before any view, which may repeat its heads."""
        tensor, index = self._source(tensor, index)
        layout = indices.as_matrix(index, tensor.shape)
        if self.value(tensor, layout.elements).function == "read":
            return self.value(tensor, index)
        stored = self._stored(self.value(tensor, layout.elements), layout.width, tensor.dtype)
        return self._value("read", detail=(stored, layout.column), dtype=tensor.dtype)

    def _for_keys(self, tensor: Tensor, index: Index) -> Value:
        """Where attention finds its keys or its values."""
        return self._in_memory(tensor, index)

    def _heads(self, x: Tensor, shape: tuple[Size, ...], index: Index, transposed: bool = False) -> Index:
        """The index into attention's queries, keys or values, for the result's element at `index`."""
        length, size = x.shape[-2:][:: -1 if transposed else 1]
        last = (whole("s", length), whole("c", fixed(size)))[:: -1 if transposed else 1]
        return (*indices.broadcast(index[:-2], shape[:-2], x.shape[:-2]), *last)

    def _scores(self, layer: Layer, index: Index) -> Value:
        (q, k), shape = layer.inputs, layer.outputs[0].shape
        claim_if(index[-2:] == (self._place, self._key(shape[-1])) and index[-1].terms and shape[-2] == self._length)
        queries = self.value(*(source := self._source(q, self._heads(q, shape, index))))
        if any(value.function == "row_sum" for value in walk([queries])):
            queries = self._in_memory(*source)
        keys = self._for_keys(k, self._heads(k, shape, index, transposed=layer.op == layers.MatMul()))
        return self._value("scores", detail=(queries, keys, q.shape[-1]))

    def _attention(self, layer: Layer, softmax: Layer, index: Index) -> Value:
        (weights, v), result = layer.inputs, layer.outputs[0]
        size, layout = fixed(result.shape[-1]), indices.as_matrix(index, result.shape)
        claim_if(layout.elements[-2:] == (self._place, whole("c", size)) and size % 8 == 0 and size <= MAX_HEAD_SIZE)
        key = self._key(count := weights.shape[-1])
        claim_if(weights.shape == (*result.shape[:-2], self._length, count) and known(count >= 1))
        at = indices.reshaped((*layout.elements[:-1], key), weights.shape, softmax.inputs[0].shape)
        claim_if(at[-1] == key and softmax.inputs[0].shape[-1] == count)
        scores = self.value(softmax.inputs[0], at)
        causal = scores.function == "later"
        scores = scores.args[0] if causal else scores
        terms = walk([scores], lambda value: value.function in ("read", "row_sum"))
        special = [value for value in terms if value.function in (*self.not_in_scores, "scores")]
        claim_if([value.function for value in special] == ["scores"] and special[0].detail[2] == size)
        values = self._for_keys(v, self._heads(v, result.shape, layout.elements))
        claim_if(special[0].detail[0].dtype == special[0].detail[1].dtype == result.dtype)
        fields = *special[0].detail[:2], values, scores, causal, size, layout.width, result.dtype
        return self._value("read", detail=(self._matrix(Attention, *fields), layout.column), dtype=result.dtype)
