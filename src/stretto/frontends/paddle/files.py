"""Finds a saved model's files, and has Paddle rewrite what is not yet in its JSON format."""

import copy
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stretto.errors import StrettoError, summarize
from stretto.frontends.translation.blocks import Type
from stretto.program.signature import dtype_name

PROGRAMS = (".json", ".pdmodel")
WEIGHTS = ".pdiparams"

# In a process of its own, since it switches Paddle's global modes, and GPU builds of Paddle clash with PyTorch.
_UPGRADE = """
import contextlib, sys, paddle
paddle.enable_static()
with paddle.pir_utils.OldIrGuard(), open(sys.argv[1], "rb") as file:
    legacy = paddle.static.deserialize_program(file.read())
    for op in (op.desc for block in legacy.blocks for op in block.ops):
        with contextlib.suppress(Exception):
            op.check_attrs()  # Gives the attributes that Paddle has added since their defaults.
    program = paddle.pir.translate_to_pir(legacy.desc)
paddle.save(program, sys.argv[2])
"""


def _files_at(prefix: Path, *suffixes: str) -> list[Path]:
    paths = (Path(f"{prefix}{spelled}") for suffix in suffixes for spelled in (suffix, suffix.upper()))
    return list(filter(os.path.isfile, paths))


def programs_at(prefix: Path) -> list[Path]:
    return _files_at(prefix, *PROGRAMS)


def weights_of(program: Path) -> Path:
    return next(iter(_files_at(program.with_suffix(""), WEIGHTS)), program.with_suffix(WEIGHTS))


def config_of(program: Path) -> Path | None:
    """PaddleX and PaddleOCR publish `inference.yml` with a model, and PaddleDetection `infer_cfg.yml`."""
    stems = (program.stem, "inference", "infer_cfg")
    found = (path for stem in stems for path in _files_at(program.parent / stem, ".yml", ".yaml"))
    return next(map(Path.absolute, found), None)


def find_program(path: Path) -> Path:
    """The program that a folder, a file or the prefix given to `paddle.jit.save` stands for."""
    if path.is_dir():
        return _only_program(path)
    suffix = path.suffix.lower()
    if suffix == ".pdparams":
        raise StrettoError(
            f"'{path}' holds weights for training, without a program. Export the model with `paddle.jit.save`."
        )
    if suffix in PROGRAMS and path.is_file():
        return path
    if found := programs_at(path.with_suffix("") if suffix == WEIGHTS else path):
        return found[0]
    raise StrettoError(f"There is no Paddle program at '{path}'. Give a model's folder, .json file or .pdmodel file.")


def _only_program(folder: Path) -> Path:
    def is_program(path: Path) -> bool:
        """Folders also hold configurations and vocabularies in JSON."""
        if path.suffix.lower() not in PROGRAMS or path.name.startswith("._") or not path.is_file():
            return False
        return path.suffix.lower() != ".json" or weights_of(path).is_file() or b'"base_code"' in path.read_bytes()

    # Where a model is there in both formats, the JSON one comes last.
    programs = sorted(filter(is_program, folder.iterdir()), key=lambda path: path.suffix.lower(), reverse=True)
    found = {path.stem: path for path in programs}
    if len(found) == 1:
        return found.popitem()[1]
    inside = sorted(found.values()) or sorted(path.parent for path in folder.glob(f"*/*{WEIGHTS}"))
    if inside:
        names = ", ".join(dict.fromkeys(f"'{path.name}'" for path in inside))
        raise StrettoError(f"'{folder}' holds {'several models' if found else 'models in folders'}: {names}. Name one.")
    raise StrettoError(
        f"'{folder}' holds no Paddle program (a .json or .pdmodel file beside a {WEIGHTS} file). "
        "Export the model there with `paddle.jit.save`."
    )


def upgrade(legacy: Path, folder: Path) -> Path:
    """Write a `.pdmodel` program as JSON. Its weights file serves both."""
    if importlib.util.find_spec("paddle") is None:
        raise StrettoError(
            f"'{legacy}' is in Paddle's legacy format, which only Paddle reads. "
            "Install it with `pip install 'stretto[paddle]'`, or save the model as JSON with Paddle 3."
        )
    target = folder / "model.json"
    command = [sys.executable, "-P", "-c", _UPGRADE, str(legacy), str(target)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in reversed(lines) if "Error" in line), lines[-1]).strip()
        raise StrettoError(f"Paddle cannot read '{legacy}' ({cause}). Check the file, or export the model again.")
    return target


def save_layer(layer: Any, inputs: Sequence[tuple[str, Type]] | None, folder: Path) -> Path:
    """Save a live `paddle.nn.Layer` for inference. Without `inputs`, it must have an `input_spec` of its own."""
    paddle = importlib.import_module("paddle")  # Whoever made the layer has imported it.
    specs = inputs and [paddle.static.InputSpec(t.shape, dtype_name(t.dtype), name) for name, t in inputs]
    try:
        # Saving changes a layer's mode and its `forward`.
        twin = layer if isinstance(layer, paddle.jit.TranslatedLayer) else copy.deepcopy(layer)
        twin.eval()
        paddle.jit.save(twin, str(folder / "model"), input_spec=specs)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if "Error" in line]
        raise StrettoError(
            f"Paddle cannot save the {type(layer).__name__} as a program ({lines[-1] if lines else summarize(error)}). "
            "Give `stretto.compile` examples or `shapes` with which `paddle.jit.save` works."
        ) from error
    return find_program(folder)
