"""Pooling and its inverses. ONNX allows windows that PyTorch does not, and those are padded by hand."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.ops.products import padding_pairs, same_at_both_ends, spans_of
from stretto.frontends.onnx.ops.shape import along
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Numbers


class _Windows:
    def __init__(
        self, x: Tensor, kernel: list[int], strides: Any, dilations: Any, auto_pad: str, pads: Any, ceil_mode: int
    ) -> None:
        self.rank, self.kernel, self.sizes = len(kernel), kernel, x.shape[2:]
        self.strides, self.dilations = strides or [1] * self.rank, dilations or [1] * self.rank
        self.spans, self.ceil = spans_of(kernel, self.dilations), bool(ceil_mode) and not auto_pad.startswith("SAME")
        self.pairs = padding_pairs(auto_pad, pads, self.sizes, self.spans, self.strides)
        even = same_at_both_ends(self.pairs)
        self.native = even if even and all(2 * p <= k for p, k in zip(even, kernel, strict=True)) else None
        """The padding to give PyTorch's op, if it takes it."""

    def padding(self) -> list[tuple[Any, Any]]:
        """Enough that each window lies within. Rounding up adds no window that starts past the input."""
        if not self.ceil:
            return self.pairs
        pairs = []
        for n, k, s, (before, after) in zip(self.sizes, self.spans, self.strides, self.pairs, strict=True):
            last = torch.sym_min((n + before + after - k + s - 1) // s, (n + before - 1) // s)
            pairs.append((before, last * s + k - n - before))
        return pairs

    def means(self, padded: Tensor) -> Tensor:
        if set(self.dilations) == {1}:
            return getattr(F, f"avg_pool{self.rank}d")(padded, self.kernel, self.strides)  # type: ignore[no-any-return]
        for axis, (k, s, d) in enumerate(zip(self.spans, self.strides, self.dilations, strict=True), 2):
            padded = padded.unfold(axis, k, s)[..., ::d].mean(-1)
        return padded


@translates("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
    outputs: int,
) -> tuple[Tensor, ...]:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    pool, floats = getattr(F, f"max_pool{windows.rank}d"), x if x.is_floating_point() else x.float()
    added = [(0, 0)] * windows.rank if windows.native else windows.padding()
    padded = pad_ends(floats, added, -math.inf)
    options = kernel_shape, windows.strides, windows.native or 0, windows.dilations
    found = pool(padded, *options, ceil_mode=bool(windows.native) and windows.ceil, return_indices=outputs > 1)
    if outputs == 1:
        return (found if floats is x else found.to(x.dtype),)
    values, place = found
    index = torch.arange(x.shape[0] * x.shape[1], device=x.device).reshape(*x.shape[:2], *[1] * windows.rank)
    for axis in sorted(range(windows.rank), reverse=bool(storage_order)):
        coordinate = place // math.prod(padded.shape[axis + 3 :]) % padded.shape[axis + 2] - added[axis][0]
        index = index * x.shape[axis + 2] + coordinate
    return values.to(x.dtype), index


@translates("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    if ceil_mode and count_include_pad and set(windows.dilations) != {1}:
        raise NotImplementedError("with dilations, `ceil_mode` and `count_include_pad`, runtimes differ on its divisor")
    if windows.native and set(windows.dilations) == {1} and windows.rank < 3:
        pool = getattr(F, f"avg_pool{windows.rank}d")
        return pool(x, kernel_shape, windows.strides, windows.native, windows.ceil, bool(count_include_pad))  # type: ignore[no-any-return]
    added, counted = windows.padding(), x.new_ones(1, 1, *windows.sizes)
    rest = added
    if count_include_pad:  # But not what rounding up adds.
        counted = pad_ends(counted, windows.pairs, 1)
        rest = [(0, total - given) for (_, total), (_, given) in zip(added, windows.pairs, strict=True)]
    return windows.means(pad_ends(x, added)) / windows.means(pad_ends(counted, rest))


@translates("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    auto_pad: str = "NOTSET",
    pads: list[int] | None = None,
    ceil_mode: int = 0,
    p: float = 2,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    return (windows.means(pad_ends(x.abs().pow(p), windows.padding())) * math.prod(kernel_shape)).pow(1 / p)


@translates("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), True) if x.ndim > 2 else x


@translates("GlobalMaxPool")
def global_max(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), True) if x.ndim > 2 else x


@translates("GlobalLpPool")
def global_lp(x: Tensor, *, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True) if x.ndim > 2 else x.abs()


@translates("MaxUnpool", constant="output_shape")
def max_unpool(
    x: Tensor,
    index: Tensor,
    output_shape: Numbers | None,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    windows = _Windows(x, kernel_shape, strides, None, "NOTSET", pads, 0)
    axes = zip(windows.sizes, kernel_shape, windows.strides, windows.pairs, strict=True)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - sum(pair) for n, k, s, pair in axes)]
    return x.new_zeros(math.prod(shape)).scatter(0, index.flatten(), x.flatten()).reshape(shape)


@translates("Col2Im", constant="image block")
def fold(
    x: Tensor,
    image: Numbers,
    block: Numbers,
    *,
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
) -> Tensor:
    """Adds each element of each block at its place in the padded image."""
    rank = len(image)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pairs = padding_pairs("NOTSET", pads, image, block, strides)
    padded = [n + sum(pair) for n, pair in zip(image, pairs, strict=True)]
    place = x.new_zeros((), dtype=torch.int64)
    for axis, (n, k, s, d) in enumerate(zip(padded, block, strides, dilations, strict=True)):
        taps, starts = torch.arange(k, device=x.device) * d, torch.arange(0, n - (k - 1) * d, s, device=x.device)
        place = place * n + along(taps, axis, 2 * rank) + along(starts, rank + axis, 2 * rank)
    columns = x.reshape(x.shape[0], -1, place.numel())
    y = x.new_zeros(*columns.shape[:2], math.prod(padded)).index_add(2, place.flatten(), columns)
    return pad_ends(y.unflatten(2, padded), [(-before, -after) for before, after in pairs])
