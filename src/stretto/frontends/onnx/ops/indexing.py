"""Gathers, scatters, and the ops that pick elements by their values."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.known import counts
from stretto.frontends.onnx.ops.shape import along
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.values import Known, Value, as_tensor, surely

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
MAX_SORTED = 256
"""Up to this length, `TopK` sorts the whole axis, which orders equal values as ONNX does."""


def _from_start(index: Tensor, length: int) -> Tensor:
    return torch.where(index < 0, index + length, index).long()


@translates("Gather", moved="x")
def gather(x: Tensor, index: Value, *, axis: int = 0) -> Tensor:
    axis = range(x.ndim)[axis]
    if isinstance(index, Known) and not index.ndim:
        return x.select(axis, index.items[0])
    places = _from_start(as_tensor(index, x.device), x.shape[axis])
    if isinstance(x, torch.nn.Parameter) and x.is_floating_point() and (x.ndim, axis) == (2, 0):
        return F.embedding(places, x)
    before: Any = (slice(None),) * axis
    return x[*before, places] if places.ndim else x.index_select(axis, places[None]).squeeze(axis)


@translates("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(index, x.shape[axis]))


@translates("GatherND")
def gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    rank = index.ndim - 1
    batches = [along(torch.arange(x.shape[axis], device=x.device), axis, rank) for axis in range(batch_dims)]
    places = [*batches, *index.long().unbind(-1)]
    return x[tuple(places)] if rank else x[tuple(place[None] for place in places)][0]


@translates("Scatter", "ScatterElements")
def scatter(x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    index = _from_start(index, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, index, updates)
    if reduction == "mean" and not x.is_floating_point():  # The sum may not fit a narrow type.
        return x.long().scatter_reduce(axis, index, updates.long(), "mean").to(x.dtype)
    return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])


@translates("ScatterND")
def scatter_nd(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places = index.long().unbind(-1)
    if reduction == "none":
        return x.index_put(places, updates)
    row = torch.zeros_like(places[0])
    for place, length in zip(places, x.shape, strict=False):
        row = row * length + _from_start(place, length)
    rows = updates.reshape(row.numel(), math.prod(x.shape[len(places) :]))
    table = x.reshape(math.prod(x.shape[: len(places)]), rows.shape[1])
    return scatter(table, row.reshape(-1, 1).expand(rows.shape), rows, reduction=reduction).reshape(x.shape)


@translates("TensorScatter")
def write_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    index = along(torch.arange(update.shape[axis], device=cache.device), axis, cache.ndim)
    if starts is not None:
        index = index + along(starts, 0, cache.ndim)
    return cache.scatter(
        axis, (index % cache.shape[axis] if mode == "circular" else index).expand(update.shape), update
    )


@translates("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().t()


@translates("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@translates("TopK")
def top_k(x: Tensor, k: Value, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, ...]:
    (count,) = counts(k)
    torch._check(count <= x.shape[axis])
    if surely(x.shape[axis] <= MAX_SORTED) or not x.is_floating_point():
        return tuple(part.narrow(axis, 0, count) for part in x.sort(dim=axis, descending=bool(largest), stable=True))
    return tuple(x.topk(count, axis, bool(largest)))


@translates("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:  # noqa: A002
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.ndim)
    values, inverse, times = torch.unique(x, True, True, True, axis if x.ndim > 1 else None)
    places = torch.arange(x.shape[axis], device=x.device)
    first = torch.full_like(times, x.shape[axis]).scatter_reduce(0, inverse, places, "amin")
    if sorted:
        return values, first, inverse, times
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], times[order]
