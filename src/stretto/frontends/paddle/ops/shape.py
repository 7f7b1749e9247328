"""Ops that rearrange, join, split and pad tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Number, Numbers, Value, converted, surely


def channels_first(x: Tensor, data_format: str) -> Tensor:
    return x.movedim(-1, 1) if data_format.endswith("C") else x


def in_format(x: Tensor, data_format: str) -> Tensor:
    return x.movedim(1, -1) if data_format.endswith("C") else x


@translates("reshape")
def reshape(x: Tensor, shape: Numbers) -> Tensor:
    copied = [axis < x.ndim and isinstance(size, int) and size == 0 for axis, size in enumerate(shape)]
    return x.reshape([x.shape[axis] if copied[axis] else size for axis, size in enumerate(shape)])


@translates("flatten")
def flatten(x: Tensor, *, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    return x.flatten(start_axis, stop_axis) if x.ndim else x.reshape(1)


@translates("squeeze")
def squeeze(x: Tensor, axis: Numbers) -> Tensor:
    return x.squeeze(sorted({each % x.ndim for each in axis})) if axis and x.ndim else x.squeeze()


@translates("unsqueeze")
def unsqueeze(x: Tensor, axis: Numbers) -> Tensor:
    for each in axis:
        x = x.unsqueeze(each)
    return x


@translates("transpose")
def transpose(x: Tensor, *, perm: list[int]) -> Tensor:
    return x.permute([*perm, *range(len(perm), x.ndim)])


@translates("expand")
def expand(x: Tensor, shape: Numbers) -> Tensor:
    return x.expand(shape)


@translates("expand_as")
def expand_as(x: Tensor, y: Value | None, *, target_shape: list[int] | None = None) -> Tensor:
    return x.expand(target_shape or [] if y is None else y.shape)


@translates("broadcast_tensors")
def broadcast_tensors(inputs: list[Tensor]) -> list[Tensor]:
    return list(torch.broadcast_tensors(*inputs))


@translates("tile")
def tile(x: Tensor, repeat_times: Numbers) -> Tensor:
    return x.repeat([1] * (x.ndim - len(repeat_times)) + repeat_times)


@translates("repeat_interleave")
def repeat_interleave(x: Tensor, *, repeats: int, axis: int) -> Tensor:
    return x.repeat_interleave(repeats, axis)


@translates("repeat_interleave_with_tensor_index")
def repeat_each(x: Tensor, repeats: Tensor, *, axis: int) -> Tensor:
    return x.repeat_interleave(repeats, axis)


@translates("concat")
def concat(x: list[Tensor], axis: Number) -> Tensor:
    return torch.cat(x, axis)


@translates("stack")
def stack(x: list[Tensor], *, axis: int = 0) -> Tensor:
    return torch.stack(x, axis)


@translates("split")
def split(x: Tensor, sections: Numbers, axis: Number) -> list[Tensor]:
    rest = x.shape[axis] - sum(sections) - 1
    return list(x.split_with_sizes([rest if surely(size == -1) else size for size in sections], axis))


@translates("split_with_num")
def split_with_num(x: Tensor, axis: Number, *, num: int) -> list[Tensor]:
    return list(x.split_with_sizes([x.shape[axis] // num] * num, axis))


@translates("unbind", "unstack")
def unbind(x: Tensor, *, axis: int = 0) -> list[Tensor]:
    return list(x.unbind(axis))


@translates("flip")
def flip(x: Tensor, *, axis: list[int]) -> Tensor:
    return x.flip(axis)


@translates("roll")
def roll(x: Tensor, shifts: Numbers, *, axis: list[int]) -> Tensor:
    return x.roll(shifts, axis)


@translates("tril")
def tril(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return x.tril(diagonal)


@translates("triu")
def triu(x: Tensor, *, diagonal: int = 0) -> Tensor:
    return x.triu(diagonal)


@translates("diagonal")
def diagonal(x: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2)


@translates("pad")
def pad(x: Tensor, pad_value: Number, *, paddings: list[int]) -> Tensor:
    return pad_ends(x, list(zip(paddings[::2], paddings[1::2], strict=True)), converted(pad_value, x.dtype))


@translates("pad3d")
def pad3d(
    x: Tensor, paddings: Numbers, *, mode: str = "constant", pad_value: float = 0.0, data_format: str = "NCDHW"
) -> Tensor:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True))[::-1]
    return in_format(pad_ends(channels_first(x, data_format), pairs, converted(pad_value, x.dtype), mode), data_format)


@translates("pixel_shuffle")
def pixel_shuffle(x: Tensor, *, upscale_factor: int, data_format: str = "NCHW") -> Tensor:
    return in_format(F.pixel_shuffle(channels_first(x, data_format), upscale_factor), data_format)


@translates("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, *, downscale_factor: int, data_format: str = "NCHW") -> Tensor:
    return in_format(F.pixel_unshuffle(channels_first(x, data_format), downscale_factor), data_format)


@translates("channel_shuffle")
def channel_shuffle(x: Tensor, *, groups: int, data_format: str = "NCHW") -> Tensor:
    grouped = channels_first(x, data_format).unflatten(1, (groups, -1))
    return in_format(grouped.transpose(1, 2).flatten(1, 2), data_format)


@translates("shuffle_channel")
def shuffle_channel(x: Tensor, *, group: int = 1) -> Tensor:
    return channel_shuffle(x, groups=group)


@translates("temporal_shift")
def temporal_shift(x: Tensor, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW") -> Tensor:
    clips = channels_first(x, data_format).unflatten(0, (-1, seg_num))
    first, second = (int(converted(clips.shape[2] * share * shift_ratio, torch.float32)) for share in (1, 2))
    padded = pad_ends(clips, [(1, 1), (0, 0), (0, 0), (0, 0)])
    parts = padded[:, :seg_num, :first], padded[:, 2:, first:second], clips[:, :, second:]
    return in_format(torch.cat(parts, 2).flatten(0, 1), data_format)


@translates("diag_embed")
def diag_embed(x: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return x.diag_embed(offset, dim1, dim2)


@translates("diag")
def diag(x: Tensor, *, offset: int = 0, padding_value: float = 0.0) -> Tensor:
    if x.ndim == 2:
        return x.diagonal(offset)
    on_diagonal = torch.ones_like(x, dtype=torch.bool).diag_embed(offset)
    return torch.where(on_diagonal, x.diag_embed(offset), converted(padding_value, x.dtype))


@translates("crop")
def crop(x: Tensor, shape: Numbers, offsets: Numbers) -> Tensor:
    for axis, (size, start) in enumerate(zip(shape, offsets, strict=True)):
        x = x.narrow(axis, start, x.shape[axis] - start if surely(size == -1) else size)
    return x
