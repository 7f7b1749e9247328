"""The discrete Fourier transform of the last axis, as matrix products that keep float32's precision."""

import math

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import remainder, unary, where
from stretto.targets.tensorrt.builder.layout import concat, iota, narrow, pad
from stretto.targets.tensorrt.builder.pair import Pair
from stretto.targets.tensorrt.builder.value import Value, emit

_ONE_STAGE = 512
"""A longer transform is made of two shorter ones, if its length is fixed and not a prime."""
MAX_MATRIX = 2048
"""The longest that one matrix may do. Its size is the square of this."""
MAX_LENGTH = 1 << 20


def _split(x: Value) -> tuple[Value, Value]:
    """Two terms that add up to `x`, of which the first has no more bits than TF32 keeps."""
    if x.data is not None:
        rounded = (x.data + x.data * 8192) - x.data * 8192
        return Value(rounded), Value(x.data - rounded)
    shifted = where(abs(x) < 1e34, x, 0.0) * 8192  # Exact, so a fused multiply-add below gives the same.
    high = (x + shifted) - shifted
    return high, x - high


def _stacked(parts: list[Value], axis: int) -> Value:
    if all(part.data is not None for part in parts):
        return Value(torch.stack([part.data for part in parts if part.data is not None], axis))
    return concat([part.unsqueeze(axis) for part in parts], axis)


def _precise_product(rows: list[Value], matrices: list[Value]) -> Value:
    """The sum of each `row @ matrix`, in one product. Only the product of the two low terms is left out."""
    left, right = [], []
    for row, matrix in zip(rows, matrices, strict=True):
        (row_high, row_low), (high, low) = _split(row), _split(matrix)
        left += [row_low, row_high, row_high]
        right += [high, low, high]
    batch, depth, width = rows[0].shape[:-1], len(left) * rows[0].shape[-1], matrices[0].shape[1]
    a, b = _stacked(left, -2).reshape(math.prod(batch), depth), _stacked(right, 0).reshape(depth, width)
    return emit(layers.MatMul(), a, b).reshape(*batch, width)


def _roots(rows: Size, columns: Size, length: Size, sign: int) -> tuple[Value, Value, Value]:
    """The cosine, the sine and minus the sine of `sign * 2 pi * row * column / length`."""
    if all(isinstance(size, int) for size in (rows, columns, length)):
        steps = torch.outer(*(torch.arange(int(size), device="cpu") for size in (rows, columns))) % int(length)
        angles = steps.double() * (sign * 2 * math.pi / int(length))
        return Value(angles.cos().float()), Value(angles.sin().float()), Value(-angles.sin().float())
    # Whole turns are taken off exactly, since a large angle has few bits left for its fraction.
    centred = remainder(iota(rows).unsqueeze(1) * iota(columns) + length // 2, length) - length // 2
    angle = centred.widened() * (sign * 2 * math.pi) / length
    return unary("cos", angle), unary("sin", angle), -unary("sin", angle)


def _by_matrix(parts: list[Value], length: Size, count: Size, sign: int, real: bool) -> list[Value]:
    if (most := sizes.bounds(length)[1]) > MAX_MATRIX:
        kind = "a prime factor of its length is" if isinstance(length, int) else "its length varies up to"
        raise Unsupported(f"{kind} {most}, and an engine's limit for that is {MAX_MATRIX}")
    cos, sin, minus_sin = _roots(parts[0].shape[-1], count, length, sign)
    results = 1 if real else 2
    blocks = [[cos, sin], [minus_sin, cos]][: len(parts)]
    matrices = [_stacked(block[:results], 1).reshape(cos.shape[0], results * count) for block in blocks]
    batch = parts[0].shape[:-1]
    both = _precise_product(parts, matrices).reshape(*batch, results, count)
    return [narrow(both, -2, index, 1).reshape(*batch, count) for index in range(results)]


def transform(parts: list[Value], length: Size, count: Size, sign: int, real: bool = False) -> list[Value]:
    """The first `count` sums of `x[j] * exp(sign * 2 pi i * j * k / length)`, where `x` ends in zeros if it is short.

    `parts` are the real part of `x`, and its imaginary part if it has one. So is the result, unless only the `real`
    part is wanted.
    """
    if not isinstance(length, int) or length <= _ONE_STAGE:
        return _by_matrix(parts, length, count, sign, real)
    if length > MAX_LENGTH:
        raise Unsupported(f"its length is {length}, and an engine's limit is {MAX_LENGTH}")
    first = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if first == 1:
        return _by_matrix(parts, length, count, sign, real)
    # Cooley and Tukey's step: transform the columns of a table, turn each entry, and transform its rows.
    batch, second = parts[0].shape[:-1], length // first
    whole = (pad(part, {part.rank - 1: (0, length - part.shape[-1])}) for part in parts)
    tables = [part.reshape(math.prod(batch), first, second).transpose(1, 2) for part in whole]
    turned = Pair(*transform(tables, first, first, sign)) * Pair(*_roots(second, first, length, sign)[:2])
    kept = -(-count // first)
    rows = transform([turned.real.transpose(1, 2), turned.imag.transpose(1, 2)], second, kept, sign, real)
    return [narrow(part.transpose(1, 2).reshape(*batch, kept * first), -1, 0, count) for part in rows]
