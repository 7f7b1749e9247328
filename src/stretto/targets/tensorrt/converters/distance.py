"""Vector norms, distances and cross products."""

import math

import torch

from stretto.graph.aten import Var
from stretto.targets.tensorrt.builder.elementwise import Dims, is_nan, reduce, unary, where
from stretto.targets.tensorrt.builder.layout import gather, iota
from stretto.targets.tensorrt.builder.value import Value, binary, equal, promote
from stretto.targets.tensorrt.converters.registry import aten, converts


@converts(aten.linalg_vector_norm.default)
@converts(aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype)
def vector_norm(x: Value, order: float | None, dims: Dims = None, keepdim: bool = False) -> Value:
    x = x.widened()
    if order is None or order == 2:
        return unary("sqrt", reduce("sum", x * x, dims, keepdim))
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", abs(x), dims, keepdim)
    if order in (0, 1):
        return reduce("sum", abs(x) if order else (~equal(x, 0)).widened(), dims, keepdim)
    return binary("pow", reduce("sum", binary("pow", abs(x), order), dims, keepdim), 1 / order)


@converts(aten.dist.default)
def dist(a: Value, b: Value, order: float) -> Value:
    return vector_norm(a.widened() - b.widened(), order)


def _distances(a: Value, b: Value, order: float) -> Value:
    """From the differences: the shortcut through a matrix product cancels, and TF32 makes that worse."""
    difference = a.widened() - b.widened()
    if order == 0:  # Here PyTorch does not count a NaN as a difference, but passes it on.
        return reduce("sum", where(is_nan(difference), difference, (~equal(difference, 0)).widened()), -1)
    return vector_norm(difference, order, -1)


@converts(aten.cdist.default, aten._cdist_forward.default, aten._euclidean_dist.default)
def cdist(a: Value, b: Value, order: float = 2) -> Value:
    return _distances(a.unsqueeze(-2), b.unsqueeze(-3), order)


@converts(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: Value, order: float, *, out: Var) -> Value:
    # Counted from the end, the rows of the upper triangle start at the triangular numbers.
    back = -iota(out.shape[0]) + (out.shape[0] - 1)
    row = unary("round", unary("sqrt", back * 2)).to(torch.int64)
    row = where(row * (row + 1) > back * 2, row - 1, row)
    column = back - binary("floor_div", row * (row + 1), 2)
    return _distances(gather(x, 0, -row + (x.shape[0] - 2)), gather(x, 0, -column + (x.shape[0] - 1)), order)


@converts(aten.linalg_cross.default, aten.cross.default)
def cross(a: Value, b: Value, dim: int | None) -> Value:
    axis = a.shape.index(3) if dim is None else dim
    a, b = (x.widened() if x.dtype.is_floating_point else x for x in promote(a, b))
    after, before = (Value(torch.tensor(order, device="cpu")) for order in ([1, 2, 0], [2, 0, 1]))
    return gather(a, axis, after) * gather(b, axis, before) - gather(a, axis, before) * gather(b, axis, after)
