"""Classification losses. PyTorch's own definitions of the other losses hold at every size."""

import torch

from stretto.graph.sizes import Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import reduce, where
from stretto.targets.tensorrt.builder.layout import along, gather
from stretto.targets.tensorrt.builder.value import Value, emit, equal
from stretto.targets.tensorrt.converters.activation import log_softmax
from stretto.targets.tensorrt.converters.registry import aten, converts

_NONE, _MEAN = 0, 1


def _class_axis(scores: Value) -> int:
    return min(scores.rank - 1, 1)


def _losses(scores: Value, target: Value, weight: Value | None, ignored: Size) -> tuple[Value, Value, Value]:
    """For each target: its weighted loss, its weight, and whether it counts."""
    axis = _class_axis(scores)
    target = target.to(torch.int64).reshape(*layers.replaced(scores.shape, axis))
    counts = ~equal(target, ignored)
    target = where(counts, target, 0)
    picked = emit(layers.GatherElements(axis), scores, target.unsqueeze(axis)).reshape(*target.shape)
    weights = where(counts, 1.0 if weight is None else gather(weight.widened(), 0, target), 0.0)
    return where(counts, -picked.widened() * weights, 0.0), weights, counts


def _reduced(losses: Value, weights: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    total = reduce("sum", losses, None)
    return total / reduce("sum", weights, None) if reduction == _MEAN else total


@converts(aten.nll_loss_nd.default, aten.nll_loss.default, aten.nll_loss2d.default)
def nll_loss(scores: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> Value:
    return _reduced(*_losses(scores, target, weight, ignored)[:2], reduction)


@converts(aten.cross_entropy_loss.default)
def cross_entropy(
    logits: Value, target: Value, weight: Value | None, reduction: int, ignored: Size, smoothing: float
) -> Value:
    axis = _class_axis(logits)
    scores, classes = log_softmax(logits, axis), logits.shape[axis]
    weighted = scores if weight is None else scores * along(weight.widened(), axis, scores.rank)
    if target.dtype.is_floating_point:  # The probabilities of the classes.
        target = target.widened() * (1 - smoothing) + smoothing / classes if smoothing else target.widened()
        losses = -reduce("sum", weighted * target, axis)
        return losses if reduction == _NONE else reduce("avg" if reduction == _MEAN else "sum", losses, None)
    losses, weights, counts = _losses(scores, target, weight, ignored)
    if smoothing:  # By a sum and not a mean (`WEIGHTED_MEAN`).
        losses = losses * (1 - smoothing) - where(counts, reduce("sum", weighted, axis), 0.0) * (smoothing / classes)
    return _reduced(losses, weights, reduction)
