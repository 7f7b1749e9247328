"""What several commands do with files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stretto.archive.codec import decode
from stretto.archive.format import Saved, refusing
from stretto.compiler.recipe import TRACE_KINDS
from stretto.errors import StrettoError
from stretto.graph.aten import AtenGraph


@dataclass(frozen=True)
class Kind:
    """A kind of result, known by its suffix or by how it begins."""

    name: str
    suffixes: tuple[str, ...]
    start: bytes

    def fits(self, path: Path) -> bool:
        if path.suffix.lower() in self.suffixes:
            return True
        with path.open("rb") as file:
            return bool(re.match(self.start, file.read(64), re.DOTALL))


MODEL = Kind("a compiled model", (".stretto",), rb"PK.{28}program\.json")
PAGE = Kind("a page", (".html", ".htm"), rb"<!doctype html")
PLAN = Kind("a plan", (".plan", ".engine", ".trt"), rb".trt")
DESCRIPTION = Kind("a plan's description", (), rb'\{\s*"tensorrt":')


def check_writable(output: Path, *inputs: Path | str, kind: Kind | None = None) -> Path:
    """Refuse a bad place for a result before the work, not after it.

    A result replaces only its own `kind`, since nothing shows which files a model's code reads.
    """
    target = output.expanduser()
    if target.is_dir() or not target.absolute().parent.is_dir():
        cause = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise StrettoError(f"Cannot write '{output}': {cause}. Give the path of a file.")
    for word in map(str, inputs):
        for path in (Path(word), Path(word.partition("=")[2]), Path(word.rpartition(":")[0])):
            if target.exists() and path.expanduser().is_file() and target.samefile(path.expanduser()):
                raise StrettoError(f"'{output}' is also an input, and would be lost. Write to another file.")
    if kind and target.is_file() and target.stat().st_size and not kind.fits(target):
        raise StrettoError(f"'{output}' is not {kind.name}, and would be lost. Write to another file, or delete it.")
    return output


def traced_graphs(saved: Saved, allow_ops: Sequence[str]) -> list[AtenGraph]:
    """The graph that each variant was compiled from. Empty if the file holds no trace."""
    if saved.trace is None:
        return []
    with refusing("the model's trace"):
        return [path.graph for path in decode(saved.trace, allow_ops, TRACE_KINDS).captured.paths]
