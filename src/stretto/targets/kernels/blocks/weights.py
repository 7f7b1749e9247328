"""Lays a stack's weights out as its kernels read them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from stretto import weights
from stretto.targets.kernels.blocks.steps import packed_steps
from stretto.targets.kernels.blocks.values import Linear, Weights
from stretto.targets.tensorrt.layers import LARGEST, Constant
from stretto.targets.tensorrt.reference.evaluator import defines

DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class Packed(NamedTuple):
    """One tensor of a product. The matrix has a row for each column of the result."""

    weights: Weights
    part: Literal["matrix", "scales", "bias", "one"]

    def identity(self) -> object:
        """Equal for equal contents, whichever graph they come from."""
        linears = [
            (*(c and c.identity() for c in (x.weight, x.factor, x.bias)), x.transposed, x.scale)
            for x in self.weights.linears
        ]
        return self.part, self.weights.eight_bits, self.weights.input_scale, *linears


@dataclass(frozen=True, eq=False, repr=False)
class Resident(Constant):
    """A weight that is read where the model holds it. Its `data` is empty."""

    tensor: torch.Tensor

    def identity(self) -> tuple[int]:
        return (id(self),)

    @cached_property
    def as_it_lies(self) -> tuple["Resident", bool]:
        """Itself or its transpose, whichever needs no copy, and whether it is the transpose."""
        if self.tensor.is_contiguous() or not (turned := self.tensor.mT).is_contiguous():
            return self, False
        return replace(self, shape=tuple(turned.shape), tensor=turned), True


@defines(Resident)
def _resident(op: Resident, point: object) -> torch.Tensor:
    return op.tensor


def as_tensor(constant: Constant, device: torch.device | str = "cpu") -> torch.Tensor:
    if isinstance(constant, Resident):
        return constant.tensor.to(device)
    return torch.from_numpy(constant.data).to(device).view(getattr(torch, constant.dtype)).view(constant.shape)


def _per_column(constant: Constant | None, linear: Linear, default: float) -> torch.Tensor:
    values = as_tensor(constant).float() if constant else torch.full((1, 1), default, dtype=torch.float32, device="cpu")
    return values.reshape(-1, values.shape[-1]).expand(linear.copies, linear.width // linear.copies).flatten()


def _matrix(linear: Linear, group: Weights, device: torch.device) -> torch.Tensor:
    assert isinstance(linear.weight, Constant)
    matrix = as_tensor(linear.weight, device)
    matrix = (matrix if linear.transposed else matrix.mT).reshape(linear.width, linear.depth).contiguous()
    weights.release(linear.weight.data)
    if not group.eight_bits:
        return matrix
    steps, top = matrix.float() / linear.scale, LARGEST[group.eight_bits]
    steps = steps.round().clamp(-top - 1, top) if group.eight_bits == "int8" else steps.clamp(-top, top)
    return steps.to(DTYPES[group.eight_bits])


def laid_out(item: Packed | Constant, device: torch.device) -> torch.Tensor:
    if isinstance(item, Constant):
        return as_tensor(item, device).contiguous()
    group, linears = item.weights, item.weights.linears
    if item.part == "matrix" and group.widened:
        return packed_steps(linears, device)
    if item.part == "matrix":
        matrices = [_matrix(linear, group, device) for linear in linears]
        return torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    if item.part == "one":
        return torch.ones(1, dtype=torch.float32, device="cpu").to(device)
    if item.part == "scales":
        return torch.cat([_per_column(x.factor, x, 1) * (x.scale * group.input_scale) for x in linears]).to(device)
    biases = torch.cat([_per_column(x.bias, x, 0) for x in linears])
    return biases.to(getattr(torch, linears[0].weight.dtype)).to(device)
