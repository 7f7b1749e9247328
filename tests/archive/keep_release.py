"""Records what a release leaves in its users' hands, so that later versions are held to it.

PYTHONPATH=RELEASE/src python -P tests/archive/keep_release.py NAME

This uses only the public interface, so it runs against the source of any release. Run it with no GPU and with
the oldest TensorRT-RTX, which the GPU tests use. It writes `kept/NAME.tar.xz` and `kept/NAME-api.json`.
"""

import inspect
import json
import linecache
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
import types
from pathlib import Path

import torch
import typer

import stretto
import stretto.extend
from stretto.cli import app

HERE = Path(__file__).absolute().parent


def _described(thing):
    """The name, kind and default of each of a function's parameters, in order. None for anything else."""
    if not inspect.isfunction(thing):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def public_api():
    """Each public name, with its parameters if it is a function or a command."""
    found = {}
    for module in (stretto, stretto.extend):
        found |= {f"{module.__name__}.{name}": _described(getattr(module, name)) for name in module.__all__}
    for cls, base in ((stretto.CompiledModule, torch.nn.Module), (stretto.extend.Value, object)):
        names = [name for name in dir(cls) if not name.startswith("_") and not hasattr(base, name)]
        found |= {f"{cls.__name__}.{name}": _described(getattr(cls, name)) for name in names}
    main = typer.main.get_command(app)
    for name, command in {"": main, **main.commands}.items():
        found[f"$ stretto {name}".strip()] = parameters = []
        for p in command.params:
            default = None if p.required else repr(p.default)
            if p.param_type_name == "argument":
                parameters.append(["argument", "POSITIONAL_ONLY", default])
            else:
                parameters += [[flag, "KEYWORD_ONLY", default] for flag in (*p.opts, *p.secondary_opts)]
    return found


def _models():
    """`tests.archive.models` under a relative path, since saved files quote the model's lines with their paths."""
    path, source = "tests/archive/models.py", (HERE / "models.py").read_text()
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    module = sys.modules["tests.archive.models"] = types.ModuleType("tests.archive.models")
    exec(compile(source, path, "exec"), vars(module))
    return module


def _make_files():
    models = _models()
    fast = models.compile_everything(cache=False)
    fast.save("portable.stretto")
    fast.save("non-portable.stretto", portable=False)
    Path("model.pickle").write_bytes(pickle.dumps(fast))
    Path("report.pickle").write_bytes(pickle.dumps(fast.report))
    models.compile_everything(cache=False, specialize=[{"n": 1}, {"n": 4}]).save("specialized.stretto")
    example = torch.ones(2, 4)
    stretto.compile(models.Scorer(), example, shapes=["n=1..8,4"], precision="fp16", cache=False).save("scorer.stretto")
    export = ["export", "scorer.stretto", "--triton", "triton", "--batching"]
    subprocess.run([sys.executable, "-m", "stretto.cli", *export], check=True)
    del sys.modules[models.__name__]  # So that results are stand-ins.
    result = stretto.load("portable.stretto", cache=False)(torch.ones(2, 4), {"shift": torch.ones(2, 1)})
    Path("result.pickle").write_bytes(pickle.dumps(result))


def main(name):
    assert not torch.cuda.is_available(), "Hide the GPU with CUDA_VISIBLE_DEVICES=''."
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _make_files()
        # Small plans are mostly padding and much alike, so one archive of all the files is tiny.
        with tarfile.open(HERE / "kept" / f"{name}.tar.xz", "x:xz") as archive:
            for path in sorted(path for path in Path().rglob("*") if path.is_file()):
                entry = tarfile.TarInfo(str(path))
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)
    rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in public_api().items())
    (HERE / "kept" / f"{name}-api.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
