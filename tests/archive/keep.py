"""Records the file format, so that later versions are held to it.

python -m tests.archive.keep names    pin the classes and fields that have been added
python -m tests.archive.keep file     keep a file from this format and TensorRT, made with no GPU
"""

import enum
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import torch

from stretto.archive.container import FORMAT
from stretto.archive.tags import kinds
from stretto.compiler.recipe import TRACE_KINDS
from stretto.graph.sizes import FUNCTIONS
from tests.archive.editing import edited, members_of, zipped
from tests.archive.models import compile_everything

KEPT = Path(__file__).parent / "kept"
NAMES = KEPT / f"format{FORMAT}.json"


def names():
    """The fields of each tag, or its values if it is an enum."""
    found = {"size functions": sorted(FUNCTIONS)}
    for kind in kinds(TRACE_KINDS):
        is_enum = issubclass(kind.cls, enum.Enum)
        found[kind.tag] = [member.value for member in kind.cls] if is_enum else list(kind.attributes)
    return found


def pin_names():
    pinned = json.loads(NAMES.read_text()) if NAMES.exists() else {}
    for name, fields in names().items():
        # A field that comes later is marked, since files from before it rely on its default.
        known = [field.removeprefix("+") for field in pinned.setdefault(name, fields)]
        pinned[name] += [f"+{field}" for field in fields if field not in known]
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in sorted(pinned.items()))
    NAMES.write_text(f"{{\n{rows}\n}}\n")


def keep_file():
    assert not torch.cuda.is_available(), "Hide the GPU with CUDA_VISIBLE_DEVICES=''."
    fast = compile_everything(cache=False, buckets=True, specialize=[{"n": 3}])
    assert fast.report.buckets
    release = ".".join(fast.report.tensorrt.split()[-1].split(".")[:2])
    path = KEPT / f"format{FORMAT}-rtx{release}.stretto"
    assert not path.exists(), f"{path} is kept for good."
    fast.save(file := io.BytesIO())
    # Source lines name this checkout's folder.
    texts = {name: text for name, text in members_of(file.getvalue()).items() if name in ("program.json", "trace.json")}
    relative = {name: re.sub(rb'"/[^"]*/(?=tests/archive/)', b'"', text) for name, text in texts.items()}
    members = members_of(edited(file.getvalue(), relative))
    path.write_bytes(zipped(members, zipfile.ZIP_DEFLATED))  # Small plans are mostly padding.


if __name__ == "__main__":
    KEPT.mkdir(exist_ok=True)
    for command in sys.argv[1:]:
        {"names": pin_names, "file": keep_file}[command]()
