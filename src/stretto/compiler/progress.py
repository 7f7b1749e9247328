"""Shows which stage a compile is in, on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Announce = Callable[[str], None]


@contextmanager
def progress(quiet: bool = False) -> Iterator[Announce]:
    console = Console(file=sys.stderr)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    if quiet or not console.is_terminal:
        yield lambda stage: None
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task("", total=None)
        yield lambda stage: display.update(task, description=stage, refresh=True)
