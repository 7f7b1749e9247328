"""The parts of torchvision's detectors that ask how many boxes there are, or that are slow to trace."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.targets.pytorch.library import BATCHED_NMS


def batched_nms(original: Any, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    """Kept whole: it picks one of two methods by the count, and they round differently."""
    return BATCHED_NMS(boxes, scores, idxs, iou_threshold)


def decode(original: Any, self: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Any:
    anchors = torch.cat(boxes)
    if isinstance(anchors.shape[0], int):
        return original(self, rel_codes, boxes)
    codes = rel_codes.flatten(1) if rel_codes.ndim == 2 else rel_codes.reshape(anchors.shape[0], -1)
    return self.decode_single(codes, anchors).unflatten(1, (codes.shape[1] // 4, 4))


def level_scale(original: Any, feature: Tensor, original_size: list[Any]) -> float:
    """The power of two that is nearest to the ratio of the heights, found by tests that hold over a range of sizes."""
    ours, theirs, scale = feature.shape[-2] ** 2, original_size[0] ** 2, 1
    if ours > theirs:
        return float(original(feature, original_size))
    while 2 * ours * scale**2 < theirs:
        scale *= 2
    return 1 / scale


def align_by_level(
    original: Any, levels: list[Tensor], boxes: list[Tensor], size: Any, sampling_ratio: int, scales: Any, mapper: Any
) -> Any:
    if len(levels) == 1 or scales is None or mapper is None:
        return original(levels, boxes, size, sampling_ratio, scales, mapper)
    regions = torch.cat([F.pad(own, (1, 0), value=image) for image, own in enumerate(boxes)])
    chosen, pooled = mapper(boxes), levels[0].new_zeros(regions.shape[0], levels[0].shape[1], *size)
    for level, (features, scale) in enumerate(zip(levels, scales, strict=False)):
        rows = (chosen == level).nonzero()[:, 0]
        part = torch.ops.torchvision.roi_align(features, regions[rows], scale, *size, sampling_ratio, False)
        pooled = pooled.index_put((rows,), part.to(pooled.dtype))
    return pooled


def batch_images(original: Any, self: Any, images: list[Tensor], size_divisible: int = 32) -> Tensor:
    """The original writes into slices, which would have the whole detector traced a second time without writes."""
    larger: Any = torch.sym_max
    longest = (reduce(larger, (image.shape[axis] for image in images)) for axis in (1, 2))
    height, width = ((size + size_divisible - 1) // size_divisible * size_divisible for size in longest)
    return torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images])


def set_cell_anchors(original: Any, self: Any, dtype: torch.dtype, device: torch.device) -> None:
    """The original stores new tensors at each call, which would pass for a table that grows."""
    if any((anchors.dtype, anchors.device) != (dtype, device) for anchors in self.cell_anchors):
        original(self, dtype, device)
