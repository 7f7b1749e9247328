"""The primitives in which PyTorch writes many of its decompositions, where an ATen op means the same."""

from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, where
from stretto.targets.tensorrt.builder.layout import concat, expand
from stretto.targets.tensorrt.builder.value import Operand, Value, binary
from stretto.targets.tensorrt.converters import arithmetic, creation, division
from stretto.targets.tensorrt.converters.registry import converts, prims

converts(prims.mul.default)(arithmetic.mul)
converts(prims.neg.default)(arithmetic.neg)
converts(prims.abs.default)(arithmetic.absolute)
converts(prims.pow.default)(arithmetic.power)
converts(prims.fmod.default)(division.fmod)
converts(prims.remainder.default)(division.remainder)
converts(prims.maximum.default)(maximum)
converts(prims.minimum.default)(minimum)
converts(prims.where.default)(where)
converts(prims.full.default, prims.full_like.default, prims.fill.default)(creation.fill)
converts(prims.scalar_tensor.default)(creation.scalar_tensor)
converts(prims.empty.default, prims.empty_strided.default, prims.empty_permuted.default)(creation.zeros)
converts(prims.convert_element_type.default, prims.clone.default, prims.view_of.default)(creation.same_elements)
converts(prims.device_put.default, prims.copy_strided.default)(creation.same_elements)


@converts(prims.add.default)
def add(a: Operand, b: Operand) -> Value:
    return binary("sum", a, b)


@converts(prims.sub.default)
def sub(a: Operand, b: Operand) -> Value:
    return binary("sub", a, b)


@converts(prims.div.default)
def div(a: Operand, b: Operand) -> Value:
    """For integers it truncates, in PyTorch as in TensorRT."""
    return binary("div", a, b)


@converts(prims.iota.default)
def iota(length: Size, start: Size, step: Size, *, out: Var) -> Value:
    return creation.arange_by(start, None, step, out=out)


@converts(prims.reshape.default, prims.collapse.default, prims.collapse_view.default)
@converts(prims.split_dim.default, prims.squeeze.default)
def reshape(x: Value, *, out: Var) -> Value:
    return x.reshape(*out.shape)


@converts(prims.transpose.default)
def transpose(x: Value, order: list[int]) -> Value:
    return x.permute(*order)


@converts(prims.cat.default)
def cat(parts: list[Value], dim: int) -> Value:
    return concat(parts, dim)


@converts(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Value, shape: list[Size], axes: list[int]) -> Value:
    own = dict(zip(axes, x.shape, strict=True))
    return expand(x.reshape(*(own.get(axis, 1) for axis in range(len(shape)))), shape)
