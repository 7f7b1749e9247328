"""What several commands do with files."""

from collections.abc import Sequence
from pathlib import Path

from stretto.archive.codec import decode
from stretto.archive.format import Saved, refusing
from stretto.compiler.recipe import TRACE_KINDS
from stretto.errors import StrettoError
from stretto.graph.aten import AtenGraph


def check_writable(output: Path, *inputs: Path | str) -> Path:
    """Refuse a bad place for a result before the work, not after it."""
    target = output.expanduser()
    if target.is_dir() or not target.absolute().parent.is_dir():
        cause = "it is a folder" if target.is_dir() else "its folder does not exist"
        raise StrettoError(f"Cannot write '{output}': {cause}. Give the path of a file.")
    for word in map(str, inputs):
        for path in (Path(word), Path(word.partition("=")[2]), Path(word.rpartition(":")[0])):
            if target.exists() and path.expanduser().is_file() and target.samefile(path.expanduser()):
                raise StrettoError(f"'{output}' is also an input, and would be lost. Write to another file.")
    return output


def traced_graphs(saved: Saved, allow_ops: Sequence[str]) -> list[AtenGraph]:
    """The graph that each variant was compiled from. Empty if the file holds no trace."""
    if saved.trace is None:
        return []
    with refusing("the model's trace"):
        return [path.graph for path in decode(saved.trace, allow_ops, TRACE_KINDS).captured.paths]
