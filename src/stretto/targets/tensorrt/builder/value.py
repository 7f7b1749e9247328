"""`Value`, a tensor inside an engine, whose operators follow PyTorch's rules."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, TypeAlias

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Call, Expr, Shape, Size, Symbol
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor, is_reachable

Operand: TypeAlias = "Value | float | Expr"

NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16)
"""TensorRT does no arithmetic on these, so engines carry them as int32 and wrap each result."""
HALVES = (torch.float16, torch.bfloat16)
CARRIED = {getattr(torch, dtype): dtype for dtype in DType} | dict.fromkeys(NARROW_INTEGERS, DType.INT32)
_SHARED_CONSTANT_BYTES = 4096
_FOLDED_ELEMENTS = 4096


def carried(dtype: torch.dtype) -> DType:
    if dtype not in CARRIED:
        raise Unsupported(f"TensorRT has no {str(dtype).removeprefix('torch.')}")
    return CARRIED[dtype]


class Builder:
    """Collects layers, writing each distinct one once. That of a branch or a loop has an `outer` one."""

    def __init__(self, outer: "Builder | None" = None) -> None:
        self.layers: list[Layer] = []
        self.origin: str = outer.origin if outer else ""
        self.numbers: dict[Symbol, Value] = dict(outer.numbers) if outer else {}
        """For each number that the model reads out of a tensor, that tensor at rank 0."""
        self.borrowed: list[layers.Constant] = outer.borrowed if outer else []
        """Constants that may lie in the model's own memory. Copying them before the build would add to its peak."""
        self._outer = outer
        self._made: dict[Any, Layer] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _BUILDER.set(self)
        try:
            yield
        finally:
            _BUILDER.reset(token)

    def has(self, op: Op, inputs: tuple[Tensor, ...]) -> bool:
        return (op, inputs) in self._made

    def add(self, op: Op, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._outer and isinstance(op, layers.Constant):  # A value keeps its layer, and may outlive a body.
            return self._outer.add(op, inputs)
        key: Any = (op, inputs)
        if isinstance(op, layers.Constant) and op.data.size <= _SHARED_CONSTANT_BYTES:
            key = (op.dtype, op.shape, op.data.tobytes())
        if key not in self._made:
            self._made[key] = Layer.of(op, inputs, self.origin)
            self.layers.append(self._made[key])
        return self._made[key].outputs


_BUILDER: ContextVar[Builder] = ContextVar("builder")
active_builder = _BUILDER.get


def emit_all(op: Op, *inputs: "Value") -> list["Value"]:
    if inputs and all(x.data is not None for x in inputs):
        # TensorRT folds small constants too, but dies on some (`CONSTANT_DIVISION`).
        tensors = tuple(Tensor(carried(x.dtype), x.shape) for x in inputs)
        layer = Layer.of(op, tensors, "")
        if not list(layer.sizes()) and math.prod(layer.outputs[0].shape) <= _FOLDED_ELEMENTS:
            data = [x.data.to("cpu", x.dtype) for x in inputs if x.data is not None]
            return [Value(result) for result in reference.evaluate(Graph(tensors, (layer,), layer.outputs), data, {})]
    return [Value(tensor) for tensor in _BUILDER.get().add(op, tuple(x.tensor for x in inputs))]


def emit(op: Op, *inputs: "Value") -> "Value":
    """Add one layer as it is, with no promotion or broadcasting."""
    return emit_all(op, *inputs)[0]


class Value:
    """`data` holds a constant's elements, and becomes a layer only if something reads it.

    `==` compares identity; use `equal` for elements.
    """

    def __init__(self, source: Tensor | torch.Tensor) -> None:
        self._tensor = source if isinstance(source, Tensor) else None
        self.data = source if isinstance(source, torch.Tensor) else None
        kind = source.dtype if isinstance(source, Tensor) else carried(source.dtype)
        self.dtype: torch.dtype = getattr(torch, kind)
        self.shape: Shape = tuple(source.shape)

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            assert self.data is not None
            held = self.data.detach()
            plain = held.is_cpu and held.dtype == self.dtype and held.is_contiguous() and not held.is_neg()
            if not (borrows := plain and held.nbytes > _SHARED_CONSTANT_BYTES):
                held = torch.empty(held.shape, dtype=self.dtype, device="cpu").copy_(held)
            constant = layers.Constant(
                carried(self.dtype), tuple(held.shape), held.reshape(-1).view(torch.uint8).numpy()
            )
            active_builder().borrowed += [constant] * borrows
            self._tensor = emit(constant).tensor
        return self._tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        """`dim`, counted from the front."""
        return dim % max(self.rank, 1)

    def to(self, dtype: torch.dtype) -> "Value":
        target = getattr(torch, carried(dtype))
        if self.data is not None:
            return self if dtype == self.dtype else Value(self.data.to(dtype).to(target))
        x = self if target == self.dtype else emit(layers.Cast(carried(dtype)), self)
        if dtype in NARROW_INTEGERS:
            low, span = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
            x = x - binary("floor_div", x - low if low else x, span) * span
        return x

    def widened(self) -> "Value":
        """In float32, as PyTorch computes inside an op on halves, and for a float result."""
        return self.to(torch.float32)

    def floating(self) -> "Value":
        return self if self.dtype.is_floating_point else self.widened()

    def reshape(self, *shape: Size) -> "Value":
        """One size may be -1."""
        if -1 in shape:
            rest = math.prod(size for size in shape if size != -1)
            shape = tuple(self.numel // sizes.maximum(rest, 1) if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        if self.data is not None and not any(isinstance(size, Expr) for size in shape):
            return Value(self.data.reshape(sizes.evaluate_shape(shape, {})))
        return emit(layers.Reshape(shape), self)

    def ranked(self, rank: int) -> "Value":
        """With leading axes of size 1 added up to `rank`."""
        return self.reshape(*[1] * (rank - self.rank), *self.shape)

    def unsqueeze(self, dim: int) -> "Value":
        axis = dim % (self.rank + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *dims: int) -> "Value":
        order = tuple(map(self.axis, dims))
        if order == tuple(range(self.rank)):
            return self
        return emit(layers.Transpose(order), self) if self.data is None else Value(self.data.permute(order))

    def transpose(self, first: int, second: int) -> "Value":
        swapped = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute(*(swapped.get(axis, axis) for axis in range(self.rank)))

    def __add__(self, other: Operand) -> "Value":
        return binary("sum", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return binary("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return binary("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return binary("prod", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Operand) -> "Value":
        return true_divide(self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return true_divide(other, self)

    def __neg__(self) -> "Value":
        return emit(layers.Unary("neg"), self)

    def __abs__(self) -> "Value":
        return emit(layers.Unary("abs"), self)

    def __invert__(self) -> "Value":
        return emit(layers.Unary("not"), self)

    def __and__(self, other: Operand) -> "Value":
        return binary("and", self, other)

    def __or__(self, other: Operand) -> "Value":
        return binary("or", self, other)

    def __xor__(self, other: Operand) -> "Value":
        return binary("xor", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return binary("greater", self, other)

    def __lt__(self, other: Operand) -> "Value":
        return binary("less", self, other)

    def __ge__(self, other: Operand) -> "Value":
        floats = result_type(self, other).is_floating_point  # A NaN is neither less nor not less.
        return (self > other) | equal(self, other) if floats else ~(self < other)

    def __le__(self, other: Operand) -> "Value":
        floats = result_type(self, other).is_floating_point
        return (self < other) | equal(self, other) if floats else ~(self > other)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no elements until the engine runs")


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    """A tensor, number or size as a tensor of `dtype`."""
    if isinstance(operand, Value):
        return operand.to(dtype)
    if isinstance(operand, Expr):
        return _size_value(operand).to(dtype)
    if isinstance(operand, complex):
        raise Unsupported("TensorRT has no complex numbers")
    exact = torch.float64 if isinstance(operand, float) else torch.int64
    return Value(torch.tensor(operand, dtype=exact, device="cpu").to(dtype).to(getattr(torch, carried(dtype))))


def _exact_in_engine(number: Any) -> bool:
    if isinstance(number, float):
        return torch.tensor(number, dtype=torch.float32, device="cpu").item() == number
    return sizes.kind_of(number) is not float or number in active_builder().numbers


def _size_value(size: Expr) -> Value:
    numbers, kind = active_builder().numbers, sizes.kind_of(size)
    if isinstance(size, Symbol) and size in numbers:
        return numbers[size]
    if kind is int and numbers.keys().isdisjoint(sizes.symbols(size)) and all(map(math.isfinite, sizes.bounds(size))):
        if not is_reachable(size):
            raise Unsupported(f"it computes {size}, which grows too large for an engine; narrow the range")
        return emit(layers.SizeValue(size))
    if not isinstance(size, Call):
        raise Unsupported("it uses a number that was read out of a tensor and has no bounds")
    if kind is bool and not all(map(_exact_in_engine, size.args)):  # So the host compares, in double precision.
        return emit(layers.SizeValue(sizes.apply("where", size, 1, 0))).to(torch.bool)
    dtype = torch.float32 if kind is float else result_type(*size.args)
    args = [as_value(arg, dtype) for arg in size.args]
    if size.function == "where":
        return emit(layers.Select(), as_value(size.args[0], torch.bool), *args[1:])
    if size.function in ("floordiv", "mod") and kind is int:
        quotient = binary("floor_div", args[0], args[1])
        return quotient if size.function == "floordiv" else args[0] - quotient * args[1]
    # Python computes in double precision, so only a number straight from a tensor rounds the same here.
    if size.function in ("trunc", "floor", "ceil", "round") and isinstance(size.args[0], Symbol):
        return (args[0] if size.function == "trunc" else emit(layers.Unary(size.function), args[0])).to(torch.int64)
    names = {"add": "sum", "mul": "prod", "truediv": "div", "eq": "equal", "lt": "less"}
    if size.function in ("float", "not"):
        return ~args[0] if size.function == "not" else args[0]
    if size.function in sizes.LOGARITHMS:
        return emit(layers.Unary("log"), args[0]) * float(sizes.apply(size.function, math.e))
    if size.function not in (*names, "pow", "min", "max", "and", "or"):
        raise Unsupported(f"an engine cannot compute {size}")
    return reduce(lambda a, b: binary(names.get(size.function, size.function), a, b), args)


def result_type(*operands: Operand) -> torch.dtype:
    """PyTorch's promotion: rank-0 tensors, and then numbers, count only if of a higher kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Value):
            tiers[operand.rank == 0].append(operand.dtype)
        else:
            tiers[2].append({bool: torch.bool, int: torch.int64}.get(sizes.kind_of(operand), torch.float32))
    found = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(found, key=lambda dtype: 2 if dtype.is_floating_point else dtype != torch.bool)


def promote(*operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    """The operands at one dtype and one rank."""
    dtype = dtype or result_type(*operands)
    return same_rank([as_value(operand, dtype) for operand in operands])


def same_rank(values: Sequence[Value]) -> list[Value]:
    return [value.ranked(max(value.rank for value in values)) for value in values]


def _needs_float32(function: str, operand: Operand, dtype: torch.dtype) -> bool:
    """Whether rounding a number to a half type would change the result by more than rounding."""
    if isinstance(operand, Value) or function not in ("sum", "sub", "prod", "div"):
        return False
    if isinstance(operand, Expr):
        return True
    rounded = torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype).item()
    tolerance = torch.finfo(dtype).eps / 2 if function in ("prod", "div") else 0
    return not math.isclose(rounded, operand, rel_tol=tolerance)


def binary(function: str, a: Operand, b: Operand, dtype: torch.dtype | None = None) -> Value:
    """One of TensorRT's elementwise operations, on operands promoted as in PyTorch."""
    dtype = dtype or result_type(a, b)
    if dtype in HALVES and any(_needs_float32(function, operand, dtype) for operand in (a, b)):
        return binary(function, a, b, torch.float32).to(dtype)
    if dtype == torch.bool:
        function = {"sum": "or", "max": "or", "prod": "and", "min": "and"}.get(function, function)
        dtype = dtype if function in ("and", "or", "xor") else torch.int32
    a, b = promote(a, b, dtype=dtype)
    for fixed, other in ((a, b), (b, a)) if function in ("and", "or") and a.rank else ():
        if fixed.data is not None and fixed.data.numel() == 1 and bool(fixed.data) == (function == "or"):
            # The constant is the result, and the operation may not build (`DECIDED_LOGIC`).
            return emit(layers.Slice((0,) * a.rank, other.shape, (0,) * a.rank), fixed)
    return emit(layers.Binary(function), a, b)


def true_divide(a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    return binary("div", a, b, dtype if dtype.is_floating_point else torch.float32)


def equal(a: Operand, b: Operand) -> Value:
    return binary("equal", a, b)
