"""Records the file format, so that later versions are held to it.

python -m tests.archive.keep names    pin the classes and fields that have been added
python -m tests.archive.keep file     keep a file from this format and TensorRT, made with no GPU
"""

import dataclasses
import enum
import io
import json
import sys
import zipfile
from pathlib import Path

import torch

from stretto.archive.codec import kinds
from stretto.archive.container import FORMAT
from stretto.graph.sizes import FUNCTIONS
from tests.archive.editing import members_of, zipped
from tests.archive.models import compile_everything

KEPT = Path(__file__).parent / "kept"
NAMES = KEPT / f"format{FORMAT}.json"


def names():
    """What a program may hold. The ATen graph's classes are left out: only one version reads a trace."""
    found = {"size functions": sorted(FUNCTIONS)}
    for name, cls in kinds().items():
        if issubclass(cls, enum.Enum):
            found[name] = [member.value for member in cls]
        elif not cls.__module__.startswith("stretto.graph.aten"):
            found[name] = [field.name for field in dataclasses.fields(cls) if field.init]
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
    fast = compile_everything(cache=False)
    release = ".".join(fast.report.tensorrt.split()[-1].split(".")[:2])
    path = KEPT / f"format{FORMAT}-rtx{release}.stretto"
    assert not path.exists(), f"{path} is kept for good."
    # Source lines name this checkout's folder.
    fallbacks = fast.report.fallbacks
    fallbacks[:] = [dataclasses.replace(f, source=f.source[f.source.rfind("tests/archive") :]) for f in fallbacks]
    fast._recipe = None
    fast.save(file := io.BytesIO())
    path.write_bytes(zipped(members_of(file.getvalue()), zipfile.ZIP_DEFLATED))  # Small plans are mostly padding.


if __name__ == "__main__":
    KEPT.mkdir(exist_ok=True)
    for command in sys.argv[1:]:
        {"names": pin_names, "file": keep_file}[command]()
