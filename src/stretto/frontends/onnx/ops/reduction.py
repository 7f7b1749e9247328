"""Reductions, running totals, and the ops that normalise by them."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.ops.elementwise import cast_to
from stretto.frontends.onnx.ops.shape import along, flatten
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.values import Number, Numbers, surely


def _widened(x: Tensor) -> Tensor:
    return cast_to(x, torch.promote_types(x.dtype, torch.float32))


def _extreme(x: Tensor, axes: list[int], keep: bool, largest: bool) -> Tensor:
    if x.dtype == torch.bool:
        return x.any(axes, keep) if largest else x.all(axes, keep)
    if any(surely(x.shape[axis] == 0) for axis in axes):
        ends = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        return torch.full_like(x.sum(axes, keep), ends[not largest], dtype=x.dtype)
    return x.amax(axes, keep) if largest else x.amin(axes, keep)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    return x.sum(axes, keep).div(math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keep)
    return x


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """The largest term is 1, and is kept out of the sum so that it does not swallow the small ones."""
    x = _widened(x)
    top = _extreme(x, axes, True, True).nan_to_num(0, 0, 0)
    largest = x == top
    rest = (x - top).exp().masked_fill(largest, 0).sum(axes, True) + (largest.sum(axes, True) - 1)
    y = top + rest.log1p()
    return y if keep else y.squeeze(axes)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _widened(x) - _extreme(x, [axis], True, True)
    return cast_to(shifted - _log_sum_exp(shifted, [axis], True), x.dtype)


def _reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @translates(name, constant="axes")
    def reduce(x: Tensor, axes: Numbers | None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not x.ndim or (noop_with_empty_axes and not axes):  # Each element is then reduced on its own.
            return cast_to(function(x.unsqueeze(0), [0], False), x.dtype)
        listed = sorted({range(x.ndim)[axis] for axis in axes or range(x.ndim)})
        return cast_to(function(x, listed, bool(keepdims)), x.dtype)


_reduction("ReduceMax", lambda x, axes, keep: _extreme(x, axes, keep, True))
_reduction("ReduceMin", lambda x, axes, keep: _extreme(x, axes, keep, False))
_reduction("ReduceMean", _mean)
_reduction("ReduceProd", _product)
_reduction("ReduceSum", torch.sum)
_reduction("ReduceL1", lambda x, axes, keep: x.abs().sum(axes, keep))
_reduction("ReduceL2", lambda x, axes, keep: _widened(x).square().sum(axes, keep).sqrt())
_reduction("ReduceSumSquare", lambda x, axes, keep: x.square().sum(axes, keep))
_reduction("ReduceLogSum", lambda x, axes, keep: _widened(x).sum(axes, keep).log())
_reduction("ReduceLogSumExp", _log_sum_exp)


def _place_of(name: str, function: Callable[..., Tensor]) -> None:
    @translates(name)
    def place(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))


_place_of("ArgMax", torch.argmax)
_place_of("ArgMin", torch.argmin)


def _running(name: str, function: Callable[..., Tensor], neutral: int) -> None:
    @translates(name, constant="axis")
    def running(x: Tensor, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        y = x.flip(axis) if reverse else x
        if exclusive:
            y = F.pad(y, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [1, -1], value=neutral)
        y = cast_to(function(y, axis), x.dtype)
        return y.flip(axis) if reverse else y


_running("CumSum", torch.cumsum, 0)
_running("CumProd", torch.cumprod, 1)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (along(torch.arange(x.shape[axis], device=x.device), axis, x.ndim) == x.argmax(axis, True)).to(x.dtype)


def _over_rows(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @translates(name)
    def normalized(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        axis = (1 if opset < 13 else -1) if axis is None else axis
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis)
        return function(flatten(x, axis=axis), 1).reshape(x.shape)  # A row was all the axes from this one on.


_over_rows("Softmax", torch.softmax)
_over_rows("LogSoftmax", _log_softmax)
_over_rows("Hardmax", _hardmax)


@translates("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    training_mode: int = 0,
    spatial: int = 1,
    outputs: int,
) -> Tensor:
    if training_mode or outputs > 1:
        raise NotImplementedError("it is in training mode; export the model for inference")
    rows = x if spatial or mean.ndim == 1 else x.flatten(1)
    parameters = (cast_to(each.flatten(), x.dtype) for each in (mean, variance, scale, bias))
    y = torch.nn.functional.batch_norm(rows, *parameters, eps=epsilon)  # type: ignore[misc,arg-type]
    return y if rows is x else y.reshape(x.shape)


@translates("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@translates("GroupNormalization")
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    if scale.shape[0] != x.shape[1]:  # Opset 18 had one for each group.
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


def _has_shape(x: Tensor | None, shape: Any) -> bool:
    return x is None or (x.ndim == len(shape) and all(surely(m == n) for m, n in zip(x.shape, shape, strict=True)))


@translates("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, *, axis: int = -1, epsilon: float = 1e-5, outputs: int
) -> tuple[Tensor, ...]:
    row = x.shape[axis:]
    if _has_shape(scale, row) and _has_shape(bias, row):
        y = F.layer_norm(x, row, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, row, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return (y,)
    variance, mean = torch.var_mean(x.float(), list(range(-len(row), 0)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


@translates("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return cast_to(F.rms_norm(x, list(x.shape[axis:]), eps=epsilon), scale.dtype) * scale


@translates("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return torch.where(norm == 0, 0, x / norm)


@translates("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = F.pad(_widened(x).square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    return cast_to(x / (squares.unfold(1, size, 1).mean(-1) * alpha + bias).pow(beta), x.dtype)
