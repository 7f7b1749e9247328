"""A part of a model that TensorRT runs, as plain data: an engine for the whole range, and its buckets."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from stretto.graph.sizes import Expr
from stretto.targets.tensorrt.layers import PRODUCTS, Constant
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.weights import Blob

Ranges = tuple[tuple[str, int, int], ...]
"""For each symbol of a graph, its name and its smallest and largest value."""


@dataclass(frozen=True)
class Outline:
    """What running an engine needs to know of its layers."""

    products: int
    has_control_flow: bool


@dataclass(frozen=True, eq=False)
class SharedWeight:
    """A weight that buckets take as an input, so that the GPU holds it once for all of them."""

    constant: Constant
    order: tuple[int, ...]
    """Its axes in the order in which they are stored there, which is the one that its kernel reads."""


@dataclass(frozen=True)
class Unpadded:
    """A symbol that some layer has no rule for. Each bucket takes just one value of it."""

    symbol: str
    layer: str
    reason: str
    source: str


@dataclass(frozen=True, eq=False)
class Padding:
    """What all buckets of one engine have in common. They take its inputs, then `sizes` as a vector, then `weights`."""

    sizes: tuple[Expr, ...]
    weights: tuple[SharedWeight, ...]
    unpadded: tuple[Unpadded, ...]


@dataclass(frozen=True, eq=False)
class Bucket:
    """A static engine at the top of `ranges`. It gives the exact answer at every size within them."""

    ranges: Ranges
    listed: bool = False
    """Whether `specialize` asks for it."""
    plan: Blob = b""
    """Compressed with zlib, as a plan without its weights is mostly text and padding."""
    kernels: Blob = b""
    platform: str = ""
    """The TensorRT and the GPU that the kernels were compiled for."""


@dataclass(frozen=True, eq=False)
class Choice:
    """Whether TensorRT or Stretto's own kernels run an engine's blocks or convolutions, as measured in one bucket."""

    ranges: Ranges
    """Empty for an engine of fixed shapes."""
    platform: str
    tensorrt_seconds: float = 0.0
    kernels_seconds: float = 0.0
    tiles: tuple[tuple[int | str, ...], ...] = ()
    """The fastest tile for each kind of kernel. Empty if TensorRT was chosen."""
    engines: tuple[Bucket, ...] = ()
    """For the layers before, between and after the blocks."""


@dataclass(frozen=True, eq=False)
class EngineStep:
    graph: Graph
    plan: Blob
    inputs: tuple[int | None, ...]
    """A slot for each input. None marks an empty tensor that is there only for its shape."""
    outputs: tuple[int, ...]
    left_out: Outline | None = None
    """Stands for the graph's layers in a model that was saved without them."""
    padding: Padding | None = None
    buckets: tuple[Bucket, ...] = ()
    covered: bool = False
    """Whether buckets have been chosen for the whole range, and not only for the sizes in `specialize`."""
    choices: tuple[Choice, ...] = ()

    @property
    def measures(self) -> tuple[()]:
        return ()

    @cached_property
    def outline(self) -> Outline:
        products = sum(isinstance(layer.op, PRODUCTS) for layer in self.graph.layers)
        return self.left_out or Outline(products, self.graph.has_control_flow)

    def reads(self) -> Iterable[int]:
        return (slot for slot in self.inputs if slot is not None)
