"""Non-maximum suppression as Paddle's detectors end with it: `torch.ops.stretto.multiclass_nms`.

It is an op of its own so that a compiled model holds it as one step, and a saved one can name it.
"""

from typing import Any

import torch
from torch import Tensor

_PAIRS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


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
    """
    shared = scores.ndim == 3
    if shared:
        images = [(b.expand(s.shape[0], -1, -1), s) for b, s in zip(boxes, scores, strict=True)]
    else:
        parts = [len(scores)] if counts is None else counts.tolist()
        images = [(b.transpose(0, 1), s.T) for b, s in zip(boxes.split(parts), scores.split(parts), strict=True)]
    rows, sources, start = [scores.new_empty(0, 6)], [scores.new_empty(0, dtype=torch.int64)], 0
    for corners, score in images:
        eligible = score > score_threshold
        if 0 <= background < len(score):
            eligible[background] = False
        most = int(eligible.sum(1).max()) if score.numel() else 0
        order = score.masked_fill(~eligible, -torch.inf).sort(dim=1, descending=True, stable=True).indices
        order = order[:, : most if top_k < 0 else min(most, top_k)]
        ranked = corners.gather(1, order.unsqueeze(2).expand(-1, -1, 4))
        label, rank = _survivors(ranked, eligible.gather(1, order), overlap, normalized, eta).nonzero().unbind(1)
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
    kept = torch.tensor([len(part) for part in rows[1:]], dtype=torch.int32, device=scores.device)
    return torch.cat(rows), torch.cat(sources).int().unsqueeze(1), kept


@multiclass_nms.register_fake
def _shapes(boxes: Tensor, scores: Tensor, counts: Tensor | None, *limits: Any) -> tuple[Tensor, Tensor, Tensor]:
    kept = torch.library.get_ctx().new_dynamic_size()
    images = scores.shape[0] if scores.ndim == 3 else 1 if counts is None else counts.shape[0]
    return (
        scores.new_empty(kept, 6),
        scores.new_empty(kept, 1, dtype=torch.int32),
        scores.new_empty(images, dtype=torch.int32),
    )


def _survivors(boxes: Tensor, eligible: Tensor, overlap: float, normalized: bool, eta: float) -> Tensor:
    """Which of each class's boxes, best first, overlap no better box that survives."""
    kept = eligible.clone()
    classes = eligible.any(1).nonzero().squeeze(1)
    if not len(classes):
        return kept
    for group in classes.split(max(_PAIRS_AT_ONCE.get(boxes.device.type, 1) // boxes.shape[1] ** 2, 1)):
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
