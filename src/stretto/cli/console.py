"""What every command shares: results on standard output, all else on standard error, and the exit code."""

import importlib
import importlib.machinery
import importlib.util
import json
import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from enum import IntEnum
from pathlib import Path
from types import ModuleType
from typing import Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from stretto.errors import StrettoError, StrettoWarning, summarize


class Exit(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    MISTAKE = 2
    BUG = 70
    INTERRUPTED = 130


# The library's messages name its keyword arguments; these are the same options here.
_FLAGS = {
    "`shapes`": "--shape",
    "`precision`": "--precision",
    "`specialize`": "--specialize",
    "`tolerance`": "--tolerance",
    "`in_pytorch`": "--in-pytorch",
    "`in_fp32`": "--in-fp32",
    "`allow_ops`": "--allow-op",
    "`calls`": "--input",
    "`fallback=False`": "--no-fallback",
    "`fallback=True`": "--fallback",
    "`portable=False`": "--no-portable",
    "`portable=True`": "--portable",
}


def plain(text: object) -> Text:
    """Names from a model are neither Rich's markup nor the terminal's escape codes."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", str(text)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def with_flags(message: object) -> str:
    text = re.sub(r"shapes=\{'([^']*)': '([^']*)'\}", r"--shape \1=\2", str(message))
    return re.sub("|".join(_FLAGS), lambda match: _FLAGS[match[0]], text)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Output:
    def __init__(self, as_json: bool) -> None:
        self._as_json, self._stdout = as_json, sys.stdout
        self.stderr = Console(file=sys.stderr, soft_wrap=True)
        self.warnings: list[str] = []
        self.status = Exit.OK

    def result(self, data: dict[str, Any], *shown: RenderableType) -> None:
        if self._as_json:
            print(json.dumps(_strict(data | {"warnings": self.warnings}), indent=2), file=self._stdout, flush=True)
            return
        console = Console(file=self._stdout, width=None if self._stdout.isatty() else 160)
        for item in shown:
            console.print(plain(item) if isinstance(item, str) else item, soft_wrap=isinstance(item, str))

    def working(self, what: str) -> AbstractContextManager[Any]:
        return self.stderr.status(plain(what)) if self.stderr.is_terminal else nullcontext()

    def warn(self, message: object) -> None:
        if (text := with_flags(message)) not in self.warnings:
            self.warnings.append(text)
            self.stderr.print(Text.assemble(("Warning: ", "yellow"), plain(text)))

    def fail(self, message: object, status: Exit) -> None:
        self.status = status
        self.stderr.print(Text.assemble(("Error: ", "bold red"), plain(with_flags(message))))
        self.result({"error": with_flags(message)})


def import_users(module: str) -> Any:
    """Import a `.py` file, or a module as `python -m` would find it: in the current folder first."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    file = Path(os.path.expanduser(module)).absolute()
    try:
        return (
            _import_file(file) if file.suffix.lower() == ".py" and file.is_file() else importlib.import_module(module)
        )
    except (Exception, SystemExit) as error:
        raise StrettoError(
            f"Module '{module}' does not import: {users_fault(error)}. Run from its folder, or install it."
        ) from error


def _import_file(file: Path) -> ModuleType:
    """By its path, since its name may be no module's, as with `net.v2.py`, or another's, as with `random.py`."""
    sys.path.insert(0, str(file.parent))
    name = re.sub(r"\W", "_", file.stem)
    while name in sys.modules:
        if Path(getattr(sys.modules[name], "__file__", None) or "").resolve() == file.resolve():
            return sys.modules[name]
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def users_fault(error: BaseException) -> str:
    """An error in the user's own code, in one line with its place."""
    stack = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in stack if "importlib" not in frame.filename and frame.filename != __file__]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return summarize(error).rstrip(".") + (f" ({own[-1].filename}:{own[-1].lineno})" if own else "")


@contextmanager
def reporting(as_json: bool, imports: Sequence[str] | None) -> Iterator[Output]:
    out = Output(as_json)
    show = warnings.showwarning

    def show_ours(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if issubclass(category, StrettoWarning):
            out.warn(message)
        else:
            show(message, category, *rest, **more)

    try:
        # Whatever a model prints must stay out of the result.
        with warnings.catch_warnings(action="always", category=StrettoWarning), redirect_stdout(sys.stderr):
            warnings.showwarning = show_ours
            for module in imports or ():
                import_users(module)
            yield out
    except StrettoError as error:
        out.fail(error, Exit.MISTAKE)
    except BrokenPipeError:  # As with `| head`. Typer ends quietly.
        raise
    except OSError as error:
        out.fail(f"{error}. Check the path, its permissions and the room on the disk.", Exit.MISTAKE)
    except KeyboardInterrupt:
        out.fail("Interrupted.", Exit.INTERRUPTED)
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
            out.fail(f"Out of memory ({summarize(error)}). Use smaller shapes, or free some.", Exit.MISTAKE)
        else:
            traceback.print_exc()
            out.fail(f"{summarize(error)}. This is a bug in Stretto; please report it with the lines above.", Exit.BUG)
    raise typer.Exit(out.status)
