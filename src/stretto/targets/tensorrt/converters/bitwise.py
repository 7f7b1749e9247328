"""Bitwise operations. TensorRT has them only for bools, so integers are taken apart by exact arithmetic."""

import operator
from functools import partial

import torch

from stretto.targets.tensorrt.builder.elementwise import reduce, remainder, where
from stretto.targets.tensorrt.builder.layout import gather
from stretto.targets.tensorrt.builder.value import Operand, Value, binary, promote, result_type
from stretto.targets.tensorrt.converters.registry import aten, converts, prims


def _powers_of_two(dtype: torch.dtype, step: int = 1) -> Value:
    return Value(1 << torch.arange(0, torch.iinfo(dtype).bits, step, dtype=dtype, device="cpu"))


def _bitwise(function: str, a: Operand, b: Operand) -> Value:
    if result_type(a, b) == torch.bool:
        return binary(function, a, b)
    if function == "and" and isinstance(b, int) and 0 <= b < 2**30 and b & (b + 1) == 0:
        return remainder(a, b + 1)  # A mask of the low bits, as in unpacking weights.
    a, b = promote(a, b)
    # Each pair of hexadecimal digits, laid along a new axis, is looked up in a table.
    places = _powers_of_two(a.dtype, 4)
    left, right = (remainder(binary("floor_div", x.unsqueeze(-1), places), 16).to(torch.int32) for x in (a, b))
    digits = torch.arange(16, dtype=a.dtype, device="cpu")
    table = getattr(operator, f"__{function}__")(digits[:, None], digits).flatten()
    signed = torch.where(table < 8, table, table - 16)  # The top digit carries the sign.
    top = torch.zeros(torch.iinfo(a.dtype).bits // 4, dtype=torch.int32, device="cpu")
    top[-1] = len(table)
    return reduce("sum", gather(Value(torch.cat([table, signed])), 0, left * 16 + right + Value(top)) * places, -1)


for _name in ("and", "or", "xor"):
    _named, _operator = getattr(aten, f"bitwise_{_name}"), getattr(aten, f"__{_name}__")
    converts(_named.Tensor, _named.Scalar, _named.Scalar_Tensor, _operator.Tensor, _operator.Scalar)(
        converts(getattr(prims, f"bitwise_{_name}").default)(partial(_bitwise, _name))
    )


@converts(aten.bitwise_not.default, prims.bitwise_not.default)
def bitwise_not(x: Value) -> Value:
    return ~x if x.dtype == torch.bool else -1 - x


@converts(aten.bitwise_left_shift.Tensor, aten.bitwise_left_shift.Tensor_Scalar, aten.bitwise_left_shift.Scalar_Tensor)
@converts(aten.__lshift__.Tensor, aten.__lshift__.Scalar, prims.shift_left.default)
def shift_left(a: Operand, b: Operand) -> Value:
    x, count = promote(a, b)
    inside = (count >= 0) & (count < torch.iinfo(x.dtype).bits)
    return x * where(inside, gather(_powers_of_two(x.dtype), 0, where(inside, count, 0)), 0)


@converts(aten.bitwise_right_shift.Tensor, aten.bitwise_right_shift.Tensor_Scalar, prims.shift_right_arithmetic.default)
@converts(aten.bitwise_right_shift.Scalar_Tensor, aten.__rshift__.Tensor, aten.__rshift__.Scalar)
def shift_right(a: Operand, b: Operand) -> Value:
    x, count = promote(a, b)
    inside = (count >= 0) & (count < torch.iinfo(x.dtype).bits - 1)
    shifted = binary("floor_div", x, gather(_powers_of_two(x.dtype), 0, where(inside, count, 0)))
    return where(inside, shifted, -(x < 0).to(x.dtype))
