"""New tensors, copies and casts, and the lists that carry several tensors between ops."""

import math
from typing import Any

import torch
from torch import Tensor

from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.tensors import filled, stepped
from stretto.frontends.translation.values import (
    Known,
    Number,
    Numbers,
    Value,
    as_tensor,
    is_small,
    surely,
)


def constant(values: list[Any], shape: list[int], dtype: torch.dtype, device: torch.device) -> Value:
    flat = Known.of(values, dtype)
    if len(values) == math.prod(shape) and is_small(shape):
        return Known(dtype, flat.items, len(shape))
    return flat.tensor(device).reshape(shape)


@translates("full")
def full(*, shape: list[int], value: Any, out: Type, device: torch.device) -> Value:
    return filled(shape, value, out.dtype, device)


@translates("full_int_array")
def full_int_array(*, value: list[int], out: Type) -> Known:
    return Known.of(value, out.dtype)


@translates("full_like", "fill")
def full_like(x: Value, value: Value, *, out: Type, device: torch.device) -> Value:
    return filled(x.shape, value, out.dtype, device)


@translates("full_with_tensor")
def full_with_tensor(value: Value, shape: Numbers, *, out: Type, device: torch.device) -> Value:
    return filled(shape, value, out.dtype, device)


@translates("full_batch_size_like")
def full_batch_size_like(
    x: Value, *, shape: list[int], value: Any, input_dim_idx: int, output_dim_idx: int, out: Type, device: torch.device
) -> Value:
    sizes = list(shape)
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return filled(sizes, value, out.dtype, device)


@translates("empty")
def empty(shape: Numbers, *, out: Type, device: torch.device) -> Value:
    return filled(shape, 0, out.dtype, device)


@translates("empty_like")
def empty_like(x: Value, *, out: Type, device: torch.device) -> Value:
    return filled(x.shape, 0, out.dtype, device)


@translates("assign", "assign_out_", "share_data", "memcpy", "print")
def assign(x: Any, overwritten: Any) -> Any:
    return x


@translates("assign_value")
def assign_value(overwritten: Any, *, shape: list[int], values: list[Any], out: Type, device: torch.device) -> Value:
    return constant(values, shape, out.dtype, device)


@translates("cast")
def cast(x: Value, *, out: Type) -> Value:
    return Known.of(x.items, out.dtype, x.ndim) if isinstance(x, Known) else x.to(out.dtype)


@translates("arange")
def arange(start: Number, end: Number, step: Number, *, out: Type, device: torch.device) -> Tensor:
    return stepped(start, end, step, out.dtype, device)


@translates("linspace")
def linspace(start: Tensor, stop: Tensor, number: Number, *, out: Type, device: torch.device) -> Tensor:
    wide = torch.float64 if out.dtype == torch.float64 else torch.float32
    first, last = (end.reshape(()).to(out.dtype).to(wide) for end in (start, stop))
    index = torch.arange(number, device=device)
    step = (last - first) / torch.sym_max(number - 1, 1)
    from_start = (index < number // 2) | (index == 0)
    return torch.where(from_start, first + step * index, last - step * (number - 1 - index)).to(out.dtype)


@translates("eye")
def eye(num_rows: Number, num_columns: Number, *, out: Type, device: torch.device) -> Tensor:
    rows, columns = (torch.arange(torch.sym_int(count), device=device) for count in (num_rows, num_columns))
    return (rows[:, None] == columns).to(out.dtype)


@translates("meshgrid")
def meshgrid(inputs: list[Tensor]) -> list[Tensor]:
    return list(torch.meshgrid(inputs, indexing="ij"))


@translates("one_hot")
def one_hot(x: Tensor, num_classes: Number) -> Tensor:
    return (x.unsqueeze(-1) == torch.arange(num_classes, dtype=x.dtype, device=x.device)).float()


@translates("sequence_mask")
def sequence_mask(x: Tensor, max_len: Number, *, out: Type) -> Tensor:
    longest = x.max().item() if surely(max_len < 0) else max_len
    return (torch.arange(longest, device=x.device) < x.unsqueeze(-1)).to(out.dtype)


@translates("uniform")
def uniform(shape: Numbers, low: Number, high: Number, *, out: Type, device: torch.device) -> Tensor:
    return torch.rand(shape, dtype=out.dtype, device=device) * (high - low) + low  # type: ignore[no-any-return]


@translates("gaussian")
def gaussian(shape: Numbers, *, mean: float, std: float, out: Type, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=out.dtype, device=device) * std + mean


@translates("builtin.unsaved")
def unsaved() -> tuple[None]:
    return (None,)


@translates("builtin.split")
def unpack(x: list[Value]) -> tuple[Value, ...]:
    return tuple(x)


@translates("builtin.slice")
def element(x: list[Value], *, index: int) -> Value:
    return x[index]


@translates("create_array")
def create_array() -> list[Value]:
    return []


@translates("array_write_")
def array_write(array: list[Value], x: Value, index: Number) -> list[Value]:
    if index > len(array):
        raise IndexError(f"element {index} is written before element {len(array)}")
    return [*array[:index], x, *array[index + 1 :]]


@translates("array_read", "slice_array_dense")
def array_read(array: list[Value], index: Number) -> Value:
    return array[int(index)]


@translates("array_length")
def array_length(array: list[Value], *, out: Type) -> Known:
    return Known(torch.int64, (len(array),), len(out.shape))


@translates("array_to_tensor")
def array_to_tensor(array: list[Value], *, axis: int, use_stack: bool, device: torch.device) -> tuple[Tensor, Known]:
    joined = (torch.stack if use_stack else torch.cat)(as_tensor(array, device), axis)
    return joined, Known.of([1 if use_stack else x.shape[axis] for x in array], torch.int32)
