"""The quantise and dequantise ops that a model carries, as the arithmetic that they stand for."""

import torch

from stretto.errors import Unsupported
from stretto.graph.fused import Fused
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, remainder, unary
from stretto.targets.tensorrt.builder.layout import along, gather, iota, narrow
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, emit
from stretto.targets.tensorrt.converters.matmul import product
from stretto.targets.tensorrt.converters.registry import NAMED, Converter, aten, converts

_EXACT_TERMS = 512
"""float32 holds any sum of this many products of bytes."""


def _wide(number: Operand) -> Value:
    return as_value(number, torch.float32)


def _per_channel(x: Value, axis: int, scale: Value, zero: Value | None) -> tuple[Value, Operand]:
    if zero is not None and zero.dtype.is_floating_point:
        raise Unsupported("its zero points are floats")
    return along(scale, x.axis(axis), x.rank), 0 if zero is None else along(zero, x.axis(axis), x.rank)


def quantize(x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Value:
    inverse = 1 / scale if isinstance(scale, float) else 1 / _wide(scale)
    return minimum(maximum(unary("round", x.widened() * inverse) + _wide(zero), low), high)


def dequantize(steps: Value, scale: Operand, zero: Operand) -> Value:
    return (steps.widened() - _wide(zero)) * _wide(scale)


def quantize_per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Value:
    return quantize(x, *_per_channel(x, axis, scale, zero), low, high)


def dequantize_per_channel(steps: Value, scale: Value, zero: Value | None, axis: int) -> Value:
    return dequantize(steps, *_per_channel(steps, axis, scale, zero))


@converts(aten.fake_quantize_per_tensor_affine.default, aten.fake_quantize_per_tensor_affine.tensor_qparams)
def fake_quantize(x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Value:
    scale, zero = (_wide(number).reshape() for number in (scale, zero))
    return dequantize(quantize(x, scale, zero, low, high), scale, zero)


@converts(aten.fake_quantize_per_channel_affine.default)
def fake_quantize_per_channel(x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> Value:
    return dequantize_per_channel(quantize_per_channel(x, scale, zero, axis, low, high), scale, zero, axis)


@converts(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize_with_mask(x: Value, scale: float, zero: int, low: int, high: int) -> tuple[Value, None]:
    return fake_quantize(x, scale, zero, low, high), None


@converts(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_per_channel_with_mask(
    x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> tuple[Value, None]:
    return fake_quantize_per_channel(x, scale, zero, axis, low, high), None


def _int8_linear(x: Value, scale: float, steps: Value, scales: Value, bias: Value | None) -> Value:
    # TensorRT's scales are powers of two here, so that they are exact in any type.
    product = emit(layers.QuantizedMatMul("int8", 1 / 16, 1 / 128), x * (1 / 16 / scale), (steps / 128).ranked(x.rank))
    result = product * (scales.widened() * (scale * 16 * 128)).to(x.dtype)
    return result if bias is None else result + bias


@converts(aten._int_mm.default)
def int_mm(a: Value, b: Value) -> Value:
    a, b, depth = a.widened(), b.widened(), a.shape[1]
    if not isinstance(depth, int) or not depth:
        raise Unsupported("it sums over a dynamic or an empty axis")
    parts = [(start, min(_EXACT_TERMS, depth - start)) for start in range(0, depth, _EXACT_TERMS)]
    first, *rest = (product(narrow(a, 1, *part), narrow(b, 0, *part)).to(torch.int32) for part in parts)
    return sum(rest, first)


def _unfolded(x: Value) -> Value:
    """TensorRT folds nothing that follows a computed range (`FOLDED_WEIGHTS`)."""
    return gather(x.ranked(1), 0, iota(x.ranked(1).shape[0])).reshape(*x.shape)


def _unpacked(steps: torch.Tensor) -> Value:
    """Bytes, as the digits of int32 words. Each takes 2, 4 or 8 bits, as their range needs."""
    low, high = map(int, steps.aminmax())
    bits = next(bits for bits in (2, 4, 8) if high - low < 1 << bits)
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device="cpu")
    digits = torch.nn.functional.pad((steps.flatten() - low).view(torch.uint8), (0, -steps.numel() % len(shifts)))
    words = (digits.view(-1, 8 // bits) << shifts[: 8 // bits].byte()).sum(1, dtype=torch.uint8).view(torch.int32)
    shifted = binary("floor_div", Value(words[:, None]), _unfolded(Value(1 << shifts)))
    return narrow((remainder(shifted, 1 << bits) + low).reshape(-1), 0, 0, steps.numel()).reshape(*steps.shape)


def _stored(x: Value, meanings: Value | None) -> Value:
    assert x.data is not None
    held = _unpacked(x.data.cpu()) if x.data.dtype in (torch.int8, torch.uint8) else _unfolded(x)
    return held if meanings is None else gather(meanings, 0, held)


NAMED[str(Fused.INT8_LINEAR)] = Converter.of(_int8_linear)
NAMED[str(Fused.STORED)] = Converter.of(_stored)
for _name, _function in {
    "quantize_per_tensor.default": quantize,
    "quantize_per_tensor.tensor": quantize,
    "dequantize_per_tensor.default": dequantize,
    "dequantize_per_tensor.tensor": dequantize,
    "quantize_per_channel.default": quantize_per_channel,
    "dequantize_per_channel.default": dequantize_per_channel,
}.items():
    NAMED[f"quantized_decomposed.{_name}"] = Converter.of(_function)  # type: ignore[arg-type]
