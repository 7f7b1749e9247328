"""Reductions, scans and sorting. An empty list of axes means all of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.frontends.paddle.ops.elementwise import as_declared
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.values import Number, Numbers


def _axes(x: Tensor, axis: Sequence[int] | None, reduce_all: bool = False) -> list[int]:
    return sorted({each % x.ndim for each in axis}) if axis and x.ndim and not reduce_all else list(range(x.ndim))


def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return x.mean(axes, keepdim)
    return torch.div(x.sum(axes, keepdim), math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _prod(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdim)
    return x


def _translate_reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @translates(name)
    def reduction(x: Tensor, axis: Numbers, *, keepdim: bool = False, reduce_all: bool = False, out: Type) -> Tensor:
        return as_declared(function(x, _axes(x, axis, reduce_all), keepdim) if x.ndim else x, out)


_REDUCTIONS: dict[str, Any] = {
    "all": torch.all, "any": torch.any, "max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin,
    "logsumexp": torch.logsumexp, "mean": _mean, "mean_all": _mean, "prod": _prod,
}  # fmt: skip
for _name, _function in _REDUCTIONS.items():
    _translate_reduction(_name, _function)


@translates("sum")
def total(x: Tensor, axis: Numbers, *, keepdim: bool = False, out: Type) -> Tensor:
    return x.sum(_axes(x, axis), keepdim, dtype=None if x.dtype == out.dtype and x.is_floating_point() else out.dtype)


@translates("p_norm")
def p_norm(x: Tensor, *, porder: float = 2.0, axis: int = -1, keepdim: bool = False, asvector: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, porder, _axes(x, [axis], asvector), keepdim)  # type: ignore[no-any-return]


@translates("frobenius_norm")
def frobenius_norm(x: Tensor, axis: Numbers, *, keep_dim: bool, reduce_all: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, 2, _axes(x, axis, reduce_all), keep_dim)  # type: ignore[no-any-return]


def _translate_position(name: str, function: Callable[..., Tensor]) -> None:
    @translates(name)
    def position(x: Tensor, axis: Number, *, keepdims: bool = False, flatten: bool = False, out: Type) -> Tensor:
        found = function(x.reshape(-1), 0).reshape([1] * len(out.shape)) if flatten else function(x, axis, keepdims)
        return as_declared(found, out)


_translate_position("argmax", torch.argmax)
_translate_position("argmin", torch.argmin)


def _scan(function: Callable[..., Tensor], first: int, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), first), x], axis).narrow(axis, 0, x.shape[axis])
    x = function(x, axis, dtype=x.dtype)
    return x.flip(axis) if reverse else x


@translates("cumsum")
def cumsum(x: Tensor, axis: Number, *, flatten: bool = False, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(torch.cumsum, 0, x.reshape(-1) if flatten else x, 0 if flatten else axis, exclusive, reverse)


@translates("cumprod")
def cumprod(x: Tensor, *, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(torch.cumprod, 1, x, dim, exclusive, reverse)


@translates("argsort")
def argsort(x: Tensor, *, axis: int = -1, descending: bool = False) -> tuple[Tensor, ...]:
    return tuple(torch.sort(x, dim=axis, descending=descending, stable=True))


@translates("topk")
def topk(x: Tensor, k: Number, *, axis: int = -1, largest: bool = True) -> tuple[Tensor, ...]:
    return tuple(torch.topk(x, k, axis, largest))


@translates("kthvalue")
def kthvalue(x: Tensor, *, k: int, axis: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    kth = [part.narrow(axis, k - 1, 1) for part in argsort(x, axis=axis)]
    return tuple(part if keepdim else part.squeeze(axis) for part in kth)


@translates("searchsorted")
def searchsorted(sorted_sequence: Tensor, values: Tensor, *, right: bool = False, out: Type) -> Tensor:
    return torch.searchsorted(sorted_sequence, values, right=right).to(out.dtype)


@translates("dist")
def dist(x: Tensor, y: Tensor, *, p: float = 2.0) -> Tensor:
    return p_norm(x - y, porder=p, asvector=True)


@translates("trace")
def trace(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2).sum(-1, dtype=x.dtype)
