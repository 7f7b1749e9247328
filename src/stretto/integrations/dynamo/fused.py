"""Spells out the fused kernels that `torch.nn`'s transformer layers pick under Dynamo, but not under export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

PADDING_MASK = 1
"""The `mask_type` of a mask over keys alone. The others cover queries too."""


def _attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True,
    average: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    hidden = None if mask is None else (mask[:, None, None] if mask_type == PADDING_MASK else mask) != 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if hidden is None else scores.masked_fill(hidden, -torch.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average else weights
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
        if hidden is not None:  # The kernel gives NaN to a query that sees no key.
            mixed = mixed.masked_fill(hidden.all(-1, keepdim=True), torch.nan)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, eps), norms, feed = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *feed[:2])), *feed[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
