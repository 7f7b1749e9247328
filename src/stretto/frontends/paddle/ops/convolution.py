"""Convolutions. Whatever the data format, weights are laid out as PyTorch's are."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.shape import channels_first, in_format
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Numbers, surely

_CONVOLUTIONS: dict[int, Any] = {4: F.conv2d, 5: F.conv3d}
_TRANSPOSED: dict[int, Any] = {4: F.conv_transpose2d, 5: F.conv_transpose3d}


def padding_pairs(
    algorithm: str, paddings: list[int], sizes: Sequence[Any], kernel: Sequence[int], strides: list[int]
) -> list[tuple[Any, Any]]:
    """The padding before and after each spatial axis."""
    if algorithm == "VALID":
        return [(0, 0)] * len(sizes)
    if algorithm == "SAME":
        totals = [
            k - 1 if s == 1 else torch.sym_max(k - 1 - (n - 1) % s, 0)
            for n, k, s in zip(sizes, kernel, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if len(paddings) == len(sizes):
        return [(amount, amount) for amount in paddings]
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def is_even(pairs: list[tuple[Any, Any]]) -> bool:
    """Whether the padding is one that PyTorch's ops take: constant, and equal at both ends."""
    return all(isinstance(before, int) and isinstance(after, int) and before == after for before, after in pairs)


@translates("conv2d", "depthwise_conv2d", "conv3d")
def convolution(
    x: Tensor,
    weight: Tensor,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    x = channels_first(x, data_format)
    pairs = padding_pairs(padding_algorithm, paddings, x.shape[2:], weight.shape[2:], strides)
    x, padding = (x, [before for before, _ in pairs]) if is_even(pairs) else (pad_ends(x, pairs), 0)
    dilation = 1 if padding_algorithm == "SAME" else dilations
    return in_format(_CONVOLUTIONS[x.ndim](x, weight, None, strides, padding, dilation, groups), data_format)


@translates("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def transposed(
    x: Tensor,
    weight: Tensor,
    output_size: Numbers | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    output_padding: list[int] | None = None,
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    x = channels_first(x, data_format)
    sizes, kernel = x.shape[2:], weight.shape[2:]
    pairs = padding_pairs(padding_algorithm, paddings, sizes, kernel, strides)
    dilations = [1] * len(sizes) if padding_algorithm == "SAME" else dilations
    extra = output_padding or [0] * len(sizes)
    if output_size:
        extra = [
            wanted - ((n - 1) * s + d * (k - 1) + 1 - sum(pair))
            for wanted, n, s, d, k, pair in zip(output_size, sizes, strides, dilations, kernel, pairs, strict=True)
        ]
    if is_even(pairs) and all(isinstance(e, int) and surely(e < s) for e, s in zip(extra, strides, strict=True)):
        y = _TRANSPOSED[x.ndim](x, weight, None, strides, [before for before, _ in pairs], extra, groups, dilations)
    else:
        y = _TRANSPOSED[x.ndim](x, weight, None, strides, 0, 0, groups, dilations)
        y = pad_ends(y, [(-before, more - after) for (before, after), more in zip(pairs, extra, strict=True)])
    return in_format(y, data_format)


_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda x: x, "relu": F.relu, "relu6": F.relu6, "sigmoid": torch.sigmoid, "tanh": torch.tanh,
    "swish": F.silu,
}  # fmt: skip


@translates("fused_conv2d_add_act")
def fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str = "NCHW",
    activation: str = "relu",
    split_channels: list[int] | None = None,
    fuse_alpha: float = 0.0,
) -> tuple[Tensor, list[Tensor]]:
    y = convolution(
        channels_first(x, data_format),
        channels_first(weight, data_format),  # Alone among these ops, it keeps weights in the data's format.
        strides=strides,
        paddings=paddings,
        dilations=dilations,
        padding_algorithm=padding_algorithm,
        groups=groups,
    )
    y = in_format(y if bias is None else y + bias.reshape(-1, 1, 1), data_format)
    y = y if residual is None else y + residual
    y = F.leaky_relu(y, fuse_alpha) if activation == "leaky_relu" else _ACTIVATIONS[activation](y)
    return y, list(y.split_with_sizes(split_channels, data_format.index("C"))) if split_channels else []


@translates("deformable_conv")
def deformable(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int,
    groups: int,
) -> Tensor:
    """Sample the input once for each tap of the kernel, then mix the samples with a 1x1 convolution."""
    batch, channels, *sizes = x.shape
    kernel, (height, width) = weight.shape[2:], offset.shape[2:]
    shifts = offset.reshape(batch * deformable_groups, *kernel, 2, height, width)
    grid = []
    for axis in (1, 0):
        taps, steps = (torch.arange(n, device=x.device) for n in (kernel[axis], offset.shape[2 + axis]))
        taps = (taps * dilations[axis]).reshape([-1] + [1] * (3 - axis))
        steps = (steps * strides[axis] - paddings[axis]).reshape([-1] + [1] * (1 - axis))
        grid.append((2 * (shifts.select(3, axis) + (taps + steps)) + 1) / sizes[axis] - 1)
    planes = x.reshape(batch * deformable_groups, channels // deformable_groups, *sizes)
    samples = F.grid_sample(planes, torch.stack(grid, -1).flatten(1, 3), align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(batch * deformable_groups, 1, kernel[0] * kernel[1] * height, width)
    columns = samples.reshape(batch, channels * kernel[0] * kernel[1], height, width)
    return F.conv2d(columns, weight.flatten(1)[..., None, None], groups=groups)


@translates("unfold")
def unfold(
    x: Tensor, *, kernel_sizes: list[int], strides: list[int], paddings: list[int], dilations: list[int]
) -> Tensor:
    top, left, bottom, right = paddings
    return F.unfold(pad_ends(x, [(top, bottom), (left, right)]), kernel_sizes, dilations, 0, strides)  # type: ignore[arg-type]
