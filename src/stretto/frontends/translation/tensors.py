"""Makes and pads tensors whose sizes may be symbols."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.translation.values import Known, Value, converted, is_small, is_symbolic, numbers, surely


def filled(shape: Any, value: Any, dtype: torch.dtype, device: torch.device) -> Value:
    if isinstance(value, Tensor):
        return value.reshape(()).to(dtype).expand(shape)
    (number,) = numbers(value)
    if is_small(shape):
        return Known.of([number] * math.prod(shape), dtype, len(shape))
    return torch.full(shape, converted(number, dtype), dtype=dtype, device=device)


def stepped(start: Any, end: Any, step: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Whole numbers, even of a floating dtype, give a count that is exact in symbols.
    bounds = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (start, end, step)]
    start, end, step = bounds
    if all(isinstance(n, int | torch.SymInt) for n in bounds):
        count = -((start - end) // step) if is_symbolic(step) or step < 0 else (end - start + step - 1) // step
        index = torch.arange(torch.sym_max(count, 0), device=device)
    else:
        span = converted(end - start, dtype) if dtype == torch.float32 else end - start
        ratio = converted(span / step, torch.float32) if dtype == torch.float32 else span / step
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        index = torch.arange(torch.sym_max(math.ceil(ratio), 0), dtype=wide, device=device)
    return torch.add(index * step, start).to(dtype)


def pad_ends(x: Tensor, pairs: list[tuple[int, int]], value: float = 0, mode: str = "constant") -> Tensor:
    """Pad the last axes, given in order, before and after."""
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    if all(surely(amount == 0) for amount in amounts):
        return x
    return F.pad(x, amounts, mode, value if mode == "constant" else None)
