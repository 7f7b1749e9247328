"""Sampling at given points, and the ops on boxes that detectors end with."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.known import counts
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.values import Numbers
from stretto.targets.pytorch.nms import multiclass_nms


@translates("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if x.dtype == grid.dtype:
        return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
    return F.grid_sample(x.float(), grid.float(), mode, padding_mode, bool(align_corners)).to(x.dtype)


@translates("AffineGrid", constant="size")
def affine_grid(theta: Tensor, size: Numbers, *, align_corners: int = 0) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))


def _samples(start: Tensor, span: Tensor, bins: int, length: Any, ratio: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the two pixels of each [box, bin, sample], their weights, and which samples a box has."""
    width = (span / bins)[:, None, None]
    each = torch.full_like(width, ratio) if ratio else width.ceil()
    most = ratio or counts(F.pad(each.flatten(), (0, 1), value=1).amax().long().clamp(min=1))[0]
    sample, first = torch.arange(most, device=start.device), torch.arange(bins, device=start.device)[:, None]
    at = start[:, None, None] + (first + (sample + 0.5) / each.clamp(min=1)) * width
    inside, at = (at >= -1) & (at <= length), at.clamp(min=0).clamp(max=length - 1)
    below = at.floor()
    pixels = torch.stack([below, below + 1], -1).long().clamp(max=length - 1)
    taken = (sample < each)[..., None]
    return pixels, torch.stack([1 - (at - below), at - below], -1) * inside[..., None], taken


@translates("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
    opset: int,
) -> Tensor:
    centred = coordinate_transformation_mode == "half_pixel" or (not coordinate_transformation_mode and opset >= 16)
    corners = boxes.float() * spatial_scale - 0.5 * centred
    spans = corners[:, 2:] - corners[:, :2]
    spans = spans if centred else spans.clamp(min=1)
    rows = _samples(corners[:, 1], spans[:, 1], output_height, x.shape[2], sampling_ratio)
    columns = _samples(corners[:, 0], spans[:, 0], output_width, x.shape[3], sampling_ratio)
    (row, down, tall), (column, across, wide) = (
        [part[..., None, None, None] for part in rows],
        [part[:, None, None, None] for part in columns],
    )
    pixels = x.movedim(1, -1)[images[(..., *[None] * 6)], row, column]
    terms, taken = pixels * (down * across)[..., None], (tall & wide)[..., None]
    if mode == "max":  # ONNX takes the largest weighted pixel, not the largest sample.
        y = terms.masked_fill(~taken, -torch.inf).amax((2, 3, 5, 6))
        y = y.masked_fill(~taken.any((2, 3, 5, 6)), 0)
    else:
        y = (terms * taken).sum((2, 3, 5, 6)) / taken.sum((2, 3, 5, 6)).clamp(min=1)
    return y.movedim(-1, 1).to(x.dtype)


@translates("NonMaxSuppression", constant="overlap threshold")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None,
    overlap: Numbers | None,
    threshold: Numbers | None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (torch.minimum(a, b), torch.maximum(a, b))
    # A box with no area overlaps nothing, not even its like, so each is made a point of its own.
    apart = torch.arange(boxes.shape[1], device=boxes.device).to(boxes.dtype)[:, None]
    corners = torch.where((high > low).all(-1, True), torch.cat([low, high], -1), apart)
    limits = threshold[0] if threshold else -torch.inf, -1, -1, overlap[0] if overlap else 0.0
    rows, sources, _ = multiclass_nms(corners, scores, None, *limits, True, 1.0, -1)
    source, label = sources[:, 0].long(), rows[:, 0].long()
    image = source // boxes.shape[1]
    group = image * scores.shape[1] + label
    rank = torch.arange(group.shape[0], device=boxes.device) - torch.searchsorted(group, group)
    return torch.stack([image, label, source % boxes.shape[1]], 1)[rank < (0 if most is None else most.reshape(()))]
