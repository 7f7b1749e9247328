"""Reductions."""

import torch

from stretto.aten.graph import Var
from stretto.builder.elementwise import reduce
from stretto.builder.value import Value, emit
from stretto.converters.registry import aten, converts
from stretto.ir import layers

Dims = list[int] | int | None


@converts(aten.mean.dim)
def mean(x: Value, dims: Dims, keepdim: bool) -> Value:
    return reduce("avg", x, dims, keepdim)


@converts(aten.mean.default)
def mean_of_all(x: Value) -> Value:
    return reduce("avg", x, None)


@converts(aten.sum.dim_IntList)
def total(x: Value, dims: Dims, keepdim: bool, *, out: Var) -> Value:
    return reduce("sum", x.to(out.dtype), dims, keepdim)


@converts(aten.sum.default)
def total_of_all(x: Value, *, out: Var) -> Value:
    return total(x, None, False, out=out)


@converts(aten.amax.default, aten.max.default)
def amax(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduce("max", x, dims, keepdim)


@converts(aten.amin.default, aten.min.default)
def amin(x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduce("min", x, dims, keepdim)


@converts(aten.cumsum.default)
def cumsum(x: Value, dim: int, *, out: Var) -> Value:
    x = x.to(out.dtype)
    x = x.widened() if x.dtype.is_floating_point else x.to(torch.int64)
    return emit(layers.CumSum(x.axis(dim)), x) if x.rank else x
