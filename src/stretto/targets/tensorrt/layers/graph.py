"""The layer graph: what one engine computes, in terms that outlive a TensorRT release."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Call, Expr, Point, Shape
from stretto.targets.tensorrt.layers.dtypes import DType

MAX_RANK = 8
SHAPE_ARITHMETIC = ("add", "mul", "floordiv", "mod", "min", "max")
"""The size functions that an engine computes itself. The host computes the others."""


class MalformedLayer(Exception):
    """A layer breaks the rules of the graph. Unlike `Unsupported`, this is a bug."""


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Op:
    """What a layer computes. Subclasses hold its attributes and mirror TensorRT's layers."""

    def infer(self, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        """Check the inputs and describe the outputs."""
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def identity(self) -> Iterable[Any]:
        """What stands for the attributes in a graph's digest."""
        return self.attributes().values()


@dataclass(frozen=True, eq=False)
class Layer:
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origin: str
    """The name of the ATen node that this layer helps to compute."""

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Tensor], origin: str) -> "Layer":
        result = op.infer(*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        if (rank := max(tensor.rank for tensor in (*inputs, *outputs))) > MAX_RANK:
            raise Unsupported(f"it needs rank {rank}, and TensorRT's limit is {MAX_RANK}")
        layer = cls(op, tuple(inputs), outputs, origin)
        if not all(map(_bounded, layer.sizes())):
            raise Unsupported("one of its sizes has no upper bound; give it one with `torch._check`")
        return layer

    def bodies(self) -> dict[str, "Graph"]:
        """The graphs that a branch or a loop holds, by attribute."""
        return {name: value for name, value in self.op.attributes().items() if isinstance(value, Graph)}

    def sizes(self) -> Iterator[Expr]:
        """The run-time sizes among the op's attributes."""
        for attribute in self.op.attributes().values():
            if isinstance(attribute, Graph):
                yield from (size for layer in attribute.layers for size in layer.sizes())
            for item in attribute if isinstance(attribute, tuple) else (attribute,):
                if isinstance(item, Expr):
                    yield item


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[Tensor, ...]

    @property
    def dynamic(self) -> bool:
        return any(isinstance(size, Expr) for tensor in self.inputs for size in tensor.shape)

    @cached_property
    def has_control_flow(self) -> bool:
        """Whether the host may decide during a run what to launch next, which no CUDA graph can record."""
        return any(layer.bodies() for layer in self.layers)

    @cached_property
    def digest(self) -> str:
        """Equal for graphs that build to the same engine, weights and ranges included."""
        hashed = hashlib.sha256()
        numbers: dict[Tensor, int] = {}

        def describe(value: Any) -> Any:
            if isinstance(value, Tensor):
                return numbers.setdefault(value, len(numbers)), value.dtype.value, describe(value.shape)
            if isinstance(value, Expr):
                return value, [dataclasses.astuple(symbol) for symbol in sizes.symbols(value)]
            if isinstance(value, Graph):
                return value.digest
            return list(map(describe, value)) if isinstance(value, tuple) else value

        hashed.update(repr(describe(self.inputs)).encode())
        for layer in self.layers:
            parts = (
                type(layer.op).__name__,
                *layer.op.identity(),
                layer.origin,
                layer.inputs,
                layer.outputs,
            )
            hashed.update(repr(describe(parts)).encode())
        hashed.update(repr(describe(self.outputs)).encode())
        return hashed.hexdigest()

    def missing_sizes(self) -> list[Expr]:
        """Sizes that the layers need and that cannot be computed from the inputs' shapes."""
        dims = [size for tensor in self.inputs for size in tensor.shape if isinstance(size, Expr)]
        given = {*dims, *(form[0] for size in dims if (form := sizes.linear(size)))}
        missing: list[Expr] = []

        def need(size: Any) -> None:
            if not isinstance(size, Expr) or size in given:
                return
            given.add(size)
            if isinstance(size, Call) and size.function in SHAPE_ARITHMETIC and all(map(is_reachable, size.args)):
                for arg in size.args:
                    need(arg)
            else:
                missing.append(size)

        for layer in self.layers:
            for size in layer.sizes():
                need(size)
        return missing

    def verify(self) -> None:
        """Check that every tensor is made once and before its use, and that types hold."""
        defined = set(self.inputs)
        for layer in self.layers:
            if not defined.issuperset(layer.inputs) or not defined.isdisjoint(layer.outputs):
                raise MalformedLayer(f"{layer.origin}: {layer.op} is out of order")
            for body in layer.bodies().values():
                body.verify()
            inferred = Layer.of(layer.op, layer.inputs, layer.origin).outputs
            if [(t.dtype, t.shape) for t in inferred] != [(t.dtype, t.shape) for t in layer.outputs]:
                raise MalformedLayer(f"{layer.origin}: {layer.op} does not give the types it declares")
            defined.update(layer.outputs)
        if not defined.issuperset(self.outputs):
            raise MalformedLayer("no layer makes one of the outputs")

    def specialize(self, point: Point) -> "Graph":
        """The same graph with the given symbols fixed."""

        def fix(value: Any) -> Any:
            if isinstance(value, Graph):
                return value.specialize(point)
            return tuple(map(fix, value)) if isinstance(value, tuple) else sizes.substitute(value, point)

        made = {tensor: Tensor(tensor.dtype, fix(tensor.shape)) for tensor in self.inputs}
        layers = []
        for layer in self.layers:
            op = type(layer.op)(**{name: fix(value) for name, value in layer.op.attributes().items()})
            layers.append(Layer.of(op, [made[tensor] for tensor in layer.inputs], layer.origin))
            made.update(zip(layer.outputs, layers[-1].outputs, strict=True))
        inputs, outputs = (tuple(made[t] for t in side) for side in (self.inputs, self.outputs))
        return Graph(inputs, tuple(layers), outputs)


def _bounded(size: Any) -> bool:
    return all(map(math.isfinite, sizes.bounds(size)))


def is_reachable(size: Any) -> bool:
    """Whether an engine can have `size`. It computes in 64 bits, but a size from the host is a dimension, of 32."""
    largest = max(map(abs, sizes.bounds(size)))
    if isinstance(size, Call) and largest >= 2**31:
        return largest < 2**63 and size.function in SHAPE_ARITHMETIC and all(map(is_reachable, size.args))
    return bool(largest < 2**63)


def append_layer(made: list[Layer], origin: str, op: Op, *inputs: Tensor) -> Tensor:
    """The result of a new last layer."""
    made.append(Layer.of(op, inputs, origin))
    return made[-1].outputs[0]


def needed_layers(layers: Sequence[Layer], outputs: Iterable[Tensor]) -> tuple[Layer, ...]:
    """Those of `layers` that `outputs` depend on, in order."""
    wanted, kept = set(outputs), []
    for layer in reversed(layers):
        if not wanted.isdisjoint(layer.outputs):
            wanted.update(layer.inputs)
            kept.append(layer)
    return tuple(reversed(kept))
