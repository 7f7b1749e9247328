"""Ops that move elements by a rule: flips, rolls, diagonals, patches and shuffles."""

import math

import torch

from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder import ordering, windows
from stretto.targets.tensorrt.builder.layout import along, expand, full, gather, iota, narrow, pad, scatter_elements
from stretto.targets.tensorrt.builder.value import Value, binary, emit, equal
from stretto.targets.tensorrt.converters.convolution import Sizes, per_axis
from stretto.targets.tensorrt.converters.registry import aten, converts
from stretto.targets.tensorrt.converters.scatter import diagonal_scatter
from stretto.targets.tensorrt.layers import replaced


@converts(aten.flip.default, torch.ops.prims.rev.default)
def flip(x: Value, dims: list[int]) -> Value:
    flipped = [axis in map(x.axis, dims) for axis in range(x.rank)]
    start = tuple(sizes.maximum(size - 1, 0) if flips else 0 for size, flips in zip(x.shape, flipped, strict=True))
    return emit(layers.Slice(start, x.shape, tuple(-1 if flips else 1 for flips in flipped)), x) if any(flipped) else x


@converts(aten.roll.default)
def roll(x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if not dims or not x.rank:
        return roll(x.reshape(-1), shifts, [0]).reshape(*x.shape)
    start: list[Size] = [0] * x.rank
    for shift, dim in zip(shifts, dims, strict=True):
        start[dim] = (start[dim] - shift) % sizes.maximum(x.shape[dim], 1)
    return emit(layers.Slice(tuple(start), x.shape, (1,) * x.rank, "wrap"), x)


@converts(aten.diagonal.default, aten.diagonal_copy.default, aten.linalg_diagonal.default)
def diagonal(x: Value, offset: int, first: int, second: int, *, out: Var) -> Value:
    pair = x.axis(first), x.axis(second)
    x = x.permute(*(axis for axis in range(x.rank) if axis not in pair), *pair)
    *leading, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    return narrow(x.reshape(*leading, rows * columns), -1, start, out.shape[-1], columns + 1)


@converts(aten.diag_embed.default)
def diag_embed(x: Value, offset: int, first: int, second: int, *, out: Var) -> Value:
    return diagonal_scatter(full(out.shape, 0, x.dtype), x, offset, first, second)


@converts(aten.diag.default)
def diag(x: Value, offset: int, *, out: Var) -> Value:
    return (diag_embed if x.rank == 1 else diagonal)(x, offset, 0, 1, out=out)


def _strided(shape: Shape, strides: list[Size], offset: "Size | None") -> Value:
    places = full((), 0 if offset is None else offset, torch.int64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = places + along(iota(size) * stride, axis, len(shape))
    return places


# In a graph, the first argument of these is a whole storage in row-major order: the front end sees to that.
@converts(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Value, shape: Shape, strides: list[Size], offset: "Size | None") -> Value:
    return gather(x.reshape(-1), 0, _strided(shape, strides, offset))


@converts(aten.as_strided_scatter.default)
def as_strided_scatter(x: Value, source: Value, shape: Shape, strides: list[Size], offset: "Size | None") -> Value:
    places = _strided(shape, strides, offset).reshape(-1)
    return scatter_elements(x.reshape(-1), 0, places, source.to(x.dtype).reshape(*places.shape)).reshape(*x.shape)


@converts(aten.resize.default, aten.resize_as.default)
def resize(x: Value, *, out: Var) -> Value:
    return pad(x.reshape(-1), {0: (0, math.prod(out.shape) - x.numel)}).reshape(*out.shape)


@converts(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Value, dim: int, length: Size, step: Size, *, out: Var) -> Value:
    if not x.rank:
        return x.reshape(*out.shape)
    axis = x.axis(dim)
    taken = gather(x, axis, windows.sliding(out.shape[axis], length, step))
    return taken.permute(*(other for other in range(taken.rank) if other != axis + 1), axis + 1)


def _patches(image: Shape, *geometry: Sizes) -> list[tuple[Size, int, int, int, int]]:
    """For the height and the width: how many patches, and their length, dilation, padding and stride."""
    axes = zip(image[-2:], *(per_axis(given, 2) for given in geometry), strict=True)
    return [
        ((size + 2 * edge - gap * (n - 1) - 1) // step + 1, n, gap, edge, step) for size, n, gap, edge, step in axes
    ]


@converts(aten.im2col.default)
def im2col(x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, out: Var) -> Value:
    x = x.ranked(4)
    for axis, (count, length, gap, edge, step) in zip(
        (2, 4), _patches(x.shape, kernel, dilation, padding, stride), strict=True
    ):
        x = gather(pad(x, {axis: (edge, edge)}), axis, windows.sliding(length, count, gap, step))
    return x.transpose(3, 4).reshape(*out.shape)


@converts(aten.col2im.default)
def col2im(x: Value, size: Shape, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, *, out: Var) -> Value:
    down, across = patches = _patches(size, kernel, dilation, padding, stride)
    planes = math.prod(out.shape[:-2])
    x = x.reshape(planes, down[1], across[1], down[0], across[0]).transpose(2, 3)
    x = x.reshape(planes, down[1] * down[0], across[1] * across[0])
    for axis, (count, length, gap, edge, step) in enumerate(patches, 1):
        # Where a patch must begin for each of its elements to fall on each pixel.
        start = windows.sliding(size[axis - 1], length, 1, -gap) + edge
        patch = binary("floor_div", start, step)
        present = equal(patch * step, start) & windows.within(patch, count)
        x = windows.total(x, axis, iota(length) * count + patch, present)
    return x.reshape(*out.shape)


@converts(aten.pixel_shuffle.default)
def pixel_shuffle(x: Value, factor: int, *, out: Var) -> Value:
    blocks = x.reshape(math.prod(out.shape[:-2]), factor, factor, *x.shape[-2:])
    return blocks.permute(0, 3, 1, 4, 2).reshape(*out.shape)


@converts(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Value, factor: int, *, out: Var) -> Value:
    blocks = x.reshape(math.prod(x.shape[:-2]), out.shape[-2], factor, out.shape[-1], factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(*out.shape)


@converts(aten.channel_shuffle.default, aten.native_channel_shuffle.default)
def channel_shuffle(x: Value, groups: Size) -> Value:
    return x.reshape(*replaced(x.shape, 1, groups, x.shape[1] // groups)).transpose(1, 2).reshape(*x.shape)


@converts(aten.repeat_interleave.self_int)
def repeat_each(x: Value, times: Size, dim: int | None, *, out: Var) -> Value:
    x = x.reshape(-1) if dim is None else x.ranked(1)
    axis = x.axis(dim or 0)
    return expand(x.unsqueeze(axis + 1), replaced(x.shape, axis, x.shape[axis], times)).reshape(*out.shape)


@converts(aten.repeat_interleave.Tensor)
def repeated_positions(times: Value, *, out: Var) -> Value:
    places = iota(out.shape[0])
    return ordering.bisect(emit(layers.CumSum(0), times), out.shape, lambda end: end <= places)


@converts(aten.repeat_interleave.self_Tensor)
def repeat_unevenly(x: Value, times: Value, dim: int | None, *, out: Var) -> Value:
    x = x.reshape(-1) if dim is None else x.ranked(1)
    axis = x.axis(dim or 0)
    positions = repeated_positions(expand(times, (x.shape[axis],)), out=Var(times.dtype, (out.shape[axis],)))
    return windows.read(x, axis, positions)
