"""Writes the static twin of a layer graph, and keeps track of where the true elements of each tensor lie."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Call, Expr, Point, Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, MalformedLayer, Op, Tensor, needed_layers
from stretto.targets.tensorrt.padding.attention import EarlyMasks, early_masks
from stretto.targets.tensorrt.padding.capacity import capacity, extremes, settled

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[type[Op], Callable[..., Any]] = {}
_OPERATIONS = {"add": "sum", "mul": "prod", "floordiv": "floor_div", "mod": "mod", "min": "min", "max": "max"}
_MAX_LISTED = 1 << 14
"""Up to this many, positions are a constant. TensorRT would share a computed range with `HideLater`, which then
leaves attention's kernel."""


def pads(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    """Register `rule(padder, op, *inputs)`, which takes and gives `Padded` tensors."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


class NoRule(Exception):
    """A layer cannot be padded along these sizes."""

    def __init__(self, reason: str, along: Shape, layer: Layer | None = None) -> None:
        super().__init__(reason)
        self.symbols = sorted({symbol.name for symbol in sizes.symbols(along)})
        self.layer = layer


@dataclass(frozen=True)
class Factor:
    """`size` true positions, followed by padding up to the size's capacity."""

    size: Size
    fill: float | str | None = None
    """What that padding is known to hold wherever an element's other positions are true ones."""

    @property
    def padded(self) -> bool:
        return isinstance(self.size, Expr)


Axis: TypeAlias = tuple[Factor, ...]
"""An axis that was merged from several has a factor for each, outermost first, and so has padding in its middle."""


def axis_of(*factors: Factor) -> Axis:
    """A fixed factor joins the one before it, as it moves no padding into the middle."""
    joined: list[Factor] = []
    for factor in factors:
        if joined and not factor.padded:
            joined[-1] = replace(joined[-1], size=joined[-1].size * factor.size)
        elif factor.size != 1:
            joined.append(factor)
    return tuple(joined) or (Factor(1),)


def lengths(axis: Axis) -> Shape:
    return tuple(factor.size for factor in axis)


def room(axis: Axis) -> int:
    return math.prod(map(capacity, lengths(axis)))


def is_padded(axis: Axis) -> bool:
    return any(factor.padded for factor in axis)


def unknown(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The same axes, with anything in their padding."""
    return tuple(tuple(Factor(factor.size) for factor in axis) for axis in axes)


@dataclass(frozen=True)
class Padded:
    tensor: Tensor
    axes: tuple[Axis, ...]

    def with_axis(self, tensor: Tensor, index: int, *axes: Axis) -> "Padded":
        return Padded(tensor, (*self.axes[:index], *axes, *self.axes[index + 1 :]))


class Padder:
    """`vector` is the tensor that holds the true sizes, and `places` says where each is in it."""

    def __init__(self, bucket: Point, places: Mapping[Size, int], vector: Tensor) -> None:
        self.bucket, self.places, self.vector = bucket, places, vector
        self.layers: list[Layer] = []
        self.layer: Layer | None = None
        """The layer of the dynamic graph that is being padded."""
        self.early = EarlyMasks({}, set())
        self._made: dict[Any, tuple[Tensor, ...]] = {}

    def size(self, size: Size) -> Size:
        return settled(sizes.substitute(size, self.bucket))

    def shape(self, shape: Shape) -> Shape:
        return tuple(map(self.size, shape))

    @property
    def result(self) -> Shape:
        """The true shape of the current layer's first result."""
        assert self.layer
        return self.shape(self.layer.outputs[0].shape)

    def given(self, tensor: Tensor) -> Padded:
        """An input, whose true elements lie at the front of each axis."""
        shape = self.shape(tensor.shape)
        return Padded(Tensor(tensor.dtype, tuple(map(capacity, shape))), tuple((Factor(size),) for size in shape))

    def run(self, graph: Graph, inputs: Sequence[Padded]) -> list[Padded]:
        """The graph's outputs, laid out as inputs are."""
        self.early = early_masks(graph)
        values = {tensor: self._masked_early(tensor, x) for tensor, x in zip(graph.inputs, inputs, strict=True)}
        for layer in graph.layers:
            self.layer = layer
            results = self._pad(layer, [values[tensor] for tensor in layer.inputs])
            values |= {tensor: self._masked_early(tensor, x) for tensor, x in zip(layer.outputs, results, strict=True)}
        return [self.as_shape(values[tensor], self.shape(tensor.shape)) for tensor in graph.outputs]

    def _pad(self, layer: Layer, inputs: list[Padded]) -> Sequence[Padded]:
        fixed = not list(layer.sizes())
        if fixed and not any(isinstance(size, Expr) for tensor in layer.inputs for size in tensor.shape):
            made = self.emit_all(layer.op, *(x.tensor for x in inputs))
            return [Padded(tensor, tuple((Factor(size),) for size in tensor.shape)) for tensor in made]
        try:
            results = RULES[type(layer.op)](self, layer.op, *inputs)
        except NoRule as refusal:
            refusal.layer = refusal.layer or layer
            raise
        except (Unsupported, MalformedLayer) as error:
            along = (*layer.sizes(), *(size for tensor in layer.inputs for size in tensor.shape))
            raise NoRule(f"it cannot take the padded shapes: {error}", along, layer) from error
        return [results] if isinstance(results, Padded) else results

    def _masked_early(self, tensor: Tensor, x: Padded) -> Padded:
        if tensor not in self.early.lengths:
            return x
        length = self.size(self.early.lengths[tensor])
        return self.masked(x, [index for index, axis in enumerate(x.axes) if lengths(axis) == (length,)][-1:], 0)

    def graph(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Graph:
        return Graph(tuple(inputs), needed_layers(self.layers, outputs), tuple(outputs))

    def emit_all(self, op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        if (op, inputs) not in self._made:
            self.layers.append(Layer.of(op, inputs, self.layer.origin if self.layer else "inputs"))
            self._made[op, inputs] = self.layers[-1].outputs
        return self._made[op, inputs]

    def emit(self, op: Op, *inputs: Tensor) -> Tensor:
        return self.emit_all(op, *inputs)[0]

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.emit(layers.Reshape(shape), x)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return x if x.dtype == dtype else self.emit(layers.Cast(dtype), x)

    def constant(self, values: Any, dtype: DType, rank: int = 0) -> Tensor:
        array = np.array(values, "float32" if dtype == DType.BFLOAT16 else dtype.value, ndmin=rank)
        if dtype == DType.BFLOAT16:  # Neutral values need no rounding.
            array = np.asarray(array.view(np.uint32) >> 16, np.uint16)
        if (key := (dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = self.emit_all(layers.Constant(dtype, array.shape, array.reshape(-1).view(np.uint8)))
        return self._made[key][0]

    def positions(self, length: int, dtype: DType = DType.INT32) -> Tensor:
        if length <= _MAX_LISTED:
            return self.constant(np.arange(length), dtype)
        return self.cast(self.emit(layers.Iota(length)), dtype)

    def number(self, size: "Size | Tensor", dtype: DType = DType.INT32) -> Tensor:
        """A true size, as a vector of one element."""
        if isinstance(size, Tensor):
            return size
        if not isinstance(size, Expr):
            return self.constant([size], dtype)
        if size in self.places:
            return self.cast(self.emit(layers.Slice((self.places[size],), (1,), (1,)), self.vector), dtype)
        if not isinstance(size, Call) or size.function not in _OPERATIONS:
            raise NoRule(f"an engine cannot compute {size}", (size,))
        return self.cast(
            self.compute(_OPERATIONS[size.function], *(self.number(x, DType.INT64) for x in size.args)), dtype
        )

    def compute(self, function: str, *operands: "Size | Tensor") -> Tensor:
        """Arithmetic on vectors of positions, and on sizes."""
        vectors = [self.number(operand) for operand in operands]
        if function == "mod":
            return self.compute(
                "sub", vectors[0], self.compute("prod", self.compute("floor_div", *vectors), vectors[1])
            )
        return reduce(lambda a, b: self.emit(layers.Binary(function), a, b), vectors)

    def along(self, vector: Tensor, index: int, rank: int) -> Tensor:
        return self.reshaped(vector, layers.replaced((1,) * rank, index, *vector.shape))

    def _digits(self, position: Tensor, radices: Shape) -> list[Tensor]:
        """A position along a merged axis, as one along each factor."""
        digits = []
        for radix in (sizes.maximum(size, 1) for size in reversed(radices[1:])):
            digits.append(self.compute("mod", position, radix))
            position = self.compute("floor_div", position, radix)
        return [position, *reversed(digits)]

    def _position(self, digits: Sequence[Tensor], radices: Shape) -> Tensor:
        position = digits[0]
        for digit, radix in zip(digits[1:], radices[1:], strict=True):
            position = self.compute("sum", self.compute("prod", position, radix), digit)
        return position

    def true_places(self, axes: Mapping[int, Axis], rank: int) -> Tensor:
        """Where a tensor of that rank is not padding along the given axes, at least one of which has some."""
        tests = []
        for index, axis in axes.items():
            digits = self._digits(self.positions(room(axis)), tuple(map(capacity, lengths(axis))))
            pairs = zip(digits, axis, strict=True)
            tests += [
                self.along(self.compute("less", d, factor.size), index, rank) for d, factor in pairs if factor.padded
            ]
        return self.compute("and", *tests)

    def masked(self, x: Padded, indices: Iterable[int], value: float | Tensor) -> Padded:
        """`x` with `value` in the padding of the given axes."""
        axes = {index: x.axes[index] for index in indices if is_padded(x.axes[index])}
        fills = [factor.fill for axis in axes.values() for factor in axis if factor.padded]
        if not fills or fills == [value]:
            return x
        rank = x.tensor.rank
        known = None if isinstance(value, Tensor) else value
        filler = (
            self.reshaped(value, (1,) * rank)
            if isinstance(value, Tensor)
            else self.constant(value, x.tensor.dtype, rank)
        )
        tensor = self.emit(layers.Select(), self.true_places(axes, rank), x.tensor, filler)
        filled = {
            index: tuple(Factor(f.size, known if f.padded else None) for f in axis) for index, axis in axes.items()
        }
        return Padded(tensor, tuple(filled.get(index, axis) for index, axis in enumerate(x.axes)))

    def fitted(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        """`x`, cut or lengthened at the end of each axis."""
        if x.shape == (shape := tuple(shape)):
            return x
        window = layers.Slice((0,) * x.rank, shape, (1,) * x.rank)
        if all(wanted <= size for wanted, size in zip(shape, x.shape, strict=True)):
            return self.emit(window, x)
        return self.emit(replace(window, mode="fill"), x, self.constant(0, x.dtype))

    def placed(self, x: Tensor, axes: Sequence[Axis]) -> Padded:
        """A layer's result, with the room that its true sizes call for."""
        return Padded(self.fitted(x, list(map(room, axes))), tuple(axes))

    def gathered(self, x: Padded, index: int, positions: Tensor, axis: Axis) -> Padded:
        """Reads the given places of an axis. Those for the new axis's padding may be anything."""
        if not room(x.axes[index]) or not room(axis):
            return self.placed(x.tensor, x.with_axis(x.tensor, index, *unknown([axis])).axes)
        safe = self.compute("min", self.compute("max", positions, 0), room(x.axes[index]) - 1)
        return x.with_axis(self.emit(layers.Gather(index), x.tensor, safe), index, *unknown([axis]))

    def as_axis(self, x: Padded, index: int, wanted: Axis) -> Padded:
        """`x` with the true elements of one axis where `wanted` has them. If there is just one, it is repeated."""
        old, new = lengths(x.axes[index]), lengths(wanted)
        if old == new:
            return x
        size = math.prod(old)
        repeats = extremes(size)[0] <= 1 and extremes(size - math.prod(new)) != (0, 0)
        if len(old) == len(new) == 1 and not repeats:
            return self.placed(x.tensor, x.with_axis(x.tensor, index, *unknown([wanted])).axes)
        position = self._position(self._digits(self.positions(room(wanted)), tuple(map(capacity, new))), new)
        position = self.compute("min", position, size - 1) if repeats else position
        return self.gathered(x, index, self._position(self._digits(position, old), tuple(map(capacity, old))), wanted)

    def compact(self, x: Padded, indices: Iterable[int]) -> Padded:
        """`x` with the true elements at the front of the given axes."""
        for index in indices:
            x = self.as_axis(x, index, (Factor(math.prod(lengths(x.axes[index]))),))
        return x

    def as_shape(self, x: Padded, shape: Shape) -> Padded:
        for index, size in enumerate(shape):
            x = self.as_axis(x, index, (Factor(size),))
        return x

    def aligned(self, operands: Sequence[Padded], shape: Mapping[int, Size]) -> tuple[list[Padded], dict[int, Axis]]:
        """Operands that agree, or broadcast, on where the true elements of the given axes lie; and those axes."""
        operands, axes = list(operands), {}
        largest_first = sorted(operands, key=lambda x: -math.prod(map(room, x.axes)))
        for index, size in shape.items():
            fitting = (x.axes[index] for x in largest_first if math.prod(lengths(x.axes[index])) == size)
            (axes[index],) = unknown([next(fitting, (Factor(size),))])
            operands = [x if lengths(x.axes[index]) == (1,) else self.as_axis(x, index, axes[index]) for x in operands]
        return operands, axes
