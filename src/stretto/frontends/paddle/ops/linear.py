"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.registry import translates


@translates("matmul", "bmm", "mv")
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


@translates("linear_v2")
def linear(x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool = False) -> Tensor:
    return F.linear(x, weight if transpose_weight else weight.mT, bias)


@translates("addmm")
def addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    return torch.addmm(bias, x, y, beta=beta, alpha=alpha)


@translates("dot")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, dtype=x.dtype)


@translates("einsum")
def einsum(x: list[Tensor], *, equation: str) -> Tensor:
    return torch.einsum(equation, *x)
