"""The op that launches a Triton kernel of the model's own. It lasts only as long as the process.

The op changes nothing: it returns what the kernel would have made of each tensor that it writes to.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from stretto.errors import StrettoError
from stretto.graph.aten import leaves, map_leaves

_ALIGNMENT = 16


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    rank: int
    written: bool
    memory: int
    """Equal for operands that are views of one memory, if the kernel writes to it."""


@dataclass(frozen=True)
class Given:
    """Stands for the operand of this index, or for the next of the op's numbers."""

    operand: int | None = None


@dataclass(frozen=True)
class _Layout:
    shape: list[int]
    strides: list[int]
    offset: int

    def is_that_of(self, x: Tensor) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, x.stride(), strict=True))

    @property
    def end(self) -> int:
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (0 if 0 in self.shape else last + 1)


@dataclass(frozen=True)
class Launch:
    """All about a launch but its tensors and numbers.

    The op's numbers are each operand's shape, strides and offset, then three for each grid, then the kernel's own.
    """

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Operand, ...]
    tuned: tuple[str, ...]
    """The parameters that autotuning sets, if the grid may depend on them."""
    settings: tuple[tuple[Any, ...], ...]
    """For each grid, their values."""

    def _layouts(self, numbers: Iterator[Any]) -> list[_Layout]:
        return [
            _Layout(list(islice(numbers, x.rank)), list(islice(numbers, x.rank)), next(numbers)) for x in self.operands
        ]

    def shapes(self, tensors: Sequence[Tensor | None], numbers: Sequence[Any]) -> list[Tensor]:
        like, pairs = _first(tensors), zip(self.operands, self._layouts(iter(numbers)), strict=True)
        return [like.new_empty(layout.shape, dtype=x.dtype) for x, layout in pairs if x.written]

    def _placed(self, tensors: Sequence[Tensor | None], layouts: list[_Layout]) -> list[Tensor]:
        """The kernel addresses its operands by the strides that the model had, and an engine's results have others."""
        placed: dict[int, Tensor] = {}
        for memory in {x.memory for x in self.operands}:
            group = {i: (x, layouts[i], tensors[i]) for i, x in enumerate(self.operands) if x.memory == memory}
            (index, (x, layout, given)), *others = group.items()
            if not others and not x.written and given is not None and layout.is_that_of(given):
                placed[index] = given
                continue
            start = min(layout.offset * x.dtype.itemsize for x, layout, _ in group.values())
            start -= start % _ALIGNMENT
            size = max(layout.end * x.dtype.itemsize for x, layout, _ in group.values()) - start
            buffer = _first(tensors).new_empty(size + -size % _ALIGNMENT, dtype=torch.uint8)
            for index, (x, layout, given) in group.items():
                offset = layout.offset - start // x.dtype.itemsize
                placed[index] = buffer.view(x.dtype).as_strided(layout.shape, layout.strides, offset)
                if given is not None:
                    once = tuple(slice(None if stride else 1) for stride in layout.strides)
                    placed[index][once].copy_(given[once])
        return [placed[index] for index in range(len(self.operands))]

    def run(self, tensors: Sequence[Tensor | None], numbers: Sequence[Any]) -> list[Tensor]:
        remaining = iter(numbers)
        placed = self._placed(tensors, self._layouts(remaining))
        grids = [tuple(islice(remaining, 3)) for _ in self.settings]

        def grid(meta: dict[str, Any]) -> tuple[int, ...]:
            if (setting := tuple(meta.get(name) for name in self.tuned)) not in self.settings:
                raise StrettoError(
                    f"Autotuning chose {self.tuned} = {setting} for a Triton kernel, which is not among its `configs`. "
                    "List it there, or launch the kernel in a `torch.library.custom_op`."
                )
            return grids[self.settings.index(setting)]

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, Given):
                return leaf
            return next(remaining) if leaf.operand is None else placed[leaf.operand]

        args, values = map_leaves(filled, (self.args, list(self.kwargs.values())))
        self.kernel[grid](*args, **dict(zip(self.kwargs, values, strict=True)))
        return [tensor for x, tensor in zip(self.operands, placed, strict=True) if x.written]


def wrappers_of(kernel: Any) -> list[Any]:
    """Its autotuners and heuristics from the outside in, and last what `triton.jit` made."""
    return [kernel, *wrappers_of(kernel.fn)] if hasattr(kernel.fn, "arg_names") else [kernel]


def _first(tensors: Sequence[Tensor | None]) -> Tensor:
    return next(x for x in tensors if x is not None)


LAUNCHES: list[Launch] = []
"""By the op's first argument. They hold no tensors."""
_numbers: dict[object, int] = {}
_numbering = threading.Lock()


def number_of(launch: Launch) -> int:
    """The same for equal launches, so that two traces of a model can be found to agree."""
    functions = tuple(
        id(leaf) for leaf in leaves([launch.kernel, launch.args, *launch.kwargs.values()]) if callable(leaf)
    )
    with _numbering:
        if (key := (functions, repr(launch))) not in _numbers:
            _numbers[key] = len(LAUNCHES)
            LAUNCHES.append(launch)
        return _numbers[key]


_LIBRARY = torch.library.Library("stretto_triton", "DEF")
_LIBRARY.define("launch(int launch, Tensor?[] tensors, Scalar[] numbers) -> Tensor[]")
_LIBRARY.impl("launch", lambda number, *args: LAUNCHES[number].run(*args), "CompositeExplicitAutograd")
LAUNCH = torch.ops.stretto_triton.launch.default
"""A tensor may be None if its elements have not been set."""
torch.library.register_fake(LAUNCH, lambda number, *args: LAUNCHES[number].shapes(*args), lib=_LIBRARY)
