"""Padding rules for the layers that compute. Before one mixes along an axis, its padding is made neutral."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, DType
from stretto.targets.tensorrt.layers.graph import Op, Tensor
from stretto.targets.tensorrt.padding.attention import FINITE
from stretto.targets.tensorrt.padding.capacity import capacity
from stretto.targets.tensorrt.padding.padder import (
    Axis,
    Factor,
    Padded,
    Padder,
    is_padded,
    lengths,
    pads,
    room,
    unknown,
)  # fmt: skip
from stretto.targets.tensorrt.quirks.fences import fence


def _filled(x: Padded, index: int, fill: float | str) -> Padded:
    return x.with_axis(x.tensor, index, tuple(Factor(f.size, fill if f.padded else None) for f in x.axes[index]))


def _are_scores(x: Padded) -> bool:
    return bool(x.axes) and any(factor.fill == FINITE for factor in x.axes[-1])


def _hiding(p: Padder, scores: Padded, bias: Tensor | None = None) -> Padded:
    """`scores + bias`, with minus infinity for padded keys. As an addend, the mask goes inside attention's kernel."""
    last, dtype = len(scores.axes) - 1, scores.tensor.dtype
    true = p.true_places({last: scores.axes[last]}, last + 1)
    addend = p.cast(p.emit(layers.Unary("log"), p.cast(true, DType.FLOAT16)), dtype)  # `SELECTED_MASK`
    if bias is not None:
        addend = p.compute("sum", p.emit(layers.Select(), true, bias, p.constant(0, dtype, last + 1)), addend)
    return _filled(Padded(p.compute("sum", scores.tensor, addend), unknown(scores.axes)), last, -math.inf)


@pads(layers.Cast)
def cast(p: Padder, op: layers.Cast, x: Padded) -> Padded:
    return Padded(p.emit(op, x.tensor), x.axes if {op.dtype, x.tensor.dtype} <= FLOATS else unknown(x.axes))


@pads(layers.Unary, layers.Activation, layers.Binary, layers.Select)
def elementwise(p: Padder, op: Op, *given: Padded) -> Padded:
    operands, axes = p.aligned(given, dict(enumerate(p.result)))
    first = operands[0]
    if _are_scores(first) and op == layers.Binary("sum"):
        return _hiding(p, Padded(first.tensor, tuple(axes.values())), operands[1].tensor)
    scales = _are_scores(first) and op == layers.Binary("prod") and math.prod(operands[1].tensor.shape) == 1
    return Padded(p.emit(op, *(x.tensor for x in operands)), first.axes if scales else tuple(axes.values()))


def _losing(dtype: DType, largest: bool) -> float:
    """The value that no other loses to."""
    if dtype in FLOATS:
        return -math.inf if largest else math.inf
    limits = np.iinfo(dtype.value)
    return limits.min if largest else limits.max


def _mean(p: Padder, x: Padded, op: layers.Reduce) -> Tensor:
    """In float32, in which the sum does not overflow."""
    wide = p.cast(p.masked(x, op.axes, 0).tensor, DType.FLOAT32)
    total = p.emit(replace(op, function="sum"), wide)
    count = p.number(math.prod(size for index in op.axes for size in lengths(x.axes[index])), DType.INT64)
    return p.compute("div", total, p.reshaped(p.cast(count, DType.FLOAT32), (1,) * total.rank))


@pads(layers.Reduce)
def reduce(p: Padder, op: layers.Reduce, x: Padded) -> Padded:
    dtype = x.tensor.dtype
    if op.function == "avg" and any(is_padded(x.axes[index]) for index in op.axes):
        result = p.cast(_mean(p, x, op), dtype)
    else:
        neutral = _losing(dtype, op.function == "max") if op.function in ("max", "min") else op.function == "prod"
        result = p.emit(op, p.masked(x, op.axes, neutral).tensor)
    kept = [(index, axis) for index, axis in enumerate(x.axes) if op.keep or index not in op.axes]
    return Padded(result, unknown((Factor(1),) if index in op.axes else axis for index, axis in kept))


@pads(layers.CumSum)
def cumsum(p: Padder, op: layers.CumSum, x: Padded) -> Padded:
    return Padded(p.emit(op, p.masked(x, [op.axis], 0).tensor), unknown(x.axes))


@pads(layers.TopK)
def top_k(p: Padder, op: layers.TopK, x: Padded) -> list[Padded]:
    """The padding comes after the true elements, and so loses a tie with them."""
    k, worst = p.size(op.k), _losing(x.tensor.dtype, op.largest)
    x = p.masked(p.compact(x, [op.axis]), [op.axis], worst)
    axes = unknown(x.with_axis(x.tensor, op.axis, (Factor(k),)).axes)
    return [
        p.placed(part, axes) for part in p.emit_all(replace(op, k=min(capacity(k), room(x.axes[op.axis]))), x.tensor)
    ]


@pads(layers.Softmax)
def softmax(p: Padder, op: layers.Softmax, x: Padded) -> Padded:
    if _are_scores(x) and op.axis == len(x.axes) - 1:
        x = _hiding(p, x)
    elif is_padded(x.axes[op.axis]) and x.tensor.shape[-2:-1] == (1,):  # `SWALLOWED_MASK`
        x = p.masked(x, [op.axis], -math.inf)
        p.layers += fence(x.tensor, p.layers[-1].origin)
        x = Padded(p.layers[-1].outputs[0], x.axes)
    return _filled(Padded(p.emit(op, p.masked(x, [op.axis], -math.inf).tensor), unknown(x.axes)), op.axis, 0)


@pads(layers.Normalize)
def normalize(p: Padder, op: layers.Normalize, *given: Padded) -> Padded:
    (x, scale, bias), axes = p.aligned(given, dict(enumerate(p.result)))
    if not any(is_padded(axes[index]) for index in op.axes):
        return Padded(p.emit(op, x.tensor, scale.tensor, bias.tensor), tuple(axes.values()))
    wide, gain, offset = (p.cast(part.tensor, DType.FLOAT32) for part in (x, scale, bias))
    mean = layers.Reduce("avg", op.axes, keep=True)
    centred = p.compute("sub", wide, _mean(p, x, mean))
    variance = _mean(p, Padded(p.compute("prod", centred, centred), unknown(x.axes)), mean)
    spread = p.emit(layers.Unary("sqrt"), p.compute("sum", variance, p.constant(op.epsilon, wide.dtype, wide.rank)))
    result = p.compute("sum", p.compute("prod", p.compute("div", centred, spread), gain), offset)
    return Padded(p.cast(result, x.tensor.dtype), tuple(axes.values()))


@pads(layers.MatMul, layers.WideMatMul, layers.QuantizedMatMul)
def matmul(p: Padder, op: Op, *given: Padded) -> Padded:
    """Both operands are masked, since zero times NaN is NaN."""
    (a, b), batch = p.aligned(given, dict(enumerate(p.result[:-2])))
    rows, last = len(batch), len(batch) + 1
    summed, columns = (last, rows) if getattr(op, "transpose_b", True) else (rows, last)
    if room(a.axes[last]) < room(b.axes[summed]) or not is_padded(b.axes[summed]):
        a = p.as_axis(a, last, b.axes[summed])
    a, b = p.masked(a, [last], 0), p.masked(p.as_axis(b, summed, a.axes[last]), [summed], 0)
    axes: tuple[Axis, ...] = unknown((*batch.values(), a.axes[rows], b.axes[columns]))
    if isinstance(op, layers.WideMatMul):
        return _filled(Padded(p.emit(op, a.tensor, p.masked(b, [columns], 0).tensor), axes), last, FINITE)
    if p.layer in p.early.projections:
        zeros = (tuple(f if f.fill == 0 else Factor(f.size) for f in axis) for axis in a.axes[:last])
        axes = (*(own if is_padded(own) else axis for own, axis in zip(zeros, axes, strict=False)), axes[last])
    left, right = a.tensor, b.tensor
    if 1 in (left.shape[rows], right.shape[columns]) and left.shape[last] in range(2, layers.SHALLOW):
        left = p.fitted(left, layers.replaced(left.shape, last, layers.SHALLOW))
        right = p.fitted(right, layers.replaced(right.shape, summed, layers.SHALLOW))
    return Padded(p.emit(op, left, right), axes)


@pads(layers.HideLater)
def hide_later(p: Padder, op: layers.HideLater, scores: Padded) -> Padded:
    last = len(scores.axes) - 1
    scores = p.compact(scores, [last - 1, last])
    hidden = p.emit(layers.HideLater(*scores.tensor.shape[-2:]), scores.tensor)
    result = Padded(hidden, unknown(scores.axes))
    if lengths(scores.axes[-2]) == lengths(scores.axes[-1]):  # Every padded key comes after every true query.
        return _filled(result, last, -math.inf)
    return result.with_axis(hidden, last, scores.axes[last]) if scores.axes[last][0].fill != 0 else result


def _slide(p: Padder, op: Any, x: Padded, edge: float, reaches: list[bool], *weights: Padded) -> Padded:
    """`reaches` says for each spatial axis whether a true result can be touched by the padding."""
    x = p.compact(x, range(2, len(x.axes)))
    x = p.masked(Padded(x.tensor, unknown(x.axes)), [index for index, does in enumerate(reaches, 2) if does], edge)
    result = p.emit(op, x.tensor, *(weight.tensor for weight in weights))
    channels = (Factor(p.result[1]),) if weights else x.axes[1]
    return p.placed(result, (*unknown((x.axes[0], channels)), *((Factor(size),) for size in p.result[2:])))


@pads(layers.Conv)
def convolution(p: Padder, op: layers.Conv, x: Padded, kernel: Padded, *bias: Padded) -> Padded:
    """A fast algorithm mixes the inputs of neighbouring windows, so overlapping windows count as reaching."""
    axes = zip(op.after, op.extents(x.tensor, kernel.tensor), op.stride, strict=True)
    return _slide(p, op, x, 0, [after > 0 or extent > step for after, extent, step in axes], kernel, *bias)


@pads(layers.Pool)
def pool(p: Padder, op: layers.Pool, x: Padded) -> Padded:
    return _slide(p, op, x, -math.inf if op.function == "max" else 0, [after > 0 for after in op.after])
