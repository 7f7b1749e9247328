"""Choices between ways to write the same computation, which differ only in speed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Choices:
    flipped: frozenset[str]
    plain: bool
    met: dict[str, bool] = field(default_factory=dict)
    """The rewrites that the model offered a place for, and whether each was made."""


_CHOICES: ContextVar[Choices] = ContextVar("choices")


@contextmanager
def choosing(flipped: Iterable[str] = (), plain: bool = False) -> Iterator[Choices]:
    """Inside, the `flipped` choices go against their defaults. If `plain`, no rewrite is made."""
    token = _CHOICES.set(choices := Choices(frozenset(flipped), plain))
    try:
        yield choices
    finally:
        _CHOICES.reset(token)


def prefers(rewrite: str, default: bool = True) -> bool:
    """Whether to make a rewrite. Ask only where it applies, as `tune` times each one that was asked about."""
    choices = _CHOICES.get(None)
    if choices is None:
        return default
    choices.met[rewrite] = not choices.plain and default != (rewrite in choices.flipped)
    return choices.met[rewrite]
