"""Resizing. PyTorch's ops take the usual forms, and the rest read each axis by index."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.known import counts, is_constant
from stretto.frontends.onnx.ops.shape import along
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.arithmetic import times
from stretto.frontends.translation.values import Known, Value, as_tensor, converted, elements, numbers, surely


@dataclass(frozen=True)
class _Axis:
    """From `length` to `size`, at a scale of `up / down`. Those are whole if they can be, to keep ties exact."""

    length: Any
    size: Any
    up: Any
    down: Any

    def fills(self) -> bool:
        """Whether the scale is just the ratio of the sizes."""
        return not isinstance(self.up, Tensor) and surely(self.length * self.up == self.size * self.down)


def _by_scale(length: Any, scale: Any, device: torch.device) -> _Axis:
    if is_constant(scale):
        ratio = Fraction(scale).limit_denominator(4096)
        ratio = ratio if converted(float(ratio), torch.float32) == scale else Fraction(scale)
        if (product := times(length, scale)) is not None:
            return _Axis(length, math.floor(product), ratio.numerator, ratio.denominator)
    scale = scale if isinstance(scale, Tensor) else Known(torch.float32, (scale,), 0).tensor(device)
    return _Axis(length, counts((scale * length).long())[0], scale, 1)


def _by_sizes(lengths: list[Any], sizes: Value, policy: str, device: torch.device) -> list[_Axis]:
    if policy == "stretch":
        return [_Axis(n, m, m, n) for n, m in zip(lengths, counts(sizes), strict=True)]
    if is_constant([sizes, lengths]):
        ratio = (min if policy == "not_larger" else max)(map(Fraction, numbers(sizes), lengths))
        return [_Axis(n, math.floor(ratio * n + Fraction(1, 2)), ratio.numerator, ratio.denominator) for n in lengths]
    ratios = as_tensor(sizes, device) / Known(torch.float32, tuple(lengths)).tensor(device)
    scale = ratios.amin() if policy == "not_larger" else ratios.amax()
    return [_Axis(n, counts((scale * n + 0.5).long())[0], scale, 1) for n in lengths]


def _positions(axis: _Axis, way: str, region: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each output lies in the input, as a numerator and a denominator."""
    n, m, up, down = axis.length, axis.size, axis.up, axis.down
    index = torch.arange(m, device=device)
    one, steps = torch.ones_like(index), torch.full_like(index, m - 1)
    if way == "asymmetric":
        return index * down, one * up
    if way == "align_corners":
        return index * (n - 1), steps.clamp(min=1)
    if way == "tf_crop_and_resize":
        share = torch.where(steps > 0, index / steps.clamp(min=1), 0.5)
        return (region[0] + share * (region[1] - region[0])) * (n - 1), one
    middle = (2 * index + 1) * down
    shifts = {"half_pixel": -up, "pytorch_half_pixel": -up, "tf_half_pixel_for_nn": 0}
    top = middle + ((n - 1) * up - m * down if way == "half_pixel_symmetric" else shifts[way])
    return top * (steps > 0) if way == "pytorch_half_pixel" else top, one * 2 * up


def _nearest(top: Tensor, bottom: Tensor, rounding: str) -> Tensor:
    if rounding.startswith("round"):
        top, bottom = 2 * top + (bottom if rounding == "round_prefer_ceil" else -bottom), 2 * bottom
    return (top // bottom if rounding in ("floor", "round_prefer_ceil") else -(-top // bottom)).long()


def _blended(
    x: Tensor, dim: int, axis: _Axis, at: tuple[Tensor, Tensor], cubic: float | None, antialias: int, inside_only: int
) -> Tensor:
    below = (at[0] // at[1]).long()
    reach: Any = 1 if cubic is None else 2
    shrink: Any = 1
    if antialias:  # The kernel widens as the axis shrinks.
        shrink = (x.new_ones((), dtype=torch.float32) * axis.up / axis.down).clamp(max=1)
        whole = is_constant([axis.up, axis.down])
        reach = reach * -(-axis.down // axis.up) if whole else counts((reach / shrink).ceil().long())[0]
    offsets = torch.arange(2 * reach, device=x.device) + 1 - reach
    taps = below[:, None] + offsets
    gap = ((offsets - ((at[0] - below * at[1]) / at[1])[:, None]) * shrink).abs()
    if cubic is None:
        weights = (1 - gap).clamp(min=0)
    else:
        near, far = ((cubic + 2) * gap - cubic - 3) * gap * gap + 1, cubic * (gap - 1) * (gap - 2) ** 2
        weights = torch.where(gap <= 1, near, far * (gap < 2))
    if inside_only:
        weights = weights * ((taps >= 0) & (taps < axis.length))
    if inside_only or antialias:
        weights = weights / weights.sum(1, keepdim=True)
    picked = x[(*[slice(None)] * dim, taps.clamp(min=0).clamp(max=axis.length - 1))]
    return picked.mul(weights[(..., *[None] * (x.ndim - 1 - dim))].to(x.dtype)).sum(dim + 1)


def _in_pytorch(x: Tensor, changed: dict[int, _Axis], mode: str, way: str, rounding: str) -> Tensor | None:
    if not 3 <= x.ndim <= 5 or min(changed) < 2 or not all(axis.fills() for axis in changed.values()):
        return None
    sizes = [changed[dim].size if dim in changed else x.shape[dim] for dim in range(2, x.ndim)]
    if mode == "nearest":
        # With a whole factor these agree, and no rounding of a float can move an index.
        repeats = all(is_constant([axis.up, axis.down]) and axis.up % axis.down == 0 for axis in changed.values())
        centred = "half_pixel" in way and not way.startswith("tf") and rounding.startswith("round")
        return F.interpolate(x, sizes) if repeats and (centred or (way, rounding) == ("asymmetric", "floor")) else None
    lone = way == "pytorch_half_pixel" and not all(surely(axis.size > 1) for axis in changed.values())
    if lone or way not in ("half_pixel", "pytorch_half_pixel", "align_corners") or (mode == "cubic" and x.ndim != 4):
        return None
    return F.interpolate(x, sizes, mode=("", "bi", "tri")[x.ndim - 3] + mode, align_corners=way == "align_corners")


@translates("Resize")
def resize(
    x: Tensor,
    roi: Value | None,
    scales: Value | None,
    sizes: Value | None,
    *,
    axes: list[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    opset: int,
) -> Tensor:
    way, rounding = coordinate_transformation_mode, nearest_mode
    if opset < 11:
        scales, way, rounding = roi, "asymmetric", "floor"
    dims, crops = [range(x.ndim)[dim] for dim in axes or range(x.ndim)], way == "tf_crop_and_resize"
    lengths = [x.shape[dim] for dim in dims]
    if sizes is not None and 0 not in sizes.shape:
        found = _by_sizes(lengths, sizes, keep_aspect_ratio_policy, x.device)
    else:
        found = [_by_scale(n, scale, x.device) for n, scale in zip(lengths, elements(scales), strict=True)]
    changed = {
        dim: axis
        for dim, axis in zip(dims, found, strict=True)
        if crops or not (axis.fills() and surely(axis.size == axis.length))
    }
    y = x if x.is_floating_point() or mode == "nearest" else x.float()
    usual = changed and y.is_floating_point() and not antialias and not exclude_outside and cubic_coeff_a == -0.75
    if usual and (quick := _in_pytorch(y, changed, mode, way, rounding)) is not None:
        y, changed = quick, {}
    beyond = []
    for dim, axis in changed.items():
        region = as_tensor(roi, x.device).float().reshape(2, -1)[:, dims.index(dim)] if crops else None
        top, bottom = _positions(axis, way, region, x.device)
        if mode == "nearest":
            index = _nearest(top, bottom, rounding)
            if opset < 11:  # It rounded up along an axis that shrinks.
                index = torch.where(bottom < axis.down, _nearest(top, bottom, "ceil"), index)
            y = y.index_select(dim, index.clamp(min=0).clamp(max=axis.length - 1))
        else:
            cubic = {"linear": None, "cubic": cubic_coeff_a}[mode]
            y = _blended(y, dim, axis, (top, bottom), cubic, antialias, exclude_outside)
        beyond += [along((top < 0) | (top > axis.length - 1), dim, x.ndim)] if crops else []
    for mask in beyond:
        y = y.masked_fill(mask, extrapolation_value)
    if y.dtype == x.dtype:
        return y
    return y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)


@translates("Upsample")
def upsample(x: Tensor, scales: Value, *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, None, None, mode=mode.replace("bilinear", "linear"), opset=10)
