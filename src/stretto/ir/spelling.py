"""Ways of writing the same network that run at different speeds.

Each is on unless `tune` has timed it and found it slower. The gains are listed in docs/speed.md.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

Spelling = Literal["folded_stem", "matmul_convolution", "packed_qkv", "tanh_gelu", "causal_attention"]


@dataclass
class Choices:
    off: frozenset[str] = frozenset()
    asked: set[str] = field(default_factory=set)
    """The spellings that the model gave occasion for."""


_CHOICES: ContextVar[Choices] = ContextVar("choices")


@contextmanager
def choosing(off: frozenset[str]) -> Iterator[Choices]:
    token = _CHOICES.set(choices := Choices(off))
    try:
        yield choices
    finally:
        _CHOICES.reset(token)


def prefers(spelling: Spelling) -> bool:
    """Ask last, once the spelling is known to apply."""
    choices = _CHOICES.get(None) or Choices()
    choices.asked.add(spelling)
    return spelling not in choices.off
