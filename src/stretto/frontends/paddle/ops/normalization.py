"""Normalisation layers. Their other results are statistics for training, and are not made."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.activation import dropout
from stretto.frontends.paddle.ops.shape import channels_first, in_format
from stretto.frontends.paddle.registry import translates


def _like(x: Tensor, weight: Tensor | None, shape: tuple[int, ...] | None = None) -> Tensor | None:
    """Half-precision models keep these weights in float32, and layer norm keeps them flat."""
    if weight is not None and weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    return weight.reshape(shape) if weight is not None and shape and len(shape) > 1 else weight


@translates("batch_norm", "sync_batch_norm_")
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    is_test: bool,
    epsilon: float,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> Tensor:
    stored = use_global_stats or (is_test and not trainable_statistics)
    centre, spread = (mean, variance) if stored else (None, None)
    normal = F.batch_norm(channels_first(x, data_format), centre, spread, scale, bias, not stored, 0.0, epsilon)
    return in_format(normal, data_format)


@translates("layer_norm")
def layer_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Tensor:
    shape = x.shape[begin_norm_axis:]
    return F.layer_norm(x, shape, _like(x, scale, shape), _like(x, bias, shape), epsilon)


@translates("group_norm")
def group_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, groups: int, data_format: str = "NCHW"
) -> Tensor:
    # Not `F.group_norm`, which first compares sizes.
    normal = channels_first(x, data_format)
    return in_format(torch.group_norm(normal, groups, _like(x, scale), _like(x, bias), epsilon), data_format)


@translates("instance_norm")
def instance_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, epsilon=epsilon, groups=x.shape[1])


@translates("affine_channel")
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, *, data_layout: str = "NCHW") -> Tensor:
    shape = [-1] + [1] * (x.ndim - 2 if data_layout == "NCHW" else 0)
    return x * scale.reshape(shape) + bias.reshape(shape)


@translates("fused_bias_dropout_residual_layer_norm")
def residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    ln_scale: Tensor | None,
    ln_bias: Tensor | None,
    *,
    dropout_rate: float,
    is_test: bool,
    dropout_implementation: str,
    ln_epsilon: float,
) -> Tensor:
    x = dropout(x if bias is None else x + bias, None, dropout_rate, is_test=is_test, mode=dropout_implementation)
    return layer_norm(residual + x, ln_scale, ln_bias, epsilon=ln_epsilon, begin_norm_axis=-1)


@translates("norm")
def norm(x: Tensor, *, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    length = (x.square().sum(axis, keepdim=True) + epsilon).sqrt()
    return x / length, length


@translates("spectral_norm")
def spectral_norm(weight: Tensor, u: Tensor, v: Tensor, *, dim: int, power_iters: int, eps: float) -> Tensor:
    matrix = weight.movedim(dim, 0).flatten(1)
    for _ in range(power_iters):
        v = matrix.mT @ u
        v = v / (v.norm() + eps)
        u = matrix @ v
        u = u / (u.norm() + eps)
    return weight / (u @ matrix @ v)
