"""What the members of a saved file hold.

program.json      the `Program`: signature, layer graphs, buckets, fallback ops, report
trace.json        the trace without its weights, which only `swap_weights` reads
weights/0.bin     the bytes of each distinct weight, constant and buffer
engines/0.bin     each distinct plan and set of compiled kernels

The two JSON parts refer to data by its place in their own lists of members, which are in the manifest.
"""

import os
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np

import stretto
from stretto import weights
from stretto.archive import container, migrations
from stretto.archive.atomic import replacing
from stretto.archive.codec import Encoded, decode, encode
from stretto.archive.walk import instances, rewritten
from stretto.errors import StrettoError, summarize
from stretto.program.steps import Program
from stretto.targets.tensorrt.step import EngineStep

File = str | os.PathLike[str] | BinaryIO
ACCELERATION = "acceleration"
"""In the manifest of a file for `accelerate`, the version of that file's own format."""


@dataclass(frozen=True)
class Saved:
    program: Program
    cuda_graphs: bool = True
    trace: Encoded | None = None
    notes: dict[str, str] = field(default_factory=dict)
    """Text for people, such as where the model came from."""
    stretto: str = stretto.__version__
    """The version that wrote the file."""
    specialize: bool = True
    gpu: str = ""
    """The model of GPU that the plans are for, if they are for only one."""

    @property
    def portable(self) -> bool:
        """Whether each engine has its layers, and so can be built again or evaluated."""
        graphs = [step.graph for step in instances(self.program, EngineStep)]
        return all(graph.layers or set(graph.outputs) <= set(graph.inputs) for graph in graphs)

    def without_layers(self) -> "Saved":
        """Buckets take their weights as inputs, so those stay if there are buckets."""

        def strip(step: EngineStep) -> EngineStep:
            padding = step.padding if step.buckets else None
            graph = replace(step.graph, layers=())
            return replace(step, graph=graph, left_out=step.outline, padding=padding, choices=())

        return replace(self, program=rewritten(self.program, EngineStep, strip), trace=None)


def write(file: File, saved: Saved) -> None:
    parts = {"program": encode(saved.program)} | ({"trace": saved.trace} if saved.trace else {})
    members = [(f"{part}.json", encoded.text, weights.digest(encoded.text)) for part, encoded in parts.items()]
    arrays, weight_members = _stored_once("weights", {part: encoded.arrays for part, encoded in parts.items()})
    plans, engine_members = _stored_once("engines", {part: encoded.plans for part, encoded in parts.items()})
    facts = {
        "stretto": saved.stretto,
        "tensorrt": saved.program.report.tensorrt,
        "gpu": saved.gpu,
        "cuda_graphs": saved.cuda_graphs,
        "specialize": saved.specialize,
        "notes": saved.notes,
        "parts": {part: {"weights": arrays[part], "engines": plans[part]} for part in parts},
    }
    with writing(file) as output:
        container.pack(output, facts, [*members, *engine_members, *weight_members])


def read(file: File, allow_ops: Collection[str] = ()) -> Saved:
    """Check and decode a file. No plan goes to TensorRT."""
    name = f"'{file}'" if isinstance(file, str | os.PathLike) else "the file"
    with refusing(name):
        with reading(file) as opened:
            manifest, members = container.unpack(opened)
        if ACCELERATION in manifest:
            raise StrettoError("it holds the parts of an application. Give it to `stretto.accelerate` as `saved`.")
        program = decode(_encoded("program", manifest, members), allow_ops)
        if not isinstance(program, Program):
            raise container.damaged("it holds no program")
        trace = _encoded("trace", manifest, members) if "trace.json" in members else None
        notes = {name: str(text) for name, text in manifest["notes"].items()}
        cuda_graphs, specialize = bool(manifest["cuda_graphs"]), bool(manifest["specialize"])
        return Saved(program, cuda_graphs, trace, notes, str(manifest["stretto"]), specialize, manifest.get("gpu", ""))


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Malformed bytes can raise anything in the zip, JSON and safetensors readers, or in a constructor."""
    try:
        yield
    except StrettoError as error:
        raise StrettoError(f"Cannot load {name}: {error}") from error.__cause__
    except MemoryError as error:
        raise StrettoError(f"Cannot load {name}: it does not fit in memory. Free some, and try again.") from error
    except Exception as error:
        raise StrettoError(f"Cannot load {name}: {container.damaged(summarize(error)[:200])}") from error


def _binary(file: Any, method: str) -> BinaryIO:
    if not hasattr(file, method) or hasattr(file, "encoding"):
        raise StrettoError(f"a {type(file).__name__} is no place for a model. Give a path, or a file in binary mode.")
    return file  # type: ignore[no-any-return]


def writing(file: File) -> AbstractContextManager[BinaryIO]:
    return replacing(file) if isinstance(file, str | os.PathLike) else nullcontext(_binary(file, "write"))


def reading(file: File) -> AbstractContextManager[BinaryIO]:
    if not isinstance(file, str | os.PathLike):
        if not _binary(file, "seekable").seekable():
            raise StrettoError("it is a stream that cannot seek. Read it into an `io.BytesIO` first.")
        return nullcontext(file)
    path = os.path.expanduser(file)
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise StrettoError("it is a folder or a device. Give the path of a file that `save` wrote.")
        return open(path, "rb")
    except OSError as error:
        raise StrettoError(f"{error.strerror}. Give the path of a file that `save` wrote.") from error


def _stored_once(
    folder: str, parts: Mapping[str, Sequence[weights.Bytes | weights.Blob]]
) -> tuple[dict[str, list[int]], list[container.Member]]:
    """For each part the number of the member that holds each of its items, and those members."""
    table = weights.Table()
    keys = {part: table.add(items) for part, items in parts.items()}
    numbers = {key: number for number, key in enumerate(table.entries)}
    members = [(f"{folder}/{numbers[key]}.bin", data, key) for key, data in table.entries.items()]
    return {part: [numbers[key] for key in keys[part]] for part in parts}, members


def _encoded(part: str, manifest: dict[str, Any], members: dict[str, memoryview]) -> Encoded:
    if manifest["format"] == 1:
        return migrations.from_format_1(part, members)
    listed = manifest["parts"][part]
    arrays = [np.frombuffer(members[f"weights/{number}.bin"], np.uint8) for number in listed["weights"]]
    plans: list[weights.Blob] = [members[f"engines/{number}.bin"].toreadonly() for number in listed["engines"]]
    return Encoded(bytes(members[f"{part}.json"]), arrays, plans)
