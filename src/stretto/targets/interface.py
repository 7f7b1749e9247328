"""What every target gives the runtime: steps, which are plain data, and a way to run each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from stretto.graph import sizes
from stretto.graph.sizes import Expr, Point


@dataclass(frozen=True)
class Slot:
    """A use of a slot's tensor, as `dtype`. The first slots hold the call's leaves."""

    index: int
    dtype: torch.dtype
    copy: bool = False


class Step(Protocol):
    """A part of a model that one target runs. Steps pass tensors to each other through numbered slots."""

    @property
    def outputs(self) -> tuple[int | None, ...]:
        """The slot that each result goes to."""

    @property
    def measures(self) -> tuple[Any, ...]:
        """Where the data decides a result's shape or a result is a number: that shape or number."""

    def reads(self) -> Iterable[int]: ...


class LoadedStep(Protocol):
    @property
    def recordable(self) -> bool:
        """Whether it only launches kernels, and the same ones each time, so that a CUDA graph can hold it."""

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        """Enqueue the step on the current stream, and return its results. `key` stands for the sizes in `point`."""


def as_real(x: torch.Tensor) -> torch.Tensor:
    """Engines take and give complex numbers as pairs along one more axis."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def resolve(leaf: Any, slots: dict[int, Any], point: Point) -> Any:
    """The tensor or the number that a leaf of a step's arguments stands for in this call."""
    if isinstance(leaf, Slot):
        tensor = slots[leaf.index]
        if leaf.dtype.is_complex != tensor.is_complex():
            tensor = as_real(tensor) if tensor.is_complex() else torch.complex(*tensor.unbind(-1))
        return tensor.to(leaf.dtype, copy=True) if leaf.copy or tensor.dtype != leaf.dtype else tensor
    return sizes.evaluate(leaf, point) if isinstance(leaf, Expr) else leaf
