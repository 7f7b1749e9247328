"""Norms. Statistics are float32 whatever the input is."""

import torch

from stretto.graph.aten import Var
from stretto.graph.sizes import Expr, Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import reduce, unary
from stretto.targets.tensorrt.builder.layout import along, expand, full
from stretto.targets.tensorrt.builder.value import Value, as_value, emit
from stretto.targets.tensorrt.converters.registry import aten, converts


def _moments(x: Value, axes: list[int], eps: float) -> tuple[Value, Value]:
    """The mean and the standard deviation."""
    mean = reduce("avg", x, axes, keep=True)
    centred = x.widened() - mean
    return mean, unary("sqrt", reduce("avg", centred * centred, axes, keep=True) + eps)


def _standardized(x: Value, axes: list[int], eps: float) -> Value:
    mean, deviation = _moments(x, axes, eps)
    return (x.widened() - mean) / deviation


def _statistics(x: Value, axes: list[int], eps: float, shape: Shape) -> list[Value]:
    """What the native forms return beside the result: the mean, and one over the deviation."""
    mean, deviation = _moments(x, axes, eps)
    return [mean.reshape(*shape), (1 / deviation).reshape(*shape)]


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(x: Value, *vectors: Value | None) -> list[Value | None]:
    return [None if vector is None else along(vector.widened(), 1, x.rank) for vector in vectors]


@converts(aten.layer_norm.default)
def layer_norm(x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float) -> Value:
    axes = list(range(x.rank - len(shape), x.rank))
    if any(isinstance(size, Expr) for size in shape):
        return _affine(_standardized(x, axes, eps), weight, bias)
    ranked = x.ranked(max(x.rank, len(shape) + 1))
    scale, shift = (
        expand(as_value(default if given is None else given, x.dtype), shape).ranked(ranked.rank)
        for given, default in ((weight, 1), (bias, 0))
    )
    normalize = layers.Normalize(tuple(range(ranked.rank - len(shape), ranked.rank)), eps)
    return emit(normalize, ranked, scale, shift).reshape(*x.shape)


@converts(aten.native_layer_norm.default)
def native_layer_norm(
    x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float, *, out: tuple[Var, ...]
) -> list[Value]:
    return [layer_norm(x, shape, weight, bias, eps), *_statistics(x, list(range(-len(shape), 0)), eps, out[1].shape)]


@converts(aten.rms_norm.default)
def rms_norm(x: Value, shape: list[Size], weight: Value | None, eps: float | None) -> Value:
    wide = x.widened()
    squares = reduce("avg", wide * wide, range(-len(shape), 0), keep=True)
    return _affine(
        wide / unary("sqrt", squares + (torch.finfo(torch.float32).eps if eps is None else eps)), weight, None
    )


@converts(aten.batch_norm.default)
def batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value | None, variance: Value | None,
    training: bool, momentum: float, eps: float,
) -> Value:  # fmt: skip
    weight, bias, mean, variance = _per_channel(x, weight, bias, mean, variance)
    if training or mean is None or variance is None:
        return _affine(_standardized(x, [0, *range(2, x.rank)], eps), weight, bias)
    scale = _affine(unary("recip", unary("sqrt", variance + eps)), weight, None)
    return _affine(x.widened() - mean, scale, bias)


@converts(aten.native_batch_norm.default)
def native_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value | None, variance: Value | None,
    training: bool, momentum: float, eps: float, *, out: tuple[Var, ...],
) -> list[Value]:  # fmt: skip
    result = batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    if training or mean is None or variance is None:
        return [result, *_statistics(x, [0, *range(2, x.rank)], eps, out[1].shape)]
    if 0 in out[1].shape:  # On a CPU, PyTorch does not return the statistics that it was given.
        return [result, *(full(var.shape, 0, var.dtype) for var in out[1:])]
    return [result, mean, 1 / unary("sqrt", variance.widened() + eps)]


@converts(aten._native_batch_norm_legit_no_training.default)
def frozen_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, eps: float,
    *, out: tuple[Var, ...],
) -> list[Value]:  # fmt: skip
    return native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps, out=out)


@converts(aten._native_batch_norm_legit.no_stats)
def stateless_batch_norm(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float,
    *, out: tuple[Var, ...],
) -> list[Value]:  # fmt: skip
    return native_batch_norm(x, weight, bias, None, None, True, momentum, eps, out=out)


@converts(aten.instance_norm.default)
def instance_norm(
    x: Value, weight: Value | None, bias: Value | None, mean: Value | None, variance: Value | None,
    from_input: bool, momentum: float, eps: float,
) -> Value:  # fmt: skip
    if not from_input:
        return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    return _affine(_standardized(x, list(range(2, x.rank)), eps), *_per_channel(x, weight, bias))


@converts(aten.group_norm.default)
def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    standard = _standardized(grouped, list(range(2, grouped.rank)), eps).reshape(*x.shape)
    return _affine(standard, *_per_channel(x, weight, bias))


@converts(aten.native_group_norm.default)
def native_group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> list[Value]:
    grouped = x.reshape(batch, groups, channels // groups * area)
    return [group_norm(x, groups, weight, bias, eps), *_statistics(grouped, [2], eps, (batch, groups))]
