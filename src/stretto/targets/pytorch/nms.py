"""Non-maximum suppression as Paddle's detectors end with it.

Each kind is an op of its own, so that a compiled model holds it as one step, and a saved one can name it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_PAIRS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}
_POLYGONS_AT_ONCE = 1 << 15


@torch.library.custom_op("stretto::multiclass_nms", mutates_args=())
def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    counts: Tensor | None,
    score_threshold: float,
    top_k: int,
    keep_top_k: int,
    overlap: float,
    normalized: bool,
    eta: float,
    background: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of (label, score, box) by image, label and score; where each came from; and each image's count.

    Takes boxes [images, boxes, 4] and scores [images, classes, boxes]. Or else each class has its own
    boxes, [boxes, classes, 4] with scores [boxes, classes], and `counts` says how many each image has.
    In place of 4 coordinates, a box may have those of 4 or more corners, as a rotated one does.
    """
    shared = scores.ndim == 3
    if shared:
        images = [(b.expand(s.shape[0], -1, -1), s) for b, s in zip(boxes, scores, strict=True)]
    else:
        parts = [len(scores)] if counts is None else counts.tolist()
        images = [(b.transpose(0, 1), s.T) for b, s in zip(boxes.split(parts), scores.split(parts), strict=True)]
    rows, sources, start = [scores.new_empty(0, 2 + boxes.shape[-1])], [scores.new_empty(0, dtype=torch.int64)], 0
    for corners, score in images:
        order, eligible = _candidates(score, score_threshold, top_k, background)
        ranked = corners.gather(1, order.unsqueeze(2).expand(-1, -1, corners.shape[2]))
        label, rank = _survivors(ranked, eligible, overlap, normalized, eta).nonzero().unbind(1)
        box = order[label, rank]
        if 0 <= keep_top_k < len(box):
            best = score[label, box].sort(descending=True, stable=True).indices[:keep_top_k].sort().values
            label, box = label[best], box[best]
        if not shared:  # In this form a label's boxes stay in the order given.
            by_place = (label * score.shape[1] + box).argsort()
            label, box = label[by_place], box[by_place]
        rows.append(torch.cat([label[:, None].to(score.dtype), score[label, box, None], corners[label, box]], 1))
        sources.append(start + box if shared else (start + box) * len(score) + label)
        start += score.shape[1]
    return _joined(rows, sources)


@torch.library.custom_op("stretto::matrix_nms", mutates_args=())
def matrix_nms(
    boxes: Tensor,
    scores: Tensor,
    score_threshold: float,
    top_k: int,
    keep_top_k: int,
    post_threshold: float,
    sigma: float | None,
    normalized: bool,
    background: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same results, by image and score. Overlaps lower a box's score, linearly or with a Gaussian's `sigma`."""
    rows, sources = [scores.new_empty(0, 6)], [scores.new_empty(0, dtype=torch.int64)]
    for image, (corners, score) in enumerate(zip(boxes, scores, strict=True)):
        order, eligible = _candidates(score, score_threshold, top_k, background)
        decayed = score.gather(1, order)
        for group in _groups(eligible):
            ratios = _overlaps(corners[order[group]].float(), normalized).triu_(1)
            own = ratios.amax(1).unsqueeze(2)
            decay = (1 - ratios) / (1 - own) if sigma is None else ((own**2 - ratios**2) * sigma).exp()
            decayed[group] *= decay.nan_to_num_(1.0).amin(1).clamp(max=1)
        label, rank = (eligible & (decayed > post_threshold)).nonzero().unbind(1)
        best = decayed[label, rank].argsort(descending=True, stable=True)[: keep_top_k if keep_top_k >= 0 else None]
        label, rank = label[best], rank[best]
        box = order[label, rank]
        rows.append(torch.cat([label[:, None].to(score.dtype), decayed[label, rank, None], corners[box]], 1))
        sources.append(image * len(corners) + box)
    return _joined(rows, sources)


def _shapes(boxes: Tensor, scores: Tensor, counts: Any, *limits: Any) -> tuple[Tensor, Tensor, Tensor]:
    kept = torch.library.get_ctx().new_dynamic_size()
    images = scores.shape[0] if scores.ndim == 3 else 1 if counts is None else counts.shape[0]
    return (
        scores.new_empty(kept, 2 + boxes.shape[-1]),
        scores.new_empty(kept, 1, dtype=torch.int32),
        scores.new_empty(images, dtype=torch.int32),
    )


multiclass_nms.register_fake(_shapes)
matrix_nms.register_fake(_shapes)


def _joined(rows: list[Tensor], sources: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each list starts with an empty part, which is no image's."""
    kept = torch.tensor([len(part) for part in rows[1:]], dtype=torch.int32, device=rows[0].device)
    return torch.cat(rows), torch.cat(sources).int().unsqueeze(1), kept


def _candidates(score: Tensor, threshold: float, top_k: int, background: int) -> tuple[Tensor, Tensor]:
    """For each class, its best boxes in order, and which of those places are really filled."""
    eligible = score > threshold
    if 0 <= background < len(score):
        eligible[background] = False
    most = int(eligible.sum(1).max()) if score.numel() else 0
    order = score.masked_fill(~eligible, -torch.inf).argsort(dim=1, descending=True, stable=True)
    order = order[:, : most if top_k < 0 else min(most, top_k)]
    return order, eligible.gather(1, order)


def _groups(eligible: Tensor) -> Sequence[Tensor]:
    """The classes that have candidates, in groups whose pairs of boxes fit in memory."""
    classes = eligible.any(1).nonzero().squeeze(1)
    pairs = _PAIRS_AT_ONCE.get(eligible.device.type, 1)
    return classes.split(max(pairs // eligible.shape[1] ** 2, 1)) if len(classes) else ()


def _survivors(boxes: Tensor, eligible: Tensor, overlap: float, normalized: bool, eta: float) -> Tensor:
    """Which of each class's boxes, best first, overlap no better box that survives."""
    kept = eligible.clone()
    for group in _groups(eligible):
        ratios, alive = _overlaps(boxes[group].float(), normalized).triu_(1), eligible[group]
        if eta < 1:  # The limit tightens with each survivor, so they are found one by one.
            limit = torch.full_like(ratios[:, 0, :1], overlap)
            for box in range(alive.shape[1]):
                alive[:, box] &= ~(alive[:, :box] & ~(ratios[:, :box, box] <= limit)).any(1)
                limit = torch.where(alive[:, box, None] & (limit > 0.5), limit * eta, limit)
        else:
            # Each round settles at least the next box in order, and in practice a few rounds settle all.
            clashes, before = (~(ratios <= overlap)).triu_(1), None
            while before is None or not torch.equal(before, alive):
                before, alive = alive, eligible[group] & ~(clashes & alive.unsqueeze(2)).any(1)
        kept[group] = alive
    return kept


def _overlaps(boxes: Tensor, normalized: bool) -> Tensor:
    """Intersection over union for every pair. Boxes in pixels include their last row and column."""
    if boxes.shape[2] > 4:
        return _polygon_overlaps(boxes.unflatten(2, (-1, 2)))
    edge = 0 if normalized else 1
    left, top, right, bottom = boxes.unbind(2)
    area = ((right - left + edge) * (bottom - top + edge)).masked_fill((right < left) | (bottom < top), 0)
    width, height = (
        torch.minimum(high[:, None], high[..., None]) - torch.maximum(low[:, None], low[..., None])
        for low, high in ((left, right), (top, bottom))
    )
    apart = left[:, None] > right[..., None]
    apart |= top[:, None] > bottom[..., None]
    common = width.add_(edge).mul_(height.add_(edge))
    return common.div_(area[:, None] + area[..., None] - common).masked_fill_(apart | apart.mT, 0)


def _polygon_overlaps(corners: Tensor) -> Tensor:
    """The same above the diagonal, for polygons [classes, boxes, corners, 2] whose edges do not cross."""
    low, high = corners.amin(2), corners.amax(2)
    near = (low[:, :, None] < high[:, None]).all(3)
    ratios = corners.new_zeros(near.shape)
    for pairs in (near & near.mT).triu_(1).nonzero().split(_POLYGONS_AT_ONCE):
        label, first, second = pairs.unbind(1)
        a, b = corners[label, first].double(), corners[label, second].double()
        areas, common = (_area(a), _area(b)), _common_area(a, b)
        ratio = (common / (areas[0] + areas[1] - common)).masked_fill((areas[0] == 0) | (areas[1] == 0), 0)
        ratios[label, first, second] = ratio.to(ratios.dtype)
    return ratios


def _area(corners: Tensor) -> Tensor:
    x, y = corners.unbind(2)
    return (x * (y.roll(1, 1) - y.roll(-1, 1))).sum(1).abs() / 2


def _common_area(a: Tensor, b: Tensor) -> Tensor:
    """Half the sum, over each pair of an edge of `a` and one of `b`, of the area that lies between the two.

    That area counts as negative where the edges run opposite ways. So no polygon is clipped, and none need be convex.
    """
    (ax, ay), (bx, by) = a[:, :, None].unbind(3), b[:, None].unbind(3)
    a_run, a_rise, b_run, b_rise = ax.roll(-1, 1) - ax, ay.roll(-1, 1) - ay, bx.roll(-1, 2) - bx, by.roll(-1, 2) - by
    left = torch.maximum(ax + a_run.clamp(max=0), bx + b_run.clamp(max=0))
    right = torch.minimum(ax + a_run.clamp(min=0), bx + b_run.clamp(min=0))
    start, end = (ay + (x - ax) / a_run * a_rise - by - (x - bx) / b_run * b_rise for x in (left, right))
    reach = start.abs() + end.abs()
    gap = torch.where(start * end < 0, (start**2 + end**2) / reach, reach) / 2
    between = torch.where(left < right, gap * (right - left) * (a_run * b_run).sign(), 0)
    return between.sum((1, 2)).abs() / 2
