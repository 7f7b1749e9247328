"""Layers that read an image between its pixels."""

from dataclasses import dataclass
from typing import Literal

from stretto.graph.sizes import Shape
from stretto.targets.tensorrt.layers import common_dtype, require
from stretto.targets.tensorrt.layers.dtypes import FLOATS
from stretto.targets.tensorrt.layers.graph import Op, Tensor

Interpolation = Literal["nearest", "linear", "cubic"]


@dataclass(frozen=True)
class Resize(Op):
    """Resizes the axes after batch and channels to `size`, as `torch.nn.functional.interpolate`.

    In mode "nearest" the sizes must grow by powers of two, or rounding would decide what is read.
    """

    size: Shape
    mode: Interpolation
    align_corners: bool

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank == len(self.size) + 2 and x.rank in ((4,) if self.mode == "cubic" else (3, 4, 5)), f"{self}")
        fixed = all(isinstance(size, int) for size in x.shape[2:])
        require(fixed, "a resize needs an image of fixed size (`VARYING_RESIZE`)")
        return Tensor(common_dtype("resize", FLOATS, x), (*x.shape[:2], *self.size))


@dataclass(frozen=True)
class GridSample(Op):
    """As `torch.nn.functional.grid_sample`, in two dimensions. `edge` is one of `Slice`'s modes."""

    mode: Interpolation
    edge: Literal["fill", "clamp", "reflect"]
    align_corners: bool

    def infer(self, x: Tensor, grid: Tensor) -> Tensor:
        require((self.mode, self.edge) != ("nearest", "reflect"), "nearest with reflection (`REFLECTED_SAMPLING`)")
        require(x.rank == grid.rank == 4, f"{self} of {x.shape} at {grid.shape}")
        return Tensor(common_dtype("grid sampling", FLOATS, x, grid), (*x.shape[:2], *grid.shape[1:3]))
