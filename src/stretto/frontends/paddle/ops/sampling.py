"""Resizing, and sampling at given points."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.shape import channels_first, in_format
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.arithmetic import times
from stretto.frontends.translation.values import Numbers, converted, surely

_CUBIC_OVERSHOOT = 3 / 32
"""The negated weight of the outer taps of a cubic, half way between two pixels."""


@translates("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def interpolate(
    x: Tensor,
    out_size: Numbers | None,
    size_tensor: Numbers | None,
    scale_tensor: Numbers | None,
    *,
    interp_method: str,
    data_format: str = "NCHW",
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: list[float] | None = None,
    align_corners: bool = True,
    align_mode: int = 1,
) -> Tensor:
    x = channels_first(x, data_format)
    rank = x.ndim - 2
    given = [] if size_tensor else [converted(factor, torch.float32) for factor in scale_tensor or scale or ()]
    factors = (given * rank)[:rank] if given and all(factor > 0 for factor in given) else []
    scaled = [_scaled(size, factor) for size, factor in zip(x.shape[2:], factors, strict=False)]
    sizes = size_tensor or out_size or scaled or [out_d, out_h, out_w][-rank:]
    # With a whole factor, the ratio of the sizes says the same.
    factors = [] if align_corners or all(factor.is_integer() for factor in factors) else factors
    nearest = interp_method == "nearest"
    from_corner = "linear" in interp_method and align_mode == 1 and not align_corners
    if (nearest and (align_corners or factors)) or from_corner:
        for axis, size in enumerate(sizes):
            x = _resample(x, axis + 2, size, factors[axis] if factors else None, nearest, align_corners)
        return in_format(x, data_format)
    for axis, size in enumerate(sizes, 2):
        if nearest or align_corners or surely(size > 1):
            continue
        # Paddle samples a lone output half a pixel before the first input, not in the middle.
        if interp_method == "bicubic":
            if size == 1:
                first, second = (x.narrow(axis, start, 1) for start in (0, torch.sym_min(x.shape[axis] - 1, 1)))
                x = first + (first - second) * _CUBIC_OVERSHOOT
        else:
            x = x.narrow(axis, 0, torch.sym_min(x.shape[axis], 1 + (size - 1) * x.shape[axis]))
    if factors:
        resize = getattr(torch.ops.aten, f"upsample_{interp_method}{rank}d").default
        return in_format(resize(x, sizes, False, *factors), data_format)
    return in_format(F.interpolate(x, sizes, None, interp_method, None if nearest else align_corners), data_format)


def _scaled(size: Any, factor: float) -> Any:
    product = times(size, factor)
    if product is None:  # Only float32 itself rounds as Paddle does, so the size is computed as data.
        product = (torch.full((), size, dtype=torch.float32) * factor).long().item()
        torch._check(product >= 1)
    return math.floor(product)


def _resample(x: Tensor, axis: int, size: Any, factor: float | None, nearest: bool, align_corners: bool) -> Tensor:
    """Read output `i` at `i * ratio`, in float32 as Paddle does."""
    length = x.shape[axis]
    index = torch.arange(size, dtype=torch.float32, device=x.device)
    if factor:
        position = index * converted(1 / factor, torch.float32)
    else:
        span, steps = (length - 1, torch.sym_max(size - 1, 1)) if align_corners else (length, size)
        position = index * (index.new_full((), span) / index.new_full((), steps))
    below = (position + 0.5 if align_corners else position).long().clamp(max=length - 1)
    if nearest:
        return x.index_select(axis, below)
    share = (position - below).to(x.dtype).reshape([-1] + [1] * (x.ndim - 1 - axis))
    above = (below + 1).clamp(max=length - 1)
    return torch.add(x.index_select(axis, below) * (1 - share), x.index_select(axis, above) * share)


@translates("grid_sample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Tensor:
    return F.grid_sample(x, grid, mode, padding_mode, align_corners)


@translates("affine_grid")
def affine_grid(theta: Tensor, output_shape: Numbers, *, align_corners: bool = True) -> Tensor:
    def coordinates(size: Any) -> Tensor:
        index = torch.arange(size, dtype=theta.dtype, device=theta.device)
        return 2 * index / torch.sym_max(size - 1, 1) - 1 if align_corners else (2 * index + 1) / size - 1  # type: ignore[no-any-return]

    axes = torch.meshgrid([coordinates(size) for size in output_shape[2:]], indexing="ij")[::-1]
    columns = theta.reshape(theta.shape[0], *[1] * len(axes), *theta.shape[1:]).unbind(-1)
    return sum((axis.unsqueeze(-1) * column for axis, column in zip(axes, columns, strict=False)), columns[-1])


_SAMPLES_NEAR_A_PIXEL = 6
"""Adaptive samples are over half a pixel apart, so this many in a row cover all that touch one pixel."""


@translates("roi_align")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Each output is a weighted sum over rows and over columns, so no shape depends on a box's size."""
    left, top, right, bottom = (boxes * spatial_scale - 0.5 * aligned).unbind(1)
    rows = _bin_weights(top, bottom, pooled_height, x.shape[2], sampling_ratio, aligned)
    columns = _bin_weights(left, right, pooled_width, x.shape[3], sampling_ratio, aligned)
    box = torch.arange(boxes.shape[0], device=x.device).unsqueeze(1)
    counts = box.new_full((1,), boxes.shape[0]) if boxes_num is None else boxes_num.long()
    owned = (box < counts.cumsum(0)) & (box >= counts.cumsum(0) - counts)
    rows = (rows.unsqueeze(2) * owned[:, None, :, None]).flatten(2)
    strips = (rows @ x.transpose(1, 2).flatten(0, 1).flatten(1)).unflatten(2, (x.shape[1], x.shape[3]))
    return (strips.flatten(1, 2) @ columns.mT).unflatten(1, (pooled_height, x.shape[1])).transpose(1, 2)  # type: ignore[no-any-return]


def _bin_weights(start: Tensor, end: Tensor, bins: int, size: Any, samples: int, aligned: bool) -> Tensor:
    """For each box and bin, the share of each of `size` pixels."""

    def steps(count: Any) -> Tensor:
        return torch.arange(count, dtype=start.dtype, device=start.device)

    width = ((end - start if aligned else (end - start).clamp(min=1)) / bins).reshape(-1, 1, 1, 1)
    count = torch.full_like(width, samples) if samples > 0 else width.ceil()
    gap = width / count.clamp(min=1)
    first = start.reshape(-1, 1, 1, 1) + steps(bins).reshape(-1, 1, 1) * width + gap / 2
    pixel = steps(size).unsqueeze(1)
    if samples > 0:
        sample = steps(samples)
    else:
        sample = ((pixel - 1 - first) / gap.clamp(min=0.5)).floor().clamp(min=0) + steps(_SAMPLES_NEAR_A_PIXEL)
    position = first + sample * gap
    shares = (1 - (position.clamp(min=0).clamp(max=size - 1) - pixel).abs()).clamp(min=0)
    counted = (sample < count) & (position >= -1) & (position <= size)
    return torch.sum(shares * counted / count.clamp(min=1), -1)
