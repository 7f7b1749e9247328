"""Quantised tensors, as the arithmetic that they stand for."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stretto.frontends.onnx.dtypes import CODES, GRIDS, carried
from stretto.frontends.onnx.ops.elementwise import cast_to
from stretto.frontends.onnx.ops.products import convolution
from stretto.frontends.onnx.ops.shape import along
from stretto.frontends.onnx.registry import translates

MAX_TERMS = 256
"""A sum of this many products of bytes is exact in float32. Neither TensorRT nor CUDA's PyTorch multiplies ints."""


def _spread(each: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, shaped to broadcast against `x`."""
    if block_size:
        return each.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return each.reshape(()) if each.numel() == 1 else along(each, axis, x.ndim) if each.ndim == 1 else each


def _rounded(steps: Tensor, zero: Tensor | None, code: int) -> Tensor:
    if code in GRIDS:
        dtype, low, high = GRIDS[code]
    else:
        dtype = carried(code)
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    steps = steps.round().float()
    return (steps if zero is None else steps + zero).clamp(low, high).to(dtype)


@translates("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Tensor:
    dtype = carried(precision) if precision else scale.dtype
    steps = x.to(dtype) / _spread(cast_to(scale, dtype), x, axis, block_size)
    code = output_dtype or CODES[torch.uint8 if zero is None else zero.dtype]
    return _rounded(steps, None if zero is None else _spread(zero, x, axis, block_size), code)


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return (x if zero is None else x.int() - _spread(zero.int(), x, axis, block_size)).float()


@translates("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    y = _centred(x, zero, axis, block_size) * _spread(cast_to(scale, torch.float32), x, axis, block_size)
    return cast_to(y, carried(output_dtype) if output_dtype else scale.dtype)


@translates("DynamicQuantizeLinear")
def quantize_to_fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.float().amin().clamp(max=0), x.float().amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, CODES[torch.uint8])
    return quantize(x, scale, zero), scale, zero


def _total(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, (part.round().int() for part in parts))


@translates("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    rows, columns = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    parts = zip(rows.split(MAX_TERMS, -1), columns.split(MAX_TERMS, -2 if b.ndim > 1 else 0), strict=True)
    return _total(left @ right for left, right in parts)


@translates("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, y, -2)
    return _rounded(y.float() * factor.float(), _spread(zero, y, -2), CODES[zero.dtype])


@translates("ConvInteger")
def convolution_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None,
    weight_zero: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
) -> Tensor:
    channels = max(MAX_TERMS // math.prod(weight.shape[2:]), 1)
    planes = _centred(x, x_zero, 1).unflatten(1, (group, -1)).split(channels, 2)
    convolve = functools.partial(
        convolution, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, group=group
    )
    parts = zip(planes, _centred(weight, weight_zero, 0).split(channels, 1), strict=True)
    return _total(convolve(part.flatten(1, 2), filters, None) for part, filters in parts)


@translates("QLinearConv")
def quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
) -> Tensor:
    y = convolution_integer(
        x, weight, x_zero, weight_zero, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, group=group
    )
    y = y if bias is None else y + along(bias, 1, y.ndim)
    return _rounded(y.float() * _spread(x_scale * weight_scale / scale, y, 1), zero.reshape(()), CODES[zero.dtype])
