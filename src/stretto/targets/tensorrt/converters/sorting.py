"""Sorting, order statistics, and searching what is sorted."""

import torch

from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder import ordering, windows
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, reduce, remainder, unary, where
from stretto.targets.tensorrt.builder.grouping import MAX_COMPARED
from stretto.targets.tensorrt.builder.layout import concat, gather, gather_elements, iota, narrow, pad
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, emit, equal, result_type
from stretto.targets.tensorrt.converters.registry import aten, converts

Pair = tuple[Value, Value]


def _rows(x: Value, dim: int) -> Value:
    """`x` with that axis swapped with the last."""
    return x.ranked(1).transpose(dim, -1)


def _picked(rows: Value, dim: int, positions: Value, out: tuple[Var, Var]) -> Pair:
    values = gather_elements(rows, -1, positions)
    return values.transpose(dim, -1).reshape(*out[0].shape), positions.transpose(dim, -1).reshape(*out[0].shape)


@converts(aten.topk.default)
def topk(x: Value, k: Size, dim: int, largest: bool, *, out: tuple[Var, Var]) -> Pair:
    rows = _rows(x, dim)
    return _picked(rows, dim, ordering.order(rows, k if x.rank else 1, largest), out)


@converts(aten.sort.default)
def sort(x: Value, dim: int, descending: bool, *, out: tuple[Var, Var]) -> Pair:
    return topk(x, x.ranked(1).shape[dim], dim, descending, out=out)


@converts(aten.sort.stable)
def stable_sort(x: Value, stable: bool | None, dim: int, descending: bool, *, out: tuple[Var, Var]) -> Pair:
    return sort(x, dim, descending, out=out)


@converts(aten.msort.default)
def msort(x: Value, *, out: Var) -> Value:
    return sort(x, 0, False, out=(out, out))[0]


@converts(aten.argsort.default)
def argsort(x: Value, dim: int, descending: bool, *, out: Var) -> Value:
    return sort(x, dim, descending, out=(out, out))[1]


@converts(aten.argsort.stable)
def stable_argsort(x: Value, stable: bool, dim: int, descending: bool, *, out: Var) -> Value:
    return argsort(x, dim, descending, out=out)


@converts(aten.kthvalue.default)
def kthvalue(x: Value, k: Size, dim: int, *, out: tuple[Var, Var]) -> Pair:
    rows = _rows(x, dim)
    return _picked(rows, dim, narrow(ordering.order(rows, k, largest=False), -1, k - 1, 1), out)


def _median(x: Value, dim: int, skips_nan: bool, out: tuple[Var, Var]) -> Pair:
    rows = _rows(x, dim)
    length = rows.shape[-1]
    order = ordering.order(rows, length, largest=False)
    if not x.dtype.is_floating_point:
        return _picked(rows, dim, narrow(order, -1, (length - 1) // 2, 1), out)
    numbers = reduce("sum", ~unary("isnan", rows), -1, keep=True)  # The NaNs are sorted after these.
    middle = binary("div", maximum(numbers - 1, 0), 2)
    place = middle if skips_nan else where(numbers < length, numbers, middle)
    return _picked(rows, dim, gather_elements(order, -1, place), out)


@converts(aten.median.dim)
def median(x: Value, dim: int, *, out: tuple[Var, Var]) -> Pair:
    return _median(x, dim, False, out)


@converts(aten.nanmedian.dim)
def nanmedian(x: Value, dim: int, *, out: tuple[Var, Var]) -> Pair:
    return _median(x, dim, True, out)


def _median_of_all(x: Value, skips_nan: bool, out: Var) -> Value:
    if x.numel == 0:
        return as_value(float("nan"), out.dtype)
    return _median(x.reshape(-1), 0, skips_nan, (out, out))[0]


@converts(aten.median.default)
def median_of_all(x: Value, *, out: Var) -> Value:
    return _median_of_all(x, False, out)


@converts(aten.nanmedian.default)
def nanmedian_of_all(x: Value, *, out: Var) -> Value:
    return _median_of_all(x, True, out)


@converts(aten.mode.default)
def mode(x: Value, dim: int, *, out: tuple[Var, Var]) -> Pair:
    """The smallest of the commonest values, and its last position."""
    rows = _rows(x, dim)
    length = rows.shape[-1]
    order = ordering.order(rows, length, largest=False)
    values = gather_elements(rows, -1, order)
    earlier = iota(length) - ordering.bisect(values, values.shape, lambda value: ~(value >= values))
    commonest = equal(earlier, reduce("max", earlier, -1, keep=True))
    place = reduce("min", where(commonest, iota(length), length), -1, keep=True)
    return _picked(rows, dim, gather_elements(order, -1, minimum(place, length - 1)), out)


@converts(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    rows: Value, queries: Operand, int32: bool, right: bool, side: str | None = None, sorter: Value | None = None
) -> Value:
    dtype = result_type(rows, queries)
    rows, wanted = rows.to(dtype), as_value(queries, dtype)
    if sorter is not None:
        rows = gather(rows, 0, sorter) if rows.rank == 1 else gather_elements(rows, -1, sorter)
    right = right or side == "right"
    # Spelled with negations, as in PyTorch, which puts a NaN after everything.
    return ordering.bisect(rows, wanted.shape, lambda value: ~(value > wanted if right else value >= wanted))


@converts(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(queries: Operand, boundaries: Value, int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, queries, int32, right)


@converts(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(elements: Operand, tested: Operand, unique: bool, invert: bool, *, out: Var) -> Value:
    dtype = result_type(elements, tested)
    wanted, known = as_value(elements, dtype).reshape(-1), as_value(tested, dtype).reshape(-1)
    if sizes.known(wanted.numel * known.numel <= MAX_COMPARED):
        found = reduce("sum", equal(wanted.unsqueeze(1), known), 1) > 0
    else:
        known = gather(known, 0, ordering.order(known, known.numel, largest=False))
        found = equal(
            windows.read(known, 0, ordering.bisect(known, wanted.shape, lambda value: value < wanted)), wanted
        )
    return (~found if invert else found).reshape(*out.shape)


@converts(aten.nonzero_static.default)
def nonzero_static(x: Value, size: Size, fill_value: int) -> Value:
    flags = pad(x.to(torch.bool).reshape(-1).to(torch.int64), {0: (0, 1)})  # One more, so that it is never empty.
    places = ordering.bisect(emit(layers.CumSum(0), flags), (size,), lambda count: count <= iota(size))
    coordinates: list[Value] = []
    rest = places
    for length in reversed(x.shape):
        coordinates.insert(0, remainder(rest, sizes.maximum(length, 1)).unsqueeze(1))
        rest = binary("floor_div", rest, sizes.maximum(length, 1))
    return where((places < x.numel).unsqueeze(1), concat(coordinates, 1), fill_value)
