"""Shows which stage a compile is in, on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn


class Announce(Protocol):
    def __call__(self, stage: str, done: int = 0, total: int | None = None) -> None: ...


@contextmanager
def progress(quiet: bool = False) -> Iterator[Announce]:
    console = Console(file=sys.stderr)
    stage_column = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), stage_column, BarColumn(20), TaskProgressColumn(), TimeElapsedColumn()
    if quiet or not console.is_terminal:
        yield lambda stage, done=0, total=None: None
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task("", total=None)
        yield lambda stage, done=0, total=None: display.update(
            task, description=stage, completed=done, total=total, refresh=True
        )
