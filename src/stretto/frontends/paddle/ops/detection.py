"""The heads of detectors: anchors, boxes and their suppression."""

import math

import torch
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.values import Value
from stretto.targets.pytorch import nms


def _cells(x: Tensor) -> Tensor:
    """The column and row of each cell of a feature map: [height, width, 2]."""
    xs, ys = (torch.arange(size, dtype=x.dtype, device=x.device) for size in (x.shape[3], x.shape[2]))
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def _width_and_height(like: Tensor, x: Value) -> Tensor:
    return torch.stack([like.new_full((), x.shape[3]), like.new_full((), x.shape[2])])


@translates("multiclass_nms3")
def multiclass_nms3(
    boxes: Tensor,
    scores: Tensor,
    rois_num: Tensor | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Tensor, ...]:
    limits = score_threshold, nms_top_k, keep_top_k, nms_threshold, normalized, nms_eta, background_label
    return tuple(nms.multiclass_nms(boxes, scores, rois_num, *limits))


@translates("anchor_generator")
def anchor_generator(
    x: Tensor,
    *,
    anchor_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    stride: list[float],
    offset: float = 0.5,
) -> tuple[Tensor, Tensor]:
    corners = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        for size in anchor_sizes:
            half = (size / stride[0] * width - 1) / 2, (size / stride[1] * height - 1) / 2
            corners.append([-half[0], -half[1], *half])
    centres = ((_cells(x) + offset) * x.new_tensor(stride) - offset).repeat(1, 1, 2)
    anchors = centres.unsqueeze(2) + centres.new_tensor(corners)
    return anchors, centres.new_tensor(variances).expand(anchors.shape)


@translates("yolo_box")
def yolo_box(
    x: Tensor,
    img_size: Tensor,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Tensor, Tensor]:
    count = len(anchors) // 2
    cells = x[:, count * iou_aware :].unflatten(1, (count, 5 + class_num)).movedim(2, -1)
    confidence = cells[..., 4:5].sigmoid()
    if iou_aware:
        confidence = confidence ** (1 - iou_aware_factor) * x[:, :count, ..., None].sigmoid() ** iou_aware_factor
    grid = _width_and_height(x, x)
    image = img_size.flip(1).to(x.dtype).reshape(-1, 1, 1, 1, 2)
    within = cells[..., :2].sigmoid() * scale_x_y - (scale_x_y - 1) / 2
    centre = (_cells(x) + within) * image / grid
    extent = cells[..., 2:4].exp() * x.new_tensor(anchors).reshape(count, 1, 1, 2) * image / (grid * downsample_ratio)
    low, high = centre - extent / 2, centre + extent / 2
    if clip_bbox:
        low, high = low.clamp(min=0), torch.minimum(high, image - 1)
    weak = confidence < conf_thresh
    boxes, scores = torch.cat([low, high], -1), cells[..., 5:].sigmoid() * confidence
    return boxes.masked_fill(weak, 0).flatten(1, 3), scores.masked_fill(weak, 0).flatten(1, 3)


@translates("matrix_nms")
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Tensor, ...]:
    limits = score_threshold, nms_top_k, keep_top_k, post_threshold, gaussian_sigma if use_gaussian else None
    return tuple(nms.matrix_nms(boxes, scores, *limits, normalized, background_label))


@translates("nms")
def plain_nms(boxes: Tensor, *, threshold: float) -> Tensor:
    """The boxes come best first, and equal scores keep that order."""
    scores = boxes.new_ones(1, 1, boxes.shape[0])
    kept: Tensor = nms.multiclass_nms(boxes[None], scores, None, 0.0, -1, -1, threshold, True, 1.0, -1)[1]
    return kept.squeeze(1).long()


@translates("prior_box")
def prior_box(
    x: Tensor,
    image: Value,
    *,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    extents = []
    for index, size in enumerate(min_sizes):
        square, *oblong = ((size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios)
        large = [(math.sqrt(size * most), math.sqrt(size * most)) for most in max_sizes[index : index + 1]]
        extents += [square, *large, *oblong] if min_max_aspect_ratios_order else [square, *oblong, *large]
    whole, cells = _width_and_height(x, image), _width_and_height(x, x)
    centres = (_cells(x) + offset) * (x.new_tensor([step_w, step_h]) if step_w and step_h else whole / cells)
    half = x.new_tensor(extents) / 2
    boxes = torch.cat([(centres.unsqueeze(2) - half) / whole, (centres.unsqueeze(2) + half) / whole], -1)
    return boxes.clamp(0, 1) if clip else boxes, x.new_tensor(variances).expand(boxes.shape)


@translates("box_coder")
def box_coder(
    priors: Tensor,
    prior_variances: Tensor | None,
    target: Tensor,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int = 0,
    variance: list[float] | None = None,
) -> Tensor:
    edge, encodes = 0 if box_normalized else 1, code_type == "encode_center_size"
    spread = priors.new_tensor(variance or [1.0] * 4) if prior_variances is None else prior_variances
    if axis == 1 and not encodes:
        priors, spread = priors.unsqueeze(1), spread.unsqueeze(-2)
    extent = priors[..., 2:] - priors[..., :2] + edge
    centre = priors[..., :2] + extent / 2
    if encodes:
        low, high = target.unsqueeze(1).chunk(2, -1)
        return (
            torch.cat([((low + high) / 2 - centre) / extent, ((high - low + edge) / extent).abs().log()], -1) / spread
        )
    shift, growth = (target * spread).chunk(2, -1)
    centre, half = centre + shift * extent, growth.exp() * extent / 2
    return torch.cat([centre - half, centre + half - edge], -1)
