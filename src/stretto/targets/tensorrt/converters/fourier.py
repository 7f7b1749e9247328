"""Fourier transforms: the whole of `torch.fft`, and the short-time transform with its inverse."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder import windows
from stretto.targets.tensorrt.builder.elementwise import unary, where
from stretto.targets.tensorrt.builder.fourier import transform
from stretto.targets.tensorrt.builder.layout import expand, full, gather, iota, narrow, pad
from stretto.targets.tensorrt.builder.pair import Pair
from stretto.targets.tensorrt.builder.value import Value, as_value, equal
from stretto.targets.tensorrt.converters.complex import converts_complex
from stretto.targets.tensorrt.converters.rearrange import col2im
from stretto.targets.tensorrt.converters.registry import aten, converts

Parts = list[Value]
"""A real part, and an imaginary one if there is any."""
_FORWARD, _INVERSE = -1, 1
_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)


def _parts(x: Value | Pair) -> Parts:
    return [part.widened() for part in ((x.real, x.imag) if isinstance(x, Pair) else (x,))]


def _joined(parts: Parts) -> Value | Pair:
    return Pair(*parts) if len(parts) == 2 else parts[0]


def _is_own_mirror(count: Size, length: Size) -> Value:
    """The frequencies at which a real signal's spectrum is real."""
    return equal(iota(count) * (iota(count) * 2 - length), 0)


def _along(parts: Parts, axis: int, length: Size, count: Size, sign: int, real: bool = False) -> Parts:
    """One axis, cut or padded to `length`. For a `real` result, `parts` are half of a spectrum."""
    if not sizes.known(parts[0].shape[axis] > 0):
        raise Unsupported("it transforms an axis that may be empty")
    given = sizes.minimum(parts[0].shape[axis], length // 2 + 1 if real else length)
    parts = [narrow(part.transpose(axis, -1), -1, 0, given) for part in parts]
    if real:
        alone = _is_own_mirror(given, length)
        parts = [where(alone, 0.0 if index else part, part * 2) for index, part in enumerate(parts)]
    results = transform(parts, length, count, sign, real)
    if len(parts) == 1 and not real:  # Rounding must not decide whether an angle is pi or minus pi.
        results[1] = where(_is_own_mirror(count, length), 0.0, results[1])
    return [part.transpose(axis, -1) for part in results]


def _transformed(
    parts: Parts, lengths: dict[int, Size], shape: Sequence[Size], sign: int, scaling: int, real: bool
) -> Parts:
    """The axes in `lengths`, of which the last is the one that may hold half of a spectrum."""
    axes = list(lengths)
    for axis in axes if real else reversed(axes):
        parts = _along(parts, axis, lengths[axis], shape[axis], sign, real and axis == axes[-1])
    if scaling == _UNSCALED:
        return parts
    total = as_value(math.prod(lengths.values()), torch.float32)
    return [part / (unary("sqrt", total) if scaling == _BY_ROOT else total) for part in parts]


def _fft(sign: int, x: Value | Pair, given: Any, dims: Any, norm: str | None, *, out: Var) -> Value | Pair:
    """Any function of `torch.fft`. The result's dtype and shape say which halves are left out."""
    parts, real = _parts(x), not out.dtype.is_complex
    given = given if given is None or isinstance(given, list | tuple) else [given]
    dims = range(-len(out.shape if given is None else given), 0) if dims is None else dims
    axes = [parts[0].axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    lengths = {
        axis: out.shape[axis] if real else parts[0].shape[axis] if length in (None, -1) else length
        for axis, length in zip(axes, given or [None] * len(axes), strict=True)
    }
    scaled_way = _FORWARD if norm == "forward" else _INVERSE
    scaling = _BY_ROOT if norm == "ortho" else _BY_LENGTH if sign == scaled_way else _UNSCALED
    return _joined(_transformed(parts, lengths, out.shape, sign, scaling, real))


for _kind in ("", "r", "h"):
    for _prefix, _sign in (("", _FORWARD), ("i", _INVERSE)):
        for _axes in ("", "2", "n"):
            converts_complex(getattr(aten, f"fft_{_prefix}{_kind}fft{_axes}").default)(partial(_fft, _sign))


def _primitive(sign: int, x: Value | Pair, dims: list[int], scaling: int, out: Var) -> Value | Pair:
    parts, real = _parts(x), not out.dtype.is_complex
    lengths = {dim: (out if real else parts[0]).shape[dim] for dim in dims}
    return _joined(_transformed(parts, lengths, out.shape, sign, scaling, real))


@converts_complex(aten._fft_r2c.default)
def from_real(x: Value, dims: list[int], scaling: int, *, out: Var) -> Value | Pair:
    return _primitive(_FORWARD, x, dims, scaling, out)


@converts_complex(aten._fft_c2r.default)
def to_real(z: Pair, dims: list[int], scaling: int, *, out: Var) -> Value | Pair:
    return _primitive(_INVERSE, z, dims, scaling, out)


@converts_complex(aten._fft_c2c.default)
def from_complex(z: Pair, dims: list[int], scaling: int, forward: bool, *, out: Var) -> Value | Pair:
    return _primitive(_FORWARD if forward else _INVERSE, z, dims, scaling, out)


def _centred(window: Value | Pair | None, width: "Size | None", length: Size) -> Parts:
    parts = [full((length if width is None else width,), 1, torch.float32)] if window is None else _parts(window)
    spare = length - parts[0].shape[0]
    return [pad(part, {0: (spare // 2, spare - spare // 2)}) for part in parts]


def _windowed(frames: Parts, window: Parts) -> Parts:
    if len(frames) == len(window) == 2:
        return _parts(Pair(*frames) * Pair(*window))
    return [frame * weight for frame in frames for weight in window]


@converts(aten.stft.default)
@converts_complex(aten.stft.default)
def stft(
    x: Value | Pair, length: Size, hop: "Size | None", width: "Size | None", window: Value | Pair | None,
    normalized: bool, onesided: object, as_complex: object, aligned: bool | None = None, *, out: Var,
) -> Value | Pair:  # fmt: skip
    if aligned:
        raise Unsupported("it aligns its frames to the window")
    *batch, bins, count = out.shape if out.dtype.is_complex else out.shape[:-1]
    places = windows.sliding(count, length, length // 4 if hop is None else hop)
    frames = _windowed([gather(part, -1, places) for part in _parts(x)], _centred(window, width, length))
    scaling = _BY_ROOT if normalized else _UNSCALED
    parts = _transformed(frames, {-1: length}, (*batch, count, bins), _FORWARD, scaling, real=False)
    spectrum = Pair(*(part.transpose(-1, -2) for part in parts))
    return spectrum if out.dtype.is_complex else spectrum.pack()


@converts_complex(aten.istft.default)
def istft(
    z: Pair, length: int, hop: int | None, width: int | None, window: Value | Pair | None, center: bool,
    normalized: bool, *, out: Var,
) -> Value | Pair:  # fmt: skip
    if isinstance(window, Pair):
        raise Unsupported("its window is complex")
    (weights,) = _centred(window, width, length)
    (*batch, _, count), hop = z.real.shape, length // 4 if hop is None else hop
    scaling, real = _BY_ROOT if normalized else _BY_LENGTH, not out.dtype.is_complex
    frames = _transformed(_parts(z), {len(batch): length}, (*batch, length, count), _INVERSE, scaling, real)
    total, start = length + hop * (count - 1), length // 2 if center else 0
    kept = sizes.minimum(out.shape[-1], total - start)

    def overlapped(pieces: Value) -> Value:
        lead = pieces.shape[:-2]
        summed = col2im(pieces, (1, total), (1, length), 1, 0, (1, hop), out=Var(pieces.dtype, (*lead, 1, total)))
        return narrow(summed.reshape(*lead, total), -1, start, kept)

    weights = weights.unsqueeze(1)
    envelope = overlapped(expand(weights * weights, (length, count)))
    signals = (overlapped(part * weights) / envelope for part in frames)
    return _joined([pad(signal, {len(batch): (0, out.shape[-1] - kept)}) for signal in signals])
