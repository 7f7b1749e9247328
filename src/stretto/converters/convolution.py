"""Convolutions in one to three dimensions, plain and transposed."""

from collections.abc import Sequence

import torch

from stretto.aten.graph import Var
from stretto.builder.layout import along, narrow, pad
from stretto.builder.value import Value, emit
from stretto.converters.registry import aten, converts
from stretto.ir import layers
from stretto.ir.sizes import Size

Sizes = Sequence[Size] | int


def per_axis(given: Sizes, count: int) -> tuple[int, ...]:
    """Fixed sizes for `count` axes, where one stands for all."""
    numbers = [given] if isinstance(given, int) else [int(size) for size in given]
    return tuple(numbers * count if len(numbers) == 1 else numbers)


def _as_planar(x: Value, weight: Value) -> tuple[Value, Value]:
    """With a batch axis, and with two spatial axes at least: TensorRT has no 1-D convolution."""
    x = x.ranked(weight.rank)
    return (x.unsqueeze(2), weight.unsqueeze(2)) if weight.rank == 3 else (x, weight)


def _geometry(weight: Value, given: Sizes, neutral: int) -> tuple[int, ...]:
    return (neutral,) * (weight.rank == 3) + per_axis(given, weight.rank - 2)


@converts(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
@converts(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    *,
    out: Var,
) -> Value:
    steps, gaps = _geometry(weight, stride, 1), _geometry(weight, dilation, 1)
    before = after = _geometry(weight, 0 if isinstance(padding, str) else padding, 0)
    x, weight = _as_planar(x, weight)
    if padding == "same":
        totals = [gap * (int(size) - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    op = layers.Conv(steps, before, after, gaps, int(groups))
    return emit(op, x, weight, *([] if bias is None else [bias])).reshape(*out.shape)


def _dilated(weight: Value, gaps: tuple[int, ...]) -> Value:
    """The kernel with its dilation spelled out as zeros."""
    for axis, gap in enumerate(gaps, 2):
        size = weight.shape[axis]
        spread = pad(weight.unsqueeze(axis + 1), {axis + 1: (0, gap - 1)})
        weight = narrow(spread.reshape(*layers.replaced(weight.shape, axis, size * gap)), axis, 0, (size - 1) * gap + 1)
    return weight


@converts(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
def conv_transpose(
    x: Value, weight: Value, bias: Value | None, stride: Sizes, padding: Sizes, output_padding: Sizes,
    groups: int, dilation: Sizes, *, out: Var,
) -> Value:  # fmt: skip
    steps, gaps = _geometry(weight, stride, 1), _geometry(weight, dilation, 1)
    before = _geometry(weight, padding, 0)
    after = [crop - extra for crop, extra in zip(before, _geometry(weight, output_padding, 0), strict=True)]
    x, weight = _as_planar(x, weight)
    if x.dtype == torch.bfloat16:  # TensorRT-RTX 1.4 and 1.7 do not build it.
        x, weight = x.widened(), weight.widened()
    if max(steps) > 1 and max(gaps) > 1:  # Nor both at once.
        weight, gaps = _dilated(weight, gaps), (1,) * len(gaps)
    op = layers.Deconv(steps, before, tuple(max(crop, 0) for crop in after), gaps, int(groups))
    if bias is not None and min(after) >= 0:
        return emit(op, x, weight, bias.to(x.dtype)).reshape(*out.shape)
    # Output padding that reaches past the full result holds only the bias.
    result = pad(emit(op, x, weight), {axis: (0, max(-crop, 0)) for axis, crop in enumerate(after, 2)})
    return (result if bias is None else result + along(bias, 1, result.rank)).reshape(*out.shape)


@converts(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Value, weight: Value, bias: Value | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int, *, out: Var,
) -> Value:  # fmt: skip
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)
