"""The kinds of layer, each with the rules that TensorRT holds it to.

There is no promotion and no rank broadcasting here. A limit of TensorRT raises `Unsupported`;
a mistake of the caller raises `MalformedLayer`. `stretto.targets.tensorrt.reference` defines what each computes.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stretto import weights
from stretto.errors import Unsupported
from stretto.graph.sizes import Expr, Shape, Size, bounds, known
from stretto.targets.tensorrt.layers.dtypes import BOOLS, FLOATS, INTEGERS, NUMBERS, DType
from stretto.targets.tensorrt.layers.graph import MalformedLayer, Op, Tensor

MAX_TOP_K = 3840
MAX_POOL_WINDOW = 100_000
EightBits = Literal["fp8", "int8"]
LARGEST: dict[EightBits, int] = {"fp8": 448, "int8": 127}


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise MalformedLayer(problem)


def common_dtype(what: str, allowed: Collection[DType], *tensors: Tensor) -> DType:
    dtype = tensors[0].dtype
    require(all(t.dtype == dtype for t in tensors), f"{what} of {[str(t.dtype) for t in tensors]}")
    if dtype not in allowed:
        raise Unsupported(f"TensorRT has no {what} for {dtype}")
    return dtype


def broadcast(*shapes: Shape) -> Shape:
    """The common shape of equally ranked ones."""
    require(len({len(shape) for shape in shapes}) == 1, f"ranks differ: {shapes}")
    result = []
    for sizes in zip(*shapes, strict=True):
        fixed = {size for size in sizes if isinstance(size, int) and size != 1}
        require(len(fixed) <= 1, f"{shapes} do not broadcast")
        result.append(fixed.pop() if fixed else next((size for size in sizes if size != 1), 1))
    return tuple(result)


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    require(0 <= axis < len(shape), f"axis {axis} of {shape}")
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@dataclass(frozen=True, eq=False)
class Constant(Op):
    dtype: DType
    shape: tuple[int, ...]
    data: np.ndarray[Any, np.dtype[np.uint8]]
    """The elements' bytes in row-major order."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"Constant({self.dtype}, {self.shape})"

    def infer(self) -> Tensor:
        return Tensor(self.dtype, self.shape)

    @cached_property
    def digest(self) -> str:
        """Its key in the table of weights."""
        return weights.digest(self.data)

    def identity(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.digest

    def own(self) -> None:
        """Hold a copy of the elements from now on, since their owner may change them."""
        object.__setattr__(self, "data", self.data.copy())


@dataclass(frozen=True)
class SizeValue(Op):
    """An integer size as a rank-0 tensor."""

    size: Size

    def infer(self) -> Tensor:
        return Tensor(DType.INT64, ())


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... `length` - 1."""

    length: Size

    def infer(self) -> Tensor:
        return Tensor(DType.INT64, (self.length,))


@dataclass(frozen=True)
class Cast(Op):
    dtype: DType

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(self.dtype, x.shape)


@dataclass(frozen=True)
class Unary(Op):
    """`function` is a member of TensorRT's `UnaryOperation`, in lower case."""

    function: str

    def infer(self, x: Tensor) -> Tensor:
        allowed = {"not": BOOLS, "abs": NUMBERS, "neg": NUMBERS, "sign": NUMBERS}
        dtype = common_dtype(self.function, allowed.get(self.function, FLOATS), x)
        return Tensor(DType.BOOL if self.function in ("isnan", "isinf") else dtype, x.shape)


@dataclass(frozen=True)
class Binary(Op):
    """`function` is a member of TensorRT's `ElementWiseOperation`, in lower case.

    Integer `div` truncates. `min` and `max` keep the NaN of only one operand: the first in float32,
    and the second in a half type.
    """

    function: str

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        # Integer `pow` goes through float, and classic TensorRT has no `equal` for bools.
        allowed = {"and": BOOLS, "or": BOOLS, "xor": BOOLS, "pow": FLOATS}
        dtype = common_dtype(self.function, allowed.get(self.function, NUMBERS), a, b)
        compares = self.function in ("equal", "greater", "less")
        return Tensor(DType.BOOL if compares else dtype, broadcast(a.shape, b.shape))


@dataclass(frozen=True)
class Activation(Op):
    """`function` is a member of TensorRT's `ActivationType`, in lower case."""

    function: str
    alpha: float = 0.0
    beta: float = 0.0

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(common_dtype(self.function, FLOATS, x), x.shape)


@dataclass(frozen=True)
class Select(Op):
    def infer(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        require(condition.dtype == DType.BOOL, "select needs a bool condition")
        shape = broadcast(condition.shape, yes.shape, no.shape)
        return Tensor(common_dtype("select", set(DType), yes, no), shape)


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape

    def infer(self, x: Tensor) -> Tensor:
        before, after = math.prod(x.shape), math.prod(self.shape)
        dynamic = isinstance(before, Expr) or isinstance(after, Expr)
        require(dynamic or before == after, f"reshape of {x.shape} to {self.shape}")
        require(not any(known(size < 0) for size in self.shape), f"reshape to {self.shape}")
        return Tensor(x.dtype, self.shape)


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]

    def infer(self, x: Tensor) -> Tensor:
        require(sorted(self.order) == list(range(x.rank)), f"transpose {self.order} of {x.shape}")
        return Tensor(x.dtype, tuple(x.shape[axis] for axis in self.order))


@dataclass(frozen=True)
class Slice(Op):
    """Reads `start + i * stride` along each axis; `mode` says what lies past the edges.

    A stride of 0 broadcasts. Mode "fill" takes its value from a second, rank-0 input.
    """

    start: Shape
    shape: Shape
    stride: Shape
    mode: Literal["strict_bounds", "fill", "clamp", "reflect", "wrap"] = "strict_bounds"

    def infer(self, x: Tensor, *fill: Tensor) -> Tensor:
        ranks = {x.rank, len(self.start), len(self.shape), len(self.stride)}
        require(len(ranks) == 1 and x.rank > 0, f"{self} of {x.shape}")
        require([t.rank for t in fill] == [0] * (self.mode == "fill"), "slice's fill value")
        return Tensor(common_dtype("slice", set(DType), x, *fill), self.shape)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *parts: Tensor) -> Tensor:
        shape = broadcast(*(replaced(part.shape, self.axis, 1) for part in parts))
        length = sum(part.shape[self.axis] for part in parts)
        return Tensor(common_dtype("concat", set(DType), *parts), replaced(shape, self.axis, length))


@dataclass(frozen=True)
class Gather(Op):
    """Replaces `axis` by the indices' axes. Every index must be in range and not negative."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require(indices.dtype in INTEGERS, "gather needs integer indices")
        return Tensor(x.dtype, replaced(x.shape, self.axis, *indices.shape))


@dataclass(frozen=True)
class GatherElements(Op):
    """As `torch.gather`, where the indices have the data's sizes on all other axes."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require(indices.dtype in INTEGERS and indices.rank == x.rank > self.axis, "gather's indices")
        return Tensor(x.dtype, indices.shape)


@dataclass(frozen=True)
class ScatterElements(Op):
    """As `torch.scatter`, with no more updates than places. Of several writes to one place, any may win."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        require(indices.dtype in INTEGERS, "scatter needs integer indices")
        require(indices.rank == updates.rank == x.rank > self.axis, "scatter's ranks differ")
        return Tensor(common_dtype("scatter", set(DType), x, updates), x.shape)


@dataclass(frozen=True)
class Reduce(Op):
    """`max` and `min` may pass over a NaN."""

    function: Literal["sum", "prod", "max", "min", "avg"]
    axes: tuple[int, ...]
    keep: bool

    def infer(self, x: Tensor) -> Tensor:
        require(bool(self.axes) and set(self.axes) <= set(range(x.rank)), f"{self} of {x.shape}")
        kept = [(axis, size) for axis, size in enumerate(x.shape) if self.keep or axis not in self.axes]
        shape = tuple(1 if axis in self.axes else size for axis, size in kept)
        return Tensor(common_dtype(self.function, FLOATS if self.function == "avg" else NUMBERS, x), shape)


@dataclass(frozen=True)
class CumSum(Op):
    axis: int

    def infer(self, x: Tensor) -> Tensor:
        require(0 <= self.axis < x.rank, f"{self} of {x.shape}")
        return Tensor(common_dtype("cumulative sum", NUMBERS, x), x.shape)


@dataclass(frozen=True)
class TopK(Op):
    """Sorted values and their int32 indices. Of equal values the lowest index comes first. A NaN is lost."""

    k: Size
    axis: int
    largest: bool

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require(x.rank >= 2 and self.axis >= x.rank - 4, "top-k needs rank 2 and a late axis")
        if (most := bounds(self.k)[1]) > MAX_TOP_K:
            raise Unsupported(f"it orders up to {most} elements, and TensorRT's limit is {MAX_TOP_K}")
        shape = replaced(x.shape, self.axis, self.k)
        return Tensor(common_dtype("top-k", NUMBERS, x), shape), Tensor(DType.INT32, shape)


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank >= 2 and 0 <= self.axis < x.rank, f"{self} of {x.shape}")
        return Tensor(common_dtype("softmax", FLOATS, x), x.shape)


@dataclass(frozen=True)
class Normalize(Op):
    """Layer norm over `axes`, in float32 inside. Scale and bias have the input's rank."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        broadcast(x.shape, scale.shape, bias.shape)
        return Tensor(common_dtype("normalization", FLOATS, x, scale, bias), x.shape)


@dataclass(frozen=True)
class MatMul(Op):
    transpose_b: bool = False

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.rank >= 2 and b.rank >= 2, "matmul needs matrices")
        shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1 - self.transpose_b])
        return Tensor(common_dtype("matrix product", FLOATS, a, b), shape)


@dataclass(frozen=True)
class WideMatMul(Op):
    """a b' of a half type, in float32. TensorRT leaves it unrounded only as the scores of fused attention."""

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        return Tensor(DType.FLOAT32, MatMul(transpose_b=True).infer(a, b).shape)


@dataclass(frozen=True)
class QuantizedMatMul(Op):
    """a b', where each is first divided by its scale, rounded to 8 bits with saturation, and scaled back."""

    kind: EightBits
    a_scale: float
    b_scale: float

    def infer(self, a: Tensor, b: Tensor) -> Tensor:
        common_dtype("8-bit product", FLOATS - {DType.BFLOAT16}, a)
        return MatMul(transpose_b=True).infer(a, b)


@dataclass(frozen=True)
class HideLater(Op):
    """Attention's scores, with minus infinity wherever the key comes after the query."""

    rows: Size
    columns: Size

    def infer(self, scores: Tensor) -> Tensor:
        require(scores.rank >= 2 and scores.dtype == DType.FLOAT32, "scores are float32 matrices")
        return Tensor(scores.dtype, scores.shape)


@dataclass(frozen=True)
class Window(Op):
    """The geometry that convolutions and pools share, on [batch, channels, 2 or 3 axes]."""

    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def slide(self, x: Tensor, extents: Shape) -> Shape:
        require(x.rank in (4, 5) and len(extents) == x.rank - 2, f"{self} of {x.shape}")
        axes = zip(x.shape[2:], extents, self.stride, self.before, self.after, strict=True)
        return tuple((size + low + high - extent) // step + 1 for size, extent, step, low, high in axes)


@dataclass(frozen=True)
class Conv(Window):
    dilation: tuple[int, ...]
    groups: int

    def extents(self, x: Tensor, kernel: Tensor) -> Shape:
        if any(isinstance(size, Expr) for size in (x.shape[1], *kernel.shape)):
            raise Unsupported("TensorRT's convolutions need fixed channels and kernel sizes")
        return tuple((k - 1) * d + 1 for k, d in zip(kernel.shape[2:], self.dilation, strict=True))

    def infer(self, x: Tensor, kernel: Tensor, *bias: Tensor) -> Tensor:
        shape = (x.shape[0], kernel.shape[0], *self.slide(x, self.extents(x, kernel)))
        return Tensor(common_dtype("convolution", FLOATS, x, kernel, *bias), shape)


@dataclass(frozen=True)
class Pool(Window):
    """Padding counts as zeros in an average. A maximum passes over padding, NaN and minus infinity."""

    function: Literal["max", "average"]
    window: tuple[int, ...]

    def infer(self, x: Tensor) -> Tensor:
        if math.prod(self.window) >= MAX_POOL_WINDOW:
            raise Unsupported(f"TensorRT pools fewer than {MAX_POOL_WINDOW} elements, not {self.window}")
        return Tensor(common_dtype("pooling", FLOATS, x), (*x.shape[:2], *self.slide(x, self.window)))


SHALLOW = 8
"""A vector's product is padded to this many terms, so that it stays a product (`SHALLOW_PRODUCTS`)."""
PRODUCTS = (Conv, MatMul, WideMatMul, QuantizedMatMul)
