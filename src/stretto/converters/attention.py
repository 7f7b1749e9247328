"""Scaled dot-product attention."""

import math

import torch

from stretto.aten.graph import Var
from stretto.builder.elementwise import where
from stretto.builder.layout import expand, iota, narrow, pad
from stretto.builder.value import Value, emit
from stretto.converters.registry import aten, converts
from stretto.errors import Unsupported
from stretto.ir import layers, sizes
from stretto.ir.sizes import Scalar, Shape


def _as_rank_4(x: Value, batch: Shape) -> Value:
    """[batch, heads, rows, columns], with the axes before the heads broadcast and merged."""
    x = x.ranked(len(batch) + 3)
    return expand(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])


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
    *batch, heads, rows, width = (1, 1, *out.shape)[-max(out.rank, 4) :]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if isinstance(scale, sizes.Expr):
        q, scale = q * scale, 1.0
    q, k, v = (_as_rank_4(x, tuple(batch)) for x in (q, k, v))
    q = expand(q, (q.shape[0], heads, *q.shape[2:]))
    if k.shape[1] != v.shape[1]:  # TensorRT shares keys and values among heads only together.
        k, v = (
            expand(x.unsqueeze(2), (*x.shape[:2], heads // x.shape[1], *x.shape[2:])).reshape(
                x.shape[0], heads, *x.shape[2:]
            )
            for x in (k, v)
        )
    size = sizes.maximum(q.shape[3], width)  # It also wants one size for keys and values.
    q, k, v = (pad(x, {3: (0, size - x.shape[3])}) for x in (q, k, v))
    masks = []
    if mask is not None:
        mask = mask if mask.dtype == torch.bool else mask.to(q.dtype)
        if is_causal:
            earlier = iota(k.shape[2]) <= iota(rows).unsqueeze(1)
            mask = mask & earlier if mask.dtype == torch.bool else where(earlier, mask, -math.inf)
        masks = [mask.ranked(4) if len(batch) == 1 else _as_rank_4(mask, tuple(batch))]
    result = emit(layers.Attention(is_causal and not masks, float(scale)), q, k, v, *masks)
    return narrow(result, 3, 0, width).reshape(*out.shape)
