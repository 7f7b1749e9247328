"""Every error and warning that Stretto raises."""

import os
import sys
import textwrap
from functools import cache
from pathlib import Path


class StrettoError(Exception):
    """Base of all Stretto's errors. The message names the cause and what to do."""


class StrettoWarning(UserWarning):
    """Something works, but probably not as intended."""


class Unsupported(StrettoError):
    """Raised by a converter: TensorRT cannot compute this exactly, so PyTorch will."""


class BuildError(StrettoError):
    """TensorRT would not build a network. `layer` is the index of the layer at fault, if known."""

    def __init__(self, message: str, layer: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer


def summarize(error: BaseException) -> str:
    """The type and first line of somebody else's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {textwrap.shorten(lines[0], 400)}" if lines else type(error).__name__


@cache
def short_path(filename: str) -> str:
    """A source file as its package or project names it. Lines of code are saved, and must not tell of this machine."""
    path, roots = Path(filename), (Path(os.path.abspath(root)) for root in ("", *sys.path))
    ways = [path.relative_to(root) for root in roots if root.name and path.is_relative_to(root)]
    return min(ways, key=lambda way: len(way.parts), default=Path(path.name)).as_posix()
