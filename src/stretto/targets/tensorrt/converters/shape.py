"""Views, and joining and splitting tensors."""

from stretto.graph import sizes
from stretto.graph.aten import Var, leaves
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.layout import concat, expand, narrow
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.registry import aten, converts


@converts(
    aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.view_as.default, aten.reshape_as.default
)
@converts(aten.flatten.using_ints, aten.unflatten.int, aten.ravel.default, aten.unsqueeze.default)
@converts(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
@converts(aten.view_copy.default, aten._reshape_copy.default, aten.unsqueeze_copy.default, aten.alias_copy.default)
@converts(aten.squeeze_copy.default, aten.squeeze_copy.dim, aten.squeeze_copy.dims, aten.detach_copy.default)
def view(x: Value, *, out: Var) -> Value:
    return x.reshape(*out.shape)


@converts(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default, aten.expand_copy.default)
def broadcast(x: Value, *, out: Var) -> Value:
    return expand(x, out.shape)


@converts(aten.permute.default, aten.permute_copy.default)
def permute(x: Value, dims: list[int]) -> Value:
    return x.permute(*dims)


@converts(aten.transpose.int, aten.transpose_copy.int, aten.swapaxes.default, aten.swapdims.default, aten.mT.default)
def transpose(x: Value, first: int = -2, second: int = -1) -> Value:
    return x.transpose(first, second)


@converts(aten.t.default, aten.t_copy.default, aten.numpy_T.default)
def reverse_axes(x: Value) -> Value:
    return x.permute(*reversed(range(x.rank)))


@converts(aten.movedim.int, aten.movedim.intlist, aten.moveaxis.int, aten.moveaxis.intlist)
def movedim(x: Value, sources: int | list[int], targets: int | list[int]) -> Value:
    pairs = zip(leaves(targets), leaves(sources), strict=True)
    moved = {x.axis(target): x.axis(source) for target, source in pairs}
    rest = (axis for axis in range(x.rank) if axis not in moved.values())
    return x.permute(*(moved[axis] if axis in moved else next(rest) for axis in range(x.rank)))


@converts(aten.repeat.default, aten.tile.default)
def repeat(x: Value, repeats: list[Size], *, out: Var) -> Value:
    x = x.ranked(out.rank)
    for axis, times in enumerate(repeats, out.rank - len(repeats)):
        if times != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            x = expand(x.unsqueeze(axis), (*before, times, size, *after)).reshape(*before, times * size, *after)
    return x


@converts(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(parts: list[Value], dim: int, *, out: Var) -> Value:
    # An empty vector may stand beside tensors of any rank.
    return concat([part.to(out.dtype) for part in parts if part.rank == out.rank], dim)


@converts(aten.stack.default)
def stack(parts: list[Value], dim: int) -> Value:
    return concat([part.unsqueeze(dim) for part in parts], dim)


@converts(aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default, aten.chunk.default)
@converts(aten.split_copy.Tensor, aten.split_with_sizes_copy.default, aten.tensor_split.sections)
@converts(aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default, aten.unsafe_chunk.default)
def split(x: Value, how: object, dim: int, *, out: tuple[Var, ...] | Var) -> list[Value]:
    parts, start = [], 0
    for part in out if isinstance(out, tuple) else (out,):
        parts.append(narrow(x, dim, start, part.shape[dim]))
        start += part.shape[dim]
    return parts


def position(index: Size, size: Size) -> Size:
    """An index counted from the front, where a negative one counts from the back."""
    return sizes.apply("where", index < 0, index + size, index)  # type: ignore[no-any-return]


def slice_start(start: "Size | None", size: Size) -> Size:
    return 0 if start is None else sizes.minimum(sizes.maximum(position(start, size), 0), size)


@converts(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(x: Value, dim: int, start: "Size | None", end: object, step: Size, *, out: Var) -> Value:
    return narrow(x, dim, slice_start(start, x.shape[dim]), out.shape[dim], step)


@converts(aten.tensor_split.indices)
def split_at(x: Value, starts: list[Size], dim: int, *, out: tuple[Var, ...] | Var) -> list[Value]:
    pairs = zip((0, *starts), leaves(out), strict=True)
    return [slice_(x, dim, start, None, 1, out=part) for start, part in pairs]


@converts(aten.narrow.default, aten.narrow_copy.default)
def narrow_(x: Value, dim: int, start: Size, length: Size) -> Value:
    return narrow(x, dim, position(start, x.shape[dim]), length)


@converts(aten.select.int, aten.select_copy.int)
def select(x: Value, dim: int, index: Size) -> Value:
    axis = x.axis(dim)
    return narrow(x, axis, position(index, x.shape[axis]), 1).reshape(*x.shape[:axis], *x.shape[axis + 1 :])


@converts(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Value, dim: int) -> list[Value]:
    return [select(x, dim, index) for index in range(x.shape[dim])]
