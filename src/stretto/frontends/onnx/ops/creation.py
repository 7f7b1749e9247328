"""New tensors, and the sequences and optionals that carry tensors between ops."""

from typing import Any

import torch
from torch import Tensor

from stretto.frontends.onnx.dtypes import carried
from stretto.frontends.onnx.known import counts, lone_number
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.tensors import stepped
from stretto.frontends.translation.values import Known, Number, Numbers, Value, as_tensor, numbers

_ZERO = Known(torch.float32, (0.0,))


@translates("ConstantOfShape")
def full(shape: Value, *, value: Known = _ZERO, device: torch.device) -> Tensor:
    return torch.full(counts(shape), value.items[0], dtype=value.dtype, device=device)


@translates("Range")
def arange(start: Value, limit: Value, delta: Value, *, device: torch.device) -> Tensor:
    dtype = start.dtype
    if all(isinstance(x, Known) for x in (start, limit, delta)):
        first, last, step = numbers([start, limit, delta])
        return stepped(first, last, step, dtype, device)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    first, last, step = (as_tensor(x, device).reshape(()).to(wide) for x in (start, limit, delta))
    span = last if lone_number(start, 1) == 0 else last - first
    if lone_number(delta, 1) != 1:  # Left as it is, a span keeps whatever limits it has.
        span = span / step if dtype.is_floating_point else -(-span // step)
    (count,) = counts((span.ceil().long() if dtype.is_floating_point else span).clamp(min=0))
    return torch.arange(count, device=device).to(wide).mul(step).add(first).to(dtype)


@translates("EyeLike")
def eye(x: Value, *, dtype: int = 0, k: int = 0, device: torch.device) -> Tensor:
    rows, columns = (torch.arange(size, device=device) for size in x.shape)
    return (rows[:, None] + k == columns).to(carried(dtype) if dtype else x.dtype)


@translates("OneHot")
def one_hot(indices: Tensor, depth: Value, values: Tensor, *, axis: int = -1, device: torch.device) -> Tensor:
    (count,) = counts(depth.long() if isinstance(depth, Tensor) else Known.of(depth.items, torch.int64))
    index = indices.long().unsqueeze(-1)
    hot = torch.where(index < 0, index + count, index) == torch.arange(count, device=device)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)


@translates("RandomNormal")
def normal(*, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=carried(dtype), device=device) * scale + mean


@translates("RandomUniform")
def uniform(*, shape: list[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, device: torch.device) -> Tensor:
    return torch.rand(shape, dtype=carried(dtype), device=device) * (high - low) + low


@translates("RandomNormalLike")
def normal_like(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, device: torch.device) -> Tensor:
    return torch.randn(x.shape, dtype=carried(dtype) if dtype else x.dtype, device=device) * scale + mean


@translates("RandomUniformLike")
def uniform_like(x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, device: torch.device) -> Tensor:
    return torch.rand(x.shape, dtype=carried(dtype) if dtype else x.dtype, device=device) * (high - low) + low


@translates("SequenceEmpty")
def empty_sequence(*, dtype: int = 1) -> list[Value]:
    return []


@translates("SequenceConstruct")
def sequence(inputs: list[Value]) -> list[Value]:
    return inputs


@translates("SequenceLength")
def sequence_length(items: list[Value]) -> Known:
    return Known(torch.int64, (len(items),), 0)


@translates("SequenceAt", constant="position")
def sequence_at(items: list[Value], position: Number) -> Value:
    return items[int(position)]


@translates("SequenceInsert", constant="position")
def sequence_insert(items: list[Value], x: Value, position: Numbers | None) -> list[Value]:
    place = int(position[0]) if position else len(items)
    return [*items[:place], x, *items[place:]]


@translates("SequenceErase", constant="position")
def sequence_erase(items: list[Value], position: Numbers | None) -> list[Value]:
    kept = list(items)
    del kept[int(position[0]) if position else -1]
    return kept


@translates("ConcatFromSequence")
def join_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


@translates("SplitToSequence", constant="split")
def split_to_sequence(x: Tensor, split: Value | None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split_with_sizes([1] * x.shape[axis], axis) if keepdims else x.unbind(axis))
    return list(torch.split(x, numbers(split) if split.ndim else numbers(split)[0], axis))


@translates("Optional", "OptionalGetElement")
def optional(x: Any) -> tuple[Any]:
    return (x,)


@translates("OptionalHasElement")
def has_element(x: Any) -> Known:
    return Known(torch.bool, (x is not None,), 0)
