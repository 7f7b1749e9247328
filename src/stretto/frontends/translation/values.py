"""Small tensors whose elements are known without reading an input's data.

Saved graphs pass sizes, axes and bounds as tensors. Following their elements as numbers, symbolic while
tracing, is what lets every shape in the model be worked out from the inputs' ranges.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

MAX_KNOWN = 16
"""The most elements that are followed one by one."""


@dataclass(frozen=True)
class Known:
    """A scalar or a short vector. Even with a floating dtype, a symbolic element may be a `SymInt`."""

    dtype: torch.dtype
    items: tuple[Any, ...]
    ndim: int = 1

    @staticmethod
    def of(items: Iterable[Any], dtype: torch.dtype, ndim: int = 1) -> "Known":
        return Known(dtype, tuple(converted(item, dtype) for item in items), ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.items),) * self.ndim

    def tensor(self, device: torch.device) -> Tensor:
        if len(self.items) == 1:
            return torch.full(self.shape, self.items[0], dtype=self.dtype, device=device)
        if any(map(is_symbolic, self.items)):
            return torch.cat([torch.full((1,), item, dtype=self.dtype, device=device) for item in self.items])
        return torch.tensor(self.items, dtype=self.dtype, device=device)


Value = Tensor | Known
Number = Annotated[Any, "the one element of an operand"]
Numbers = Annotated[list[Any], "the elements of an operand, or of a list of scalars"]
Elements = Annotated[list[Any], "like Numbers, but an element that depends on data stays a tensor, of rank 0"]


def is_symbolic(item: Any) -> bool:
    return isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool)


def surely(condition: Any) -> bool:
    """Whether a condition on sizes holds over their whole range. Asking decides nothing."""
    return bool(statically_known_true(condition))


def is_small(shape: Iterable[Any]) -> bool:
    sizes = list(shape)
    return len(sizes) <= 1 and all(isinstance(size, int) and 0 <= size <= MAX_KNOWN for size in sizes)


def converted(item: Any, dtype: torch.dtype) -> Any:
    """A number as an element of `dtype` would hold it."""
    if dtype == torch.bool:
        return item if isinstance(item, bool | torch.SymBool) else item != 0
    if isinstance(item, torch.SymBool):
        return torch.sym_ite(item, 1, 0)
    if is_symbolic(item):
        return item if dtype.is_floating_point else torch.sym_int(item)
    if dtype.is_complex:
        return item
    if dtype.is_floating_point:
        return _rounded(float(item), dtype)
    limits = torch.iinfo(dtype)
    if isinstance(item, float):  # The file keeps integers as doubles, which round the largest int64 up.
        item = int(min(max(item, -(2**63)), 2**63 - 1))
    return (item - limits.min) % (limits.max - limits.min + 1) + limits.min


def _rounded(number: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64:
        return number
    with np.errstate(over="ignore"):
        single = np.float32(number)
        if dtype == torch.bfloat16 and np.isfinite(single):
            bits = int(single.view(np.uint32))
            return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))
        return float(np.float16(single) if dtype == torch.float16 else single)


def as_tensor(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [as_tensor(item, device) for item in value]
    return value.tensor(device) if isinstance(value, Known) else value


def numbers(value: Any) -> list[Any]:
    """The elements of an operand. Those of a real tensor depend on data, and cost a wait for it."""
    if isinstance(value, list):
        return [number for item in value for number in numbers(item)]
    if isinstance(value, Tensor):
        return value.reshape(-1).tolist() if value.ndim else [value.item()]
    return list(value.items) if isinstance(value, Known) else [value]


def elements(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [element for item in value for element in elements(item)]
    return list(value.reshape(-1).unbind()) if isinstance(value, Tensor) else numbers(value)


def scalar(value: Value, device: torch.device) -> Any:
    """An operand of one element as a number if it is a constant, and otherwise as a tensor of rank 0."""
    if isinstance(value, Known) and not is_symbolic(value.items[0]):
        return value.items[0]
    return as_tensor(value, device).reshape(())
