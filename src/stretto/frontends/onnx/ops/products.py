"""Matrix products, convolutions and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.ops.shape import along
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Number, Numbers, surely


@translates("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@translates("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    a, c = a.mT if transA and a.ndim > 1 else a, c if beta else None
    if (alpha, beta, b.ndim) == (1, 1, 2) and a.is_floating_point() and (c is None or c.ndim == 1):
        weight = b if transB else b.mT
        if c is None or surely(c.shape[0] == weight.shape[0]):
            return F.linear(a, weight, c)
    y = a @ (b.mT if transB and b.ndim > 1 else b)
    y = y if alpha == 1 else y * alpha
    y = y if c is None else y + (c if beta == 1 else c * beta)
    return y if y.dtype == a.dtype else y.to(a.dtype)


@translates("Einsum")
def einsum(inputs: list[Tensor], *, equation: str) -> Tensor:
    y = torch.einsum(equation.replace(" ", ""), *inputs)
    return y if y.dtype == inputs[0].dtype else y.to(inputs[0].dtype)


@translates("Det")
def determinant(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32)).det().to(x.dtype)


def padding_pairs(
    auto_pad: str, pads: list[int] | None, sizes: Sequence[Any], spans: Sequence[int], strides: list[int]
) -> list[tuple[Any, Any]]:
    """The padding before and after each spatial axis, for windows that span so many elements."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        axes = zip(sizes, spans, strides, strict=True)
        return _halves([k - 1 if s == 1 else torch.sym_max(k - 1 - (n - 1) % s, 0) for n, k, s in axes], auto_pad)
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise ValueError(f"its `auto_pad` is '{auto_pad}'")
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * len(sizes)
    return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))


def _halves(totals: list[Any], auto_pad: str) -> list[tuple[Any, Any]]:
    return [(n // 2, n - n // 2) if auto_pad == "SAME_UPPER" else (n - n // 2, n // 2) for n in totals]


def spans_of(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]


def same_at_both_ends(pairs: list[tuple[Any, Any]]) -> list[int] | None:
    """The padding as PyTorch's ops take it, if they can."""
    even = all(isinstance(a, int) and isinstance(b, int) and a == b >= 0 for a, b in pairs)
    return [before for before, _ in pairs] if even else None


@translates("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
) -> Tensor:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pairs = padding_pairs(auto_pad, pads, x.shape[2:], spans_of(weight.shape[2:], dilations), strides)
    padding = same_at_both_ends(pairs)
    function = getattr(F, f"conv{rank}d")
    return function(x if padding else pad_ends(x, pairs), weight, bias, strides, padding or 0, dilations, group)  # type: ignore[no-any-return]


@translates("ConvTranspose")
def transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    group: int = 1,
) -> Tensor:
    rank, sizes = x.ndim - 2, x.shape[2:]
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    extra: list[Any] = output_padding or [0] * rank
    spans = spans_of(weight.shape[2:], dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [n * s for n, s in zip(sizes, strides, strict=True)]
        excess = [(n - 1) * s + k + e - m for n, s, k, e, m in zip(sizes, strides, spans, extra, wanted, strict=True)]
        pairs = _halves([torch.sym_max(n, 0) for n in excess], auto_pad)
        extra = [e + torch.sym_max(-n, 0) for e, n in zip(extra, excess, strict=True)]
    else:
        pairs = padding_pairs(auto_pad, pads, sizes, spans, strides)
    function, padding = getattr(F, f"conv_transpose{rank}d"), same_at_both_ends(pairs)
    if padding and all(isinstance(e, int) and e < s for e, s in zip(extra, strides, strict=True)):
        return function(x, weight, bias, strides, padding, extra, group, dilations)  # type: ignore[no-any-return]
    y = function(x, weight, None, strides, 0, 0, group, dilations)
    y = pad_ends(y, [(-before, more - after) for (before, after), more in zip(pairs, extra, strict=True)])
    return y if bias is None else y + along(bias, 1, x.ndim)


def _signal(x: Tensor) -> Tensor:
    """The last axis holds a real part, and perhaps an imaginary one."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@translates("DFT", constant="length axis")
def fourier(
    x: Tensor, length: Numbers | None, axis: Numbers | None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    dim = range(x.ndim)[axis[0] if axis else 1 if opset < 20 else -2]
    functions = (torch.fft.fft, torch.fft.rfft), (torch.fft.ifft, torch.fft.irfft)
    y = functions[inverse][onesided](_signal(x), length[0] if length else None, dim)
    return (torch.view_as_real(y) if y.is_complex() else y.unsqueeze(-1)).to(x.dtype)


@translates("STFT", constant="step length")
def short_time_fourier(
    x: Tensor, step: Number, window: Tensor | None, length: Numbers | None, *, onesided: int = 1
) -> Tensor:
    size = length[0] if length else x.shape[1] if window is None else window.shape[0]
    frames = (x if x.ndim == 3 else x[..., None]).unfold(1, size, step).mT
    return fourier(frames if window is None else frames * window[:, None], None, [2], onesided=onesided, opset=20)
