"""What the members of a saved file hold.

program.json              the `Program`: signature, layer graphs, fallback ops, report
program/0.plan            a plan for each engine
program/0.safetensors     the bytes of weights, constants and buffers, in shards
trace.json, trace/...     the trace without its weights, which only `swap_weights` reads
"""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import Any, BinaryIO

import safetensors.numpy

import stretto
from stretto.archive import container
from stretto.archive.atomic import replacing
from stretto.archive.codec import Bytes, Encoded, decode, encode
from stretto.archive.walk import instances, rewritten
from stretto.errors import StrettoError, summarize
from stretto.program.steps import Program
from stretto.targets.tensorrt.step import EngineStep

File = str | os.PathLike[str] | BinaryIO

SHARD_BYTES = 32 << 20
"""Shards are copied whole as they are written and read, and are checked side by side."""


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

    @property
    def portable(self) -> bool:
        """Whether each engine has its layers, and so can be built again or evaluated."""
        graphs = [step.graph for step in instances(self.program, EngineStep)]
        return all(graph.layers or set(graph.outputs) <= set(graph.inputs) for graph in graphs)

    def without_layers(self) -> "Saved":
        def strip(step: EngineStep) -> EngineStep:
            return replace(step, graph=replace(step.graph, layers=()), left_out=step.outline)

        return replace(self, program=rewritten(self.program, EngineStep, strip), trace=None)


def write(file: File, saved: Saved) -> None:
    members = [_members("program", encode(saved.program))]
    members += [_members("trace", saved.trace)] if saved.trace else []
    facts = {
        "stretto": saved.stretto,
        "tensorrt": saved.program.report.tensorrt,
        "cuda_graphs": saved.cuda_graphs,
        "specialize": saved.specialize,
        "notes": saved.notes,
    }
    opened = replacing(file) if isinstance(file, str | os.PathLike) else nullcontext(_binary(file, "write"))
    with opened as output:
        container.pack(output, facts, (member for part in members for member in part))


def read(file: File, allow_ops: Collection[str] = ()) -> Saved:
    """Check and decode a file. No plan goes to TensorRT."""
    name = f"'{file}'" if isinstance(file, str | os.PathLike) else "the file"
    with refusing(name):
        with _opened(file) as opened:
            manifest, members = container.unpack(opened)
        program = decode(_encoded("program", members), allow_ops)
        if not isinstance(program, Program):
            raise container.damaged("it holds no program")
        trace = _encoded("trace", members) if "trace.json" in members else None
        notes = {name: str(text) for name, text in manifest["notes"].items()}
        return Saved(
            program, bool(manifest["cuda_graphs"]), trace, notes, str(manifest["stretto"]), bool(manifest["specialize"])
        )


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


def _opened(file: File) -> AbstractContextManager[BinaryIO]:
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


def _members(part: str, encoded: Encoded) -> Iterator[tuple[str, bytes]]:
    yield f"{part}.json", encoded.text
    for index, plan in enumerate(encoded.plans):
        yield f"{part}/{index}.plan", plan
    shards: list[dict[str, Bytes]] = []
    room = -1
    for index, array in enumerate(encoded.arrays):
        if array.size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][str(index)] = array
        room -= array.size
    for index, shard in enumerate(shards):
        yield f"{part}/{index}.safetensors", safetensors.numpy.save(shard)


def _encoded(part: str, members: dict[str, bytes]) -> Encoded:
    """Takes the part's members out of `members`, so that each is freed once it is read."""

    def numbered(suffix: str) -> Iterator[bytes]:
        names = (f"{part}/{index}.{suffix}" for index in count())
        return map(members.pop, takewhile(members.__contains__, names))

    arrays = {key: array for shard in numbered("safetensors") for key, array in safetensors.numpy.load(shard).items()}
    in_order = [arrays[str(index)].reshape(-1).view("uint8") for index in range(len(arrays))]
    return Encoded(members.pop(f"{part}.json"), in_order, list(numbered("plan")))
