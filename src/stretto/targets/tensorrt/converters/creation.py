"""New tensors, copies and casts."""

from functools import partial
from typing import Any

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var, run_op
from stretto.graph.sizes import Scalar, Size
from stretto.targets.tensorrt.builder.elementwise import where
from stretto.targets.tensorrt.builder.layout import along, expand, full, iota
from stretto.targets.tensorrt.builder.value import Operand, Value, as_value, binary, equal, promote
from stretto.targets.tensorrt.converters.registry import aten, converts


@converts(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default)
@converts(aten.lift_fresh_copy.default, aten.lift_fresh.default, aten.resolve_conj.default, aten.resolve_neg.default)
@converts(
    aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten._to_copy.default, aten.type_as.default
)
def same_elements(x: Value) -> Value:
    return x


@converts(aten.copy.default)
def copy(x: Value, source: Operand, *, out: Var) -> Value:
    value = as_value(source, out.dtype)
    return expand(value.reshape(*value.shape[max(value.rank - x.rank, 0) :]), out.shape)


@converts(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def fill(like: object, value: Operand, *, out: Var) -> Value:
    return full(out.shape, value, out.dtype)


@converts(aten.new_full.default)
def new_full(like: Value, size: object, value: Scalar, *, out: Var) -> Value:
    return full(out.shape, value, out.dtype)


@converts(aten.scalar_tensor.default)
def scalar_tensor(value: Scalar, *, out: Var) -> Value:
    return as_value(value, out.dtype)


@converts(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@converts(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@converts(aten.empty_strided.default, aten.empty_permuted.default, aten.new_empty_strided.default)
def zeros(*, out: Var) -> Value:
    return full(out.shape, 0, out.dtype)


@converts(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(*, out: Var) -> Value:
    return full(out.shape, 1, out.dtype)


@converts(aten.arange.default)
def arange(*, out: Var) -> Value:
    return iota(out.shape[0])


@converts(aten.arange.start)
def arange_from(start: Scalar, *, out: Var) -> Value:
    return arange_by(start, None, 1, out=out)


@converts(aten.arange.start_step)
def arange_by(start: Scalar, end: object, step: Scalar, *, out: Var) -> Value:
    (length,) = out.shape
    if not out.dtype.is_floating_point or float not in (sizes.kind_of(start), sizes.kind_of(step)):
        return iota(length) * as_value(step, torch.int64) + as_value(start, torch.int64)
    if isinstance(start, sizes.Expr) or isinstance(step, sizes.Expr):
        return iota(length).widened() * step + start
    # PyTorch computes these in float64. Two float32 terms keep a zero crossing as close.
    coarse = [torch.tensor(x, device="cpu").bfloat16().item() for x in (float(start), float(step))]
    index = iota(length).widened()
    return (index * coarse[1] + coarse[0]) + (index * (step - coarse[1]) + (start - coarse[0]))


@converts(aten.meshgrid.default, aten.meshgrid.indexing)
def meshgrid(vectors: list[Value], indexing: str = "ij") -> list[Value]:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].numel for axis in axes]
    return [expand(along(x, axis, len(axes)), shape) for x, axis in zip(vectors, axes, strict=True)]


@converts(aten.eye.default, aten.eye.m)
def eye(*, out: Var) -> Value:
    return equal(iota(out.shape[0]).unsqueeze(1), iota(out.shape[1]))


@converts(aten.one_hot.default)
def one_hot(indices: Value, *, out: Var) -> Value:
    return equal(indices.unsqueeze(-1), iota(out.shape[-1]))


def _diagonals(x: Value) -> Value:
    """How far above the main diagonal each element of a matrix is."""
    return iota(x.shape[-1]) - iota(x.shape[-2]).unsqueeze(1)


@converts(aten.tril.default)
def tril(x: Value, diagonal: Size) -> Value:
    return where(_diagonals(x) > diagonal, as_value(0, x.dtype), x)


@converts(aten.triu.default)
def triu(x: Value, diagonal: Size) -> Value:
    return where(_diagonals(x) < diagonal, as_value(0, x.dtype), x)


def _computed_now(op: Any, *args: Any) -> Value:
    """An op of numbers alone, many of which PyTorch works out in float64."""
    if any(isinstance(arg, Value | sizes.Expr) for arg in args):
        raise Unsupported("PyTorch computes it in float64, from numbers that are known only at run time")
    return Value(run_op(op, args, torch.device("cpu"))[0])


for _name in ("hann", "hamming", "bartlett", "blackman", "kaiser"):
    _packet = getattr(aten, f"{_name}_window")
    for _op in (getattr(_packet, overload) for overload in _packet.overloads() if "out" not in overload):
        converts(_op)(partial(_computed_now, _op))
for _op in (aten.tril_indices.default, aten.triu_indices.default):
    converts(_op)(partial(_computed_now, _op))


def _evenly(start: Operand, end: Operand, steps: Size) -> Value:
    """Each half is measured from its own end, so that both ends are exact."""
    start, end, last = promote(start, end, sizes.maximum(steps - 1, 1), dtype=torch.float32)
    index, step = iota(steps).widened(), (end - start) / last
    return where(index * 2 < last, start + step * index, end - step * (last - index))


def _spaced(op: Any, *args: Any, out: Var) -> Value:
    if not out.dtype.is_floating_point or not any(isinstance(arg, Value | sizes.Expr) for arg in args):
        return _computed_now(op, *args)
    points = _evenly(*args[:3])
    return points if op.overloadpacket is aten.linspace else binary("pow", args[3], points)


for _packet in (aten.linspace, aten.logspace):
    for _op in (_packet.default, _packet.Tensor_Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor):
        converts(_op)(partial(_spaced, _op))
