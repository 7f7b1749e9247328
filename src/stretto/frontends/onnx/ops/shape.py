"""Ops that rearrange, join, split and pad tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.known import counts, is_constant
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.tensors import pad_ends
from stretto.frontends.translation.values import Elements, Known, Numbers, Value, as_tensor, numbers, surely


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor of `rank`."""
    return vector[(..., *[None] * (rank - 1 - axis % rank))]


@translates("Reshape", moved="x")
def reshape(x: Tensor, shape: Value, *, allowzero: int = 0) -> Tensor:
    if isinstance(shape, Tensor):
        if not allowzero:
            own = Known(torch.int64, (*x.shape, *[0] * len(shape))[: len(shape)]).tensor(x.device)
            shape = torch.where(shape == 0, own, shape)
        rest = torch.full_like(shape, x.numel()) // shape.abs().prod().clamp(min=1)
        sizes = counts(torch.where(shape < 0, rest, shape))
        torch._check(math.prod(sizes) == x.numel())
        return x.flatten().view(sizes)
    sizes = numbers(shape)
    copied = [not allowzero and isinstance(size, int) and size == 0 for size in sizes]
    return x.reshape([x.shape[axis] if copied[axis] else size for axis, size in enumerate(sizes)])


@translates("Flatten", moved="x")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@translates("Squeeze", constant="axes", moved="x")
def squeeze(x: Tensor, axes: Numbers | None) -> Tensor:
    if not axes:
        return x.squeeze()
    dropped = {range(x.ndim)[axis] for axis in axes}
    if all(surely(x.shape[axis] == 1) for axis in dropped):
        return x.squeeze(sorted(dropped))
    for axis in dropped:
        torch._check(x.shape[axis] == 1)
    return x[tuple(0 if axis in dropped else slice(None) for axis in range(x.ndim))]


@translates("Unsqueeze", constant="axes", moved="x")
def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    for axis in sorted(range(x.ndim + len(axes))[each] for each in axes):
        x = x.unsqueeze(axis)
    return x


@translates("Transpose", moved="x")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@translates("Expand", moved="x")
def expand(x: Tensor, shape: Value) -> Tensor:
    wanted = counts(shape)
    rank = max(x.ndim, len(wanted))
    own, wanted = ([1] * (rank - len(sizes)) + list(sizes) for sizes in (x.shape, wanted))
    if isinstance(shape, Tensor):  # Only a call can tell whether a size is 1, and leaves the axis as it is.
        for n, m in zip(own, wanted, strict=True):
            torch._check((m == n) | (m == 1) | (n == 1))
        return x.expand([m if n == 1 else n for n, m in zip(own, wanted, strict=True)])
    sizes = [
        n if surely(m == 1) or (surely(n > 1) and not is_constant(m)) else m for n, m in zip(own, wanted, strict=True)
    ]
    return x if rank == x.ndim and all(surely(n == m) for n, m in zip(own, sizes, strict=True)) else x.expand(sizes)


@translates("Tile", moved="x")
def tile(x: Tensor, repeats: Value) -> Tensor:
    return x.repeat(counts(repeats))


@translates("Concat", moved="inputs")
def concat(inputs: list[Tensor], *, axis: int = 1) -> Tensor:
    return torch.cat(inputs, axis)


@translates("Split", moved="x")
def split(x: Tensor, split: Any, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> tuple[Tensor, ...]:
    length = x.shape[axis]
    if split is not None and (sizes := counts(split)):
        torch._check(sum(sizes) == length)
    else:
        part = (length + outputs - 1) // outputs if num_outputs else length // outputs
        sizes = [*[part] * (outputs - 1), length - part * (outputs - 1)]
    return tuple(x.split_with_sizes(sizes, axis))


@translates("Slice", constant="axes steps", moved="x")
def take_range(x: Tensor, starts: Elements, ends: Elements, axes: Numbers | None, steps: Numbers | None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes or range(len(starts)), steps or [1] * len(ends), strict=True):
        if step < 0:
            x = _forwards(x.flip(axis), axis, _mirrored(start, x.shape[axis]), -1 - end, -step)
        else:
            x = _forwards(x, axis, start, end, step)
    return x


def _mirrored(start: Any, length: Any) -> Any:
    """Going backwards, a start before the first element still takes that one."""
    if isinstance(start, Tensor):
        return (-1 - start).clamp(max=length - 1)
    return -1 - start if surely(start >= -length) else torch.sym_min(-1 - start, length - 1)


def _forwards(x: Tensor, axis: int, start: Any, end: Any, step: Any) -> Tensor:
    length = x.shape[axis]
    if isinstance(start, Tensor) or isinstance(end, Tensor):
        ends = (n.long() if isinstance(n, Tensor) else x.new_full((), n, dtype=torch.int64) for n in (start, end))
        first, last = (torch.where(n < 0, n + length, n).clamp(0, length) for n in ends)
        (count,) = counts(((last - first + step - 1) // step).clamp(0, length))
        return x.index_select(axis, first + torch.arange(count, device=x.device) * step)
    start = None if surely(start == 0) or surely(start <= -length) else start
    end = None if surely(end >= length) or surely(end >= 2**31 - 1) else end
    if start is None and end is None and step == 1:
        return x
    return torch.ops.aten.slice.Tensor(x, axis, start, end, step)  # type: ignore[no-any-return]


_PAD_MODES = {"reflect": "reflect", "edge": "replicate"}


@translates("Pad", constant="axes")
def pad(x: Tensor, pads: Elements, value: Any, axes: Numbers | None, *, mode: str = "constant") -> Tensor:
    listed = range(x.ndim) if axes is None else [range(x.ndim)[axis] for axis in axes]
    given = dict(zip(listed, zip(pads[: len(listed)], pads[len(listed) :], strict=True), strict=True))
    pairs = {axis: pair for axis, pair in given.items() if not (is_constant(list(pair)) and pair == (0, 0))}
    if not pairs:
        return x
    last = [pairs.get(axis, (0, 0)) for axis in range(min(pairs), x.ndim)]
    fill = 0 if value is None or (isinstance(value, Known | Tensor) and 0 in value.shape) else value
    if mode == "constant" and is_constant(fill) and not any(isinstance(n, Tensor) for n in pads):
        return pad_ends(x, last, numbers(fill)[0])
    short = is_constant(pads) and all(n >= 0 and surely(n < x.shape[axis]) for axis in pairs for n in pairs[axis])
    if mode in _PAD_MODES and short and x.is_floating_point() and len(last) == x.ndim - 2 <= 3:
        return pad_ends(x, last, mode=_PAD_MODES[mode])
    for axis, (before, after) in pairs.items():
        x = _padded(x, axis, before, after, mode, as_tensor(fill, x.device))
    return x


def _padded(x: Tensor, axis: int, before: Any, after: Any, mode: str, fill: Any) -> Tensor:
    """Reads each element by its index. What a negative amount cuts off is not mirrored or repeated."""
    (size,) = counts(x.shape[axis] + before + after)
    first, cut = ((-n).clamp(min=0) if isinstance(n, Tensor) else torch.sym_max(-n, 0) for n in (before, after))
    length = x.shape[axis] - first - cut
    index = torch.arange(size, device=x.device) - (before + first)
    if mode == "reflect":
        period = (torch.zeros_like(index) + 2 * (length - 1)).clamp(min=1)
        source = torch.minimum(index % period, period - index % period)
    elif mode == "wrap":
        source = index % length
    elif mode in ("edge", "constant"):
        source = index.clamp(min=0).clamp(max=length - 1)
    else:
        raise NotImplementedError(f"its mode is '{mode}'")
    y = x.index_select(axis, source + first)
    if mode != "constant":
        return y
    return torch.where(along(source == index, axis, x.ndim), y, fill.reshape(()) if isinstance(fill, Tensor) else fill)


@translates("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@translates("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


@translates("Trilu")
def triangle(x: Tensor, k: Value | None, *, upper: int = 1, device: torch.device) -> Tensor:
    if is_constant(k):
        return (x.triu if upper else x.tril)(numbers(k)[0] or 0)
    rows, columns = (torch.arange(size, device=device) for size in x.shape[-2:])
    above = columns - rows[:, None] - as_tensor(k, device).reshape(())
    return x.masked_fill(above < 0 if upper else above > 0, 0)


@translates("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    time = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.ndim)
    ends = along(lengths.long(), batch_axis, x.ndim)
    return x.gather(time_axis, torch.where(time < ends, ends - 1 - time, time).expand(x.shape))
