"""A file's graph: blocks of ops, which read and make values that go by number."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from stretto.program.signature import dtype_name

ABSENT = 0
"""The id of an optional operand that was left out."""


@dataclass(frozen=True)
class Type:
    """What the file declares of a tensor. A size of -1 is dynamic."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class Op:
    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[Any, ...]
    """For each result a `Type`, a list of them, or None if it is not made of dense tensors."""
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: tuple["Block", ...] = ()
    layer: str = "the top layer"
    """Where it stands in the model, for errors."""

    def __str__(self) -> str:
        return f"{self.name} in {self.layer}"

    def reads(self) -> list[int]:
        """The operands, and what the blocks take from outside."""
        outside = (value for block in self.blocks for value in block.free())
        return [value for value in (*self.operands, *outside) if value != ABSENT]


@dataclass(frozen=True)
class Block:
    arguments: tuple[int, ...]
    ops: tuple[Op, ...]
    results: tuple[int, ...]

    def free(self) -> list[int]:
        """The values that are read here and made outside."""
        made, free = {ABSENT, *self.arguments}, []
        for op in self.ops:
            free += [value for value in op.reads() if value not in made]
            made.update(op.results)
        return list(dict.fromkeys((*free, *(value for value in self.results if value not in made))))

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()
