"""The heads of detectors: anchors, boxes and their suppression."""

import math

import torch
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.paddle.values import Value
from stretto.runtime.nms import multiclass_nms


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
    return tuple(multiclass_nms(boxes, scores, rois_num, *limits))


@translates("anchor_generator")
def anchor_generator(
    x: Value,
    *,
    anchor_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    stride: list[float],
    offset: float = 0.5,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    corners = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        for size in anchor_sizes:
            half = (size / stride[0] * width - 1) / 2, (size / stride[1] * height - 1) / 2
            corners.append([-half[0], -half[1], *half])
    xs, ys = (
        torch.arange(count, dtype=x.dtype, device=device) * step + offset * (step - 1)
        for count, step in zip((x.shape[3], x.shape[2]), stride, strict=True)
    )
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy") * 2, -1)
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
    xs, ys = (torch.arange(size, dtype=x.dtype, device=x.device) for size in (x.shape[3], x.shape[2]))
    grid = torch.stack([x.new_full((), x.shape[3]), x.new_full((), x.shape[2])])
    image = img_size.flip(1).to(x.dtype).reshape(-1, 1, 1, 1, 2)
    within = cells[..., :2].sigmoid() * scale_x_y - (scale_x_y - 1) / 2
    centre = (torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1) + within) * image / grid
    extent = cells[..., 2:4].exp() * x.new_tensor(anchors).reshape(count, 1, 1, 2) * image / (grid * downsample_ratio)
    low, high = centre - extent / 2, centre + extent / 2
    if clip_bbox:
        low, high = low.clamp(min=0), torch.minimum(high, image - 1)
    weak = confidence < conf_thresh
    boxes, scores = torch.cat([low, high], -1), cells[..., 5:].sigmoid() * confidence
    return boxes.masked_fill(weak, 0).flatten(1, 3), scores.masked_fill(weak, 0).flatten(1, 3)
