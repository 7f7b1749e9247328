"""Pooling. Paddle allows windows that PyTorch does not, and those are padded by hand."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.convolution import is_even, padding_pairs
from stretto.frontends.paddle.ops.shape import channels_first, in_format
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Numbers, surely


@translates("pool2d", "pool3d")
def pool(
    x: Tensor,
    kernel_size: Numbers,
    *,
    strides: list[int],
    paddings: list[int],
    pooling_type: str,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Tensor:
    x = channels_first(x, data_format)
    axes = list(range(2, x.ndim))
    if global_pooling or (adaptive and all(surely(size == 1) for size in kernel_size)):
        y = x.amax(axes, True) if pooling_type == "max" else x.mean(axes, True)
    elif adaptive:
        y = getattr(F, f"adaptive_{pooling_type}_pool{len(axes)}d")(x, kernel_size)
    else:
        pairs = padding_pairs(padding_algorithm, paddings, x.shape[2:], kernel_size, strides)
        y = _windows(x, kernel_size, strides, pairs, pooling_type, ceil_mode, exclusive)
    return in_format(y, data_format)


def _windows(
    x: Tensor, kernel: list[int], strides: list[int], pairs: list[Any], kind: str, ceil_mode: bool, exclusive: bool
) -> Tensor:
    function: Callable[..., Tensor] = getattr(F, f"{kind}_pool{len(kernel)}d")
    axes = list(zip(x.shape[2:], kernel, strides, pairs, strict=True))
    # PyTorch drops a last window that starts in the padding, and refuses one that is larger than the input.
    if is_even(pairs) and all(
        2 * p <= k and not (ceil_mode and p + s > k) and not surely(n + 2 * p < k) for n, k, s, (p, _) in axes
    ):
        options = {"count_include_pad": not exclusive} if kind == "avg" else {}
        return function(x, kernel, strides, [p for p, _ in pairs], ceil_mode=ceil_mode, **options)
    counts = [torch.sym_max(n + sum(pair) - k + (s - 1) * ceil_mode, 0) // s + 1 for n, k, s, pair in axes]
    padding = [(p, (count - 1) * s + k - n - p) for count, (n, k, s, (p, _)) in zip(counts, axes, strict=True)]
    pooled = function(pad_ends(x, padding, torch.finfo(x.dtype).min if kind == "max" else 0), kernel, strides)
    if kind == "avg":
        for axis, (count, (n, k, s, (p, _))) in enumerate(zip(counts, axes, strict=True)):
            start = torch.arange(count, device=x.device) * s - p
            cells = (start + k).clamp(max=n if exclusive else n + p) - (start.clamp(min=0) if exclusive else start)
            pooled = pooled * (k / cells).to(x.dtype).reshape([-1] + [1] * (len(axes) - 1 - axis))
    return pooled


@translates("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    if adaptive or global_pooling:
        function = getattr(F, f"adaptive_max_pool{x.ndim - 2}d")
        values, indices = function(x, 1 if global_pooling else kernel_size, return_indices=True)
    else:
        function = getattr(F, f"max_pool{x.ndim - 2}d")
        values, indices = function(x, kernel_size, strides, paddings, ceil_mode=ceil_mode, return_indices=True)
    return values, indices.int()


@translates("unpool")
def unpool(x: Tensor, indices: Tensor, output_size: Numbers) -> Tensor:
    height, width = output_size[-2:]
    flat = x.new_zeros(*x.shape[:2], height * width).scatter(2, indices.flatten(2).long(), x.flatten(2))
    return flat.reshape(*x.shape[:2], height, width)
