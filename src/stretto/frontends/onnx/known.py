"""Known elements of any rank. Exporters reshape and transpose lists of sizes, as they do for `Pad`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stretto.frontends.translation.values import Known, is_symbolic, numbers

MAX_ELEMENTS = 64


@dataclass(frozen=True)
class Table(Known):
    """Of rank 2 or more, with its items in row-major order."""

    sizes: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def tensor(self, device: torch.device) -> Tensor:
        return Known(self.dtype, self.items).tensor(device).reshape(self.sizes)


def known(items: Iterable[Any], dtype: torch.dtype, shape: Sequence[int]) -> Known:
    items = tuple(items)
    return Known(dtype, items, len(shape)) if len(shape) < 2 else Table(dtype, items, len(shape), tuple(shape))


def is_few(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= MAX_ELEMENTS


def from_tensor(x: Tensor) -> Known:
    return known(numbers(x), x.dtype, x.shape)


def is_constant(value: Any) -> bool:
    """Whether an operand, or an attribute in its place, holds neither symbols nor data."""
    if isinstance(value, list):
        return all(map(is_constant, value))
    return is_constant(list(value.items)) if isinstance(value, Known) else not _varies(value)


def _varies(value: Any) -> bool:
    return isinstance(value, Tensor) or is_symbolic(value)


def lone_number(value: Any, rank: int) -> Any:
    """A constant that broadcasts to any tensor of `rank` as a number would, or else None."""
    fits = isinstance(value, Known) and len(value.items) == 1 and value.ndim <= rank and value.dtype != torch.bool
    return value.items[0] if fits and is_constant(value) else None


def counts(value: Any) -> list[Any]:
    """An operand's elements as sizes. The tracer must be told that one which data decides is not negative."""
    found = numbers(value)
    for count in found:
        torch._check(count >= 0)
    return found
