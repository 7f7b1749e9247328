"""Choices between ways to write the same computation, which differ only in speed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Spelling:
    flipped: frozenset[str]
    plain: bool
    met: dict[str, bool] = field(default_factory=dict)
    """The rewrites that the model offered a place for, and whether each was made."""


_SPELLING: ContextVar[Spelling] = ContextVar("spelling")


@contextmanager
def spelled(flipped: Iterable[str] = (), plain: bool = False) -> Iterator[Spelling]:
    """Inside, the `flipped` choices go against their defaults. If `plain`, no rewrite is made."""
    token = _SPELLING.set(spelling := Spelling(frozenset(flipped), plain))
    try:
        yield spelling
    finally:
        _SPELLING.reset(token)


def prefers(rewrite: str, default: bool = True) -> bool:
    """Whether to make a rewrite. Ask only where it applies, as `tune` times each one that was asked about."""
    spelling = _SPELLING.get(None)
    if spelling is None:
        return default
    spelling.met[rewrite] = not spelling.plain and default != (rewrite in spelling.flipped)
    return spelling.met[rewrite]
