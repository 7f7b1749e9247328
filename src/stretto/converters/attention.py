"""Scaled dot-product attention."""

import math

import torch

from stretto.aten.graph import Var
from stretto.builder.elementwise import reduce, where
from stretto.builder.layout import expand, iota
from stretto.builder.value import HALVES, Value, as_value, emit, equal
from stretto.converters.matmul import product
from stretto.converters.registry import aten, converts
from stretto.errors import Unsupported
from stretto.ir import layers
from stretto.ir.sizes import Scalar, Size


def _shared_out(x: Value, heads: Size) -> Value:
    """Keys or values with each head repeated for the query heads that share it."""
    if x.rank < 3 or x.shape[-3] in (1, heads):
        return x
    *batch, own, length, size = x.shape
    return expand(x.unsqueeze(-3), (*batch, own, heads // own, length, size)).reshape(*batch, heads, length, size)


def _spelled_out(q: Value, k: Value, v: Value, mask: Value | None, scale: Scalar) -> Value:
    """TensorRT fuses this into one kernel too, and with a mask into a faster one than its own layer."""
    if q.rank > 2:
        k, v = _shared_out(k, q.shape[-3]), _shared_out(v, q.shape[-3])
    scores = product(q * scale, k, transpose_b=True)
    if mask is None:
        return product(_softmax(scores), v)
    bias = where(mask, as_value(0.0, q.dtype), -math.inf) if mask.dtype == torch.bool else mask.to(q.dtype)
    blind = equal(reduce("max", bias.ranked(max(bias.rank, 1)), -1, keep=True), -math.inf)
    return where(blind, 0.0, product(_softmax(scores + bias), v))  # A row that sees no key gives zeros.


def _softmax(scores: Value) -> Value:
    return emit(layers.Softmax(scores.rank - 1), scores)


@converts(aten.scaled_dot_product_attention.default)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: "Scalar | None",
    *,
    out: Var,
) -> Value:
    if dropout_p:
        raise Unsupported("attention dropout is active; call `model.eval()`")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    plain = q.rank == 4 and k.shape == v.shape and k.rank == 4 and k.shape[0] == q.shape[0] and out.shape == q.shape
    if is_causal and plain and mask is None and q.dtype in HALVES:
        # The keys take the scale: TensorRT-RTX 1.4 fails if this layer shares a scaled query.
        return emit(layers.CausalAttention(), q, k * scale, v)
    if is_causal:
        earlier = iota(k.shape[-2]) <= iota(q.shape[-2]).unsqueeze(1)
        mask = (
            earlier if mask is None else mask & earlier if mask.dtype == torch.bool else where(earlier, mask, -math.inf)
        )
    return _spelled_out(q, k, v, mask, scale)
