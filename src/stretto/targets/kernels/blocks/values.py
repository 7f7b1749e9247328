"""What a stack of blocks computes. A value is a formula of a token and a column. A matrix is in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from stretto.graph.experts import Gate
from stretto.graph.sizes import Size
from stretto.targets.kernels.blocks.indices import Index, fixed
from stretto.targets.tensorrt.layers import Constant, EightBits
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

if TYPE_CHECKING:
    from stretto.targets.kernels.blocks.weights import Resident


@dataclass(frozen=True, eq=False)
class Value:
    """Equal formulas are one object. Floats are float32 in a kernel, and `dtype` is what they are stored as.

    Most functions are elementwise. These are the others, with their `detail`:

    number     its value
    outside    a tensor or a constant that the stack does not compute, and the index into it
    lookup     a table, and the position of the column in the row that its operand numbers
    read       a matrix, and the position of the column in the token's row
    is         a position, and the number that it is compared with
    row_sum    how many neighbouring columns are summed
    count      the `Count`
    scores     the value of the queries, and the read of the keys

    A decoder has four more:

    row_max    as for `row_sum`
    integer    its value
    index      the position that it counts
    cached     a tensor of keys or values, and the position of the column in a key's row
    """

    function: str
    args: tuple["Value", ...]
    detail: Any
    dtype: str

    @cached_property
    def is_given(self) -> bool:
        """Whether it needs nothing that the stack computes."""
        return self.function not in ("read", "count", "scores") and all(arg.is_given for arg in self.args)


def walk(roots: Iterable[Value], stops: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """The roots and what they are made of, each after its operands. It does not go below a value that it `stops` at."""
    found: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in found:
            for arg in () if stops(value) else value.args:
                visit(arg)
            found[value] = None

    for root in roots:
        visit(root)
    return list(found)


def variables(value: Value) -> set[str]:
    """What a given value varies with."""
    positions = [at for x in walk([value]) if x.function == "outside" for at in x.detail[1]]
    positions += [x.detail[x.function == "lookup"] for x in walk([value]) if x.function in ("is", "lookup")]
    positions += [x.detail for x in walk([value]) if x.function == "index"]
    return {variable for at in positions for variable in at.variables}


@dataclass(frozen=True, eq=False)
class Stored:
    value: Value
    width: int


@dataclass(frozen=True, eq=False)
class Count:
    """The sum of a value over all tokens and columns. It is 0 or 1, so the order of the sum does not matter."""

    value: Value
    width: int


@dataclass(frozen=True, eq=False)
class Widened:
    """A weight that is made of integer steps, with a scale and an offset for each `group` neighbouring terms."""

    graph: Graph
    """It computes the weight from constants."""
    path: tuple[tuple[Layer, int], ...]
    """The layers from the steps to the weight, each with the number of the input that the steps reach."""
    bits: int
    group: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(fixed, self.graph.outputs[0].shape))

    @property
    def dtype(self) -> str:
        return self.graph.outputs[0].dtype

    def identity(self) -> str:
        return self.graph.digest


@dataclass(frozen=True)
class Linear:
    weight: Constant | Widened
    transposed: bool
    """Whether the summed axis comes last."""
    scale: float = 1.0
    """What one step of the weight stands for, in 8 bits."""
    factor: Constant | None = None
    bias: Constant | None = None

    @property
    def depth(self) -> int:
        return self.weight.shape[-1 if self.transposed else -2]

    @property
    def width(self) -> int:
        return self.weight.shape[-2 if self.transposed else -1] * self.copies

    @property
    def copies(self) -> int:
        """How many matrices are stacked in the weight."""
        return self.weight.shape[0] if len(self.weight.shape) == 3 else 1


@dataclass(frozen=True)
class Weights:
    """The linear layers that read one tensor, side by side."""

    linears: tuple[Linear, ...]
    eight_bits: EightBits | None
    input_scale: float

    @property
    def width(self) -> int:
        return sum(linear.width for linear in self.linears)

    @property
    def has_bias(self) -> bool:
        return any(linear.bias for linear in self.linears)

    @property
    def widened(self) -> Widened | None:
        """The first weight, if they are held as steps. All then have its bits and its group."""
        return weight if isinstance(weight := self.linears[0].weight, Widened) else None


@dataclass(frozen=True, eq=False)
class Product:
    operand: Stored
    weights: Weights
    dtype: str

    @property
    def width(self) -> int:
        return self.weights.width


@dataclass(frozen=True, eq=False)
class Attention:
    queries: Value
    keys: Value
    values: Value
    scores: Value
    """What the softmax is taken of."""
    causal: bool
    size: int
    """Of one head."""
    width: int
    dtype: str


@dataclass(frozen=True, eq=False)
class Routed:
    """A stage of a mixture of experts, in a decoder: with no weight the sort, and else a grouped product."""

    experts: int
    chosen: int
    operands: tuple["Matrix", ...]
    """Each token's choices and then its shares. For a product, also the sort and what is multiplied."""
    width: int
    dtype: str
    weight: "Resident | None" = None
    bias: Constant | None = None
    gate: Gate | None = None


Matrix: TypeAlias = Stored | Count | Product | Attention | Routed


def matrices_read(values: Iterable[Value]) -> Iterator[Matrix]:
    for value in values:
        if value.function in ("read", "count"):
            yield value.detail[0]


@dataclass(frozen=True, eq=False)
class Output:
    """A tensor that the stack writes, for TensorRT or for the caller."""

    tensor: Tensor
    index: Index
    value: Value
    width: int
    places: range | None = None
    """The only places of each sequence that anything reads, if that is known."""


@dataclass(frozen=True, eq=False)
class Stack:
    sequences: Size
    length: Size
    matrices: tuple[Matrix | Output, ...]
    """Each comes after those that it reads. A decoder writes to its cache among them."""
    inputs: tuple[Tensor, ...]
    outputs: tuple[Output, ...]

    @property
    def attentions(self) -> list[Attention]:
        return [matrix for matrix in self.matrices if isinstance(matrix, Attention)]
