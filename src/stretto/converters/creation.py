"""New tensors, copies and casts."""

import torch

from stretto.aten.graph import Var
from stretto.builder.layout import along, expand, full, iota
from stretto.builder.value import Operand, Value, as_value
from stretto.converters.registry import aten, converts
from stretto.ir import sizes
from stretto.ir.sizes import Scalar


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
