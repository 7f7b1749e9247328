"""The file of an acceleration: the zip of a saved model, with other members.

learnt.json        each part's sizes and refusals, and the weights and settings that each build was made from
builds/0.bin       each build, as `CompiledModule.save` writes it
decoders/0.json    the layer graph of each decoder, which holds none of the model's plain parameters
decoders/0c0.bin   each constant of that graph
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module

import stretto
from stretto import weights
from stretto.accelerator.parts import Part, Refusal
from stretto.accelerator.watch import Facts
from stretto.archive import container
from stretto.archive.codec import Encoded, decode, encode
from stretto.archive.format import ACCELERATION, File, reading, refusing, writing
from stretto.compiled import CompiledModule, load
from stretto.compiler.decoder import Unbound
from stretto.errors import StrettoError

VERSION = 1
LEARNT = "learnt.json"


@dataclass(frozen=True, eq=False)
class SavedBuild:
    part: tuple[str, str]
    """Its path and method."""
    form: str
    facts: Facts
    timed: bool
    content: weights.Blob

    def is_for(self, part: Part, form: str) -> bool:
        return self.part == (part.path, part.method) and self.form == form

    def load(self, device: torch.device, options: dict[str, Any]) -> CompiledModule:
        return load(io.BytesIO(self.content), device=device if device.type == "cuda" else None, **options)


@dataclass(frozen=True, eq=False)
class SavedDecoder:
    path: str
    form: str
    facts: Facts
    unbound: Unbound


@dataclass(frozen=True)
class Saved:
    models: list[str]
    """The `architecture` of each module that the application has had."""
    precision: str | None
    parts: list[Part]
    builds: list[SavedBuild]
    decoders: list[SavedDecoder]


def architecture(root: Module) -> str:
    shapes = [(name, torch.nn.parameter.is_lazy(x) or list(x.shape)) for name, x in root.named_parameters()]
    return f"{type(root).__name__} {hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]}"


def write(file: File, saved: Saved) -> None:
    learnt = {
        "models": saved.models,
        "precision": saved.precision,
        "parts": [
            {
                "part": [part.path, part.method, part.kind],
                "seen": {outline: sorted(seen) for outline, seen in part.seen.items()},
                "refusals": {form: [r.reason, r.descends] for form, r in part.refusals.items()},
                "fixed": sorted(part.fixed),
                "volatile": sorted(part.volatile),
                "driver": part.is_driver,
            }
            for part in saved.parts
        ],
        "builds": [{"part": b.part, "form": b.form, "facts": b.facts, "timed": b.timed} for b in saved.builds],
        "decoders": [
            {"path": x.path, "form": x.form, "facts": x.facts, "parameters": x.unbound.parameters}
            for x in saved.decoders
        ],
    }
    members: dict[str, Any] = {LEARNT: json.dumps(learnt).encode()}
    for number, graph in enumerate(encode(decoder.unbound.graph) for decoder in saved.decoders):
        members[f"decoders/{number}.json"] = graph.text
        members |= {f"decoders/{number}c{n}.bin": array.data for n, array in enumerate(graph.arrays)}
    members |= {f"builds/{number}.bin": build.content for number, build in enumerate(saved.builds)}
    with writing(file) as output:
        facts = {ACCELERATION: VERSION, "stretto": stretto.__version__}
        container.pack(output, facts, ((name, data, weights.digest(data)) for name, data in members.items()))


def read(file: File) -> Saved:
    with refusing(f"'{file}'" if isinstance(file, str | os.PathLike) else "the file"):
        with reading(file) as opened:
            manifest, members = container.unpack(opened)
        if ACCELERATION not in manifest:
            raise StrettoError("it is one compiled model. Give it to `stretto.load`.")
        if manifest[ACCELERATION] != VERSION:
            raise StrettoError(
                f"it is an acceleration in format {manifest[ACCELERATION]!s:.20}, and this version reads format "
                f"{VERSION}. Upgrade Stretto."
            )
        learnt = json.loads(bytes(members[LEARNT]))
        builds = [
            SavedBuild(tuple(b["part"]), str(b["form"]), dict(b["facts"]), bool(b["timed"]), members[f"builds/{n}.bin"])
            for n, b in enumerate(learnt["builds"])
        ]
        decoders = [_decoder(x, f"decoders/{n}", members) for n, x in enumerate(learnt.get("decoders", ()))]
        parts = list(_parts(learnt["parts"]))
        return Saved(list(map(str, learnt["models"])), learnt["precision"], parts, builds, decoders)


def _decoder(entry: dict[str, Any], stem: str, members: dict[str, memoryview]) -> SavedDecoder:
    count = sum(name.startswith(f"{stem}c") for name in members)
    arrays = [np.frombuffer(members[f"{stem}c{number}.bin"], np.uint8) for number in range(count)]
    graph = decode(Encoded(bytes(members[f"{stem}.json"]), arrays, []))
    graph.verify()
    unbound = Unbound(graph, tuple(map(str, entry["parameters"])))
    return SavedDecoder(str(entry["path"]), str(entry["form"]), dict(entry["facts"]), unbound)


def _parts(entries: Iterable[dict[str, Any]]) -> Iterator[Part]:
    for entry in entries:
        part = Part(*map(str, entry["part"]))
        part.seen.update({outline: {tuple(map(int, row)) for row in seen} for outline, seen in entry["seen"].items()})
        part.refusals = {form: Refusal(str(why), bool(descends)) for form, (why, descends) in entry["refusals"].items()}
        part.fixed, part.volatile, part.is_driver = set(entry["fixed"]), set(entry["volatile"]), bool(entry["driver"])
        yield part
