"""Matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.values import surely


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


@translates("inverse")
def inverse(x: Tensor) -> Tensor:
    return torch.inverse(x)


@translates("flash_attn")
def flash_attn(q: Tensor, k: Tensor, v: Tensor, seed: Any, mask: Tensor | None, *, causal: bool = False) -> Tensor:
    """Operands are [batch, sequence, heads, features]. A causal mask lines the last query up with the last key."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if causal and (mask is not None or not surely(q.shape[2] == k.shape[2])):
        seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        mask, causal = seen if mask is None else mask.masked_fill(~seen, -torch.inf), False
    grouped = bool(q.shape[1] != k.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


@translates("baddbmm")
def baddbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    return torch.baddbmm(bias, x, y, beta=beta, alpha=alpha)


@translates("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = torch.einsum("bi,oij,bj->bo", x, weight, y)
    return product if bias is None else product + bias


@translates("fused_gemm_epilogue")
def fused_linear(x: Tensor, y: Tensor, bias: Tensor, *, trans_x: bool, trans_y: bool, activation: str) -> Tensor:
    total = matmul(x, y, transpose_x=trans_x, transpose_y=trans_y) + bias
    if activation == "none":
        return total
    return F.relu(total) if activation == "relu" else F.gelu(total, approximate="tanh")
