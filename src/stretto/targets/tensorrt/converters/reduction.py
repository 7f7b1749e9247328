"""Reductions."""

from functools import partial
from typing import Literal

import torch

from stretto.graph.aten import Var
from stretto.targets.tensorrt.builder.elementwise import (
    Dims,
    axes_of,
    count_over,
    is_nan,
    maximum,
    reduce,
    unary,
    where,
)
from stretto.targets.tensorrt.builder.layout import along, iota
from stretto.targets.tensorrt.builder.ordering import least_place
from stretto.targets.tensorrt.builder.value import Value, as_value
from stretto.targets.tensorrt.converters.pooling import global_mean
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

Extreme = Literal["max", "min"]


@converts(aten.mean.dim)
def mean(x: Value, dims: Dims, keepdim: bool, *, out: Var) -> Value:
    pooled = global_mean(x, axes_of(x, dims)) if out.dtype == x.dtype else None
    return reduce("avg", x, dims, keepdim) if pooled is None else pooled.reshape(*out.shape)


@converts(aten.mean.default)
def mean_of_all(x: Value) -> Value:
    return reduce("avg", x, None)


@converts(aten.sum.dim_IntList)
def total(x: Value, dims: Dims, keepdim: bool, *, out: Var) -> Value:
    return reduce("sum", x.to(out.dtype), dims, keepdim)


@converts(aten.sum.default)
def total_of_all(x: Value, *, out: Var) -> Value:
    return total(x, None, False, out=out)


@converts(aten.prod.dim_int)
def product(x: Value, dims: Dims, keepdim: bool, *, out: Var) -> Value:
    return reduce("prod", x.to(out.dtype), dims, keepdim)


@converts(aten.prod.default)
def product_of_all(x: Value, *, out: Var) -> Value:
    return product(x, None, False, out=out)


@converts(aten.nansum.default)
def nansum(x: Value, dims: Dims, keepdim: bool, *, out: Var) -> Value:
    return total(where(is_nan(x), 0, x), dims, keepdim, out=out)


@converts(aten.nanmean.default)
def nanmean(x: Value, dims: Dims, keepdim: bool) -> Value:
    return reduce("sum", where(is_nan(x), 0, x), dims, keepdim) / reduce("sum", ~is_nan(x), dims, keepdim)


@converts(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: Value, dims: Dims) -> Value:
    return reduce("sum", x.to(torch.bool).to(torch.int64), dims)


@converts(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    if dims == []:  # For `any` and `all` alone, this means no axis rather than every axis.
        return x.to(torch.bool)
    # A sum, unlike a maximum, is defined for no elements. In float32 it cannot wrap round to zero.
    return reduce("sum", x.to(torch.bool).widened(), dims, keepdim) > 0


@converts(aten.all.default, aten.all.dim, aten.all.dims)
def all_(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ~any_(~x.to(torch.bool), dims, keepdim)


@converts(aten.amax.default, aten.max.default)
def amax(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduce("max", x, dims, keepdim)


@converts(aten.amin.default, aten.min.default)
def amin(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduce("min", x, dims, keepdim)


@converts(aten.aminmax.default)
def aminmax(x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _position_of(function: Extreme, x: Value, dim: int | None, keepdim: bool, *, out: Var) -> Value:
    """The first extreme element, or the first NaN. TensorRT's top-k promises neither."""
    x, dim = (x.reshape(-1), 0) if dim is None or not x.rank else (x, dim)
    positions = along(iota(x.shape[dim]), x.axis(dim), x.rank)
    return least_place(function, x, dim, positions, x.shape[dim]).reshape(*out.shape)


def _with_position(function: Extreme, x: Value, dim: int, keepdim: bool, *, out: tuple[Var, Var]) -> list[Value]:
    values = reduce(function, x, dim, keep=True).reshape(*out[0].shape)
    return [values, _position_of(function, x, dim, keepdim, out=out[1])]


converts(aten.argmax.default)(partial(_position_of, "max"))
converts(aten.argmin.default)(partial(_position_of, "min"))
converts(aten.max.dim)(partial(_with_position, "max"))
converts(aten.min.dim)(partial(_with_position, "min"))


@converts(aten.logsumexp.default, aten.special_logsumexp.default)
def logsumexp(x: Value, dims: Dims, *, out: Var) -> Value:
    x = x.widened()
    peak = reduce("max", x, dims, keep=True)
    peak = where(unary("isinf", peak), 0.0, peak)
    return (unary("log", reduce("sum", unary("exp", x - peak), dims, keep=True)) + peak).reshape(*out.shape)


def variance(x: Value, dims: Dims, correction: float | None, keepdim: bool = False) -> Value:
    centred = x.widened() - reduce("avg", x, dims, keep=True)
    count = as_value(count_over(x, axes_of(x, dims)), torch.float32)
    freedom = maximum(count - (1.0 if correction is None else float(correction)), 0)
    return reduce("sum", centred * centred, dims, keepdim) / freedom


def _spread(root: bool, with_mean: bool, x: Value, dims: Dims, correction: float | None, keepdim: bool) -> list[Value]:
    spread = variance(x, dims, correction, keepdim)
    return [unary("sqrt", spread) if root else spread, *[reduce("avg", x, dims, keepdim)] * with_mean]


def _spread_of_all(root: bool, with_mean: bool, x: Value, unbiased: bool) -> list[Value]:
    return _spread(root, with_mean, x, None, unbiased, False)


for _name in ("var", "std", "var_mean", "std_mean"):
    _packet, _kind = getattr(aten, _name), (_name.startswith("std"), _name.endswith("mean"))
    converts(_packet.correction, _packet.dim)(partial(_spread, *_kind))
    converts(_packet.default)(partial(_spread_of_all, *_kind))


def _primitive(function: Literal["sum", "prod", "max", "min"], x: Value, dims: Dims) -> Value:
    return reduce(function, x, dims)


converts(prims.sum.default)(partial(_primitive, "sum"))
converts(prims.prod.default)(partial(_primitive, "prod"))
converts(prims.amax.default)(partial(_primitive, "max"))
converts(prims.amin.default)(partial(_primitive, "min"))


@converts(prims.var.default)
def primitive_variance(x: Value, dims: Dims, correction: float | None) -> Value:
    return variance(x, dims, correction)
