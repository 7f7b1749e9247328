"""Complex tensors inside an engine. Between engines they travel as `torch.view_as_real` lays them out."""

from dataclasses import dataclass
from typing import Any

import torch

from stretto.graph.sizes import Shape
from stretto.targets.tensorrt.builder.layout import concat, expand, narrow
from stretto.targets.tensorrt.builder.value import Value, as_value


@dataclass(frozen=True)
class Pair:
    real: Value
    imag: Value
    packed: Value | None = None
    """What the parts were cut from, which saves joining them again."""

    @classmethod
    def of(cls, operand: Any, dtype: torch.dtype) -> "Pair":
        """A tensor, number or size, real or complex, with parts of the real type `dtype`."""
        if isinstance(operand, Pair | complex):
            return cls(as_value(operand.real, dtype), as_value(operand.imag, dtype))
        real = as_value(operand, dtype)
        return cls(real, expand(as_value(0, dtype), real.shape))

    @classmethod
    def unpack(cls, x: Value) -> "Pair":
        real, imag = (narrow(x, -1, part, 1).reshape(*x.shape[:-1]) for part in (0, 1))
        return cls(real, imag, x)

    def pack(self) -> Value:
        if self.packed is not None:
            return self.packed
        return concat([self.real.unsqueeze(-1), self.imag.unsqueeze(-1)], -1)

    def broadcast(self, shape: Shape) -> "Pair":
        return Pair(expand(self.real, shape), expand(self.imag, shape))

    def conjugate(self) -> "Pair":
        return Pair(self.real, -self.imag)

    def __add__(self, other: "Pair") -> "Pair":
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Pair") -> "Pair":
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Pair") -> "Pair":
        return Pair(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)
