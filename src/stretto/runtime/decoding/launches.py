"""Runs a decoder's passes on the GPU, each from one CUDA graph, with the tiles that were fastest there."""

import json
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import numpy as np
import torch

import stretto
from stretto import compat
from stretto.errors import StrettoError
from stretto.progress import Announce
from stretto.runtime.binaries import Binaries, triton_release
from stretto.runtime.bucket_maker import side_by_side
from stretto.runtime.cuda_graph import CudaGraph, own_stream, write_numbers
from stretto.runtime.decoding.room import Extent, Room
from stretto.runtime.stopwatch import seconds_of
from stretto.runtime.store import platform
from stretto.runtime.table import Site
from stretto.targets.kernels import launching
from stretto.targets.kernels.blocks.operations import Tile
from stretto.targets.kernels.blocks.weights import Packed, laid_out
from stretto.targets.kernels.decoding.decoder import Decoder
from stretto.targets.kernels.decoding.passes import FEW_ROWS, KINDS, Kind, Pass
from stretto.targets.kernels.decoding.tables import Shared
from stretto.targets.kernels.kernel import Action, Clear, Kernel, Launch, memories
from stretto.targets.tensorrt.layers import Constant

TIMED_LENGTH = 256

_measured: dict[str, bytes] = {}
"""So that new weights cost no timing, even with no cache."""


@dataclass
class _Prepared:
    step: torch.Tensor
    scratch: torch.Tensor
    written: dict[Kind, dict[Hashable, Action]] = field(default_factory=lambda: {kind: {} for kind in KINDS})
    graphs: dict[Kind, CudaGraph] = field(default_factory=dict)


class Launches:
    def __init__(self, decoder: Decoder, site: Site) -> None:
        self._decoder, self._site = decoder, site
        self.passes = {kind: Pass(decoder, kind, *self._gpu()) for kind in KINDS}
        self.tiles = {kind: [tiles[0] for tiles in each.choices] for kind, each in self.passes.items()}
        self._weights: dict[Hashable, torch.Tensor] = {}

    def _gpu(self) -> tuple[int, int]:
        self._binaries = Binaries(self._site.device, self._site.store)
        return self._binaries.capability, self._binaries.processors

    def _prepared(self, room: Room) -> _Prepared:
        if room.prepared is None:
            size = max(each.scratch_bytes for each in self.passes.values())
            with torch.inference_mode(False), self._site.device:
                room.prepared = _Prepared(torch.zeros(4, dtype=torch.int32), torch.empty(size, dtype=torch.uint8))
        return room.prepared  # type: ignore[no-any-return]

    def actions(self, room: Room, kind: Kind, tiles: Sequence[Tile]) -> list[Action]:
        return self.passes[kind].actions(tiles, room.extent.shape_of, self._prepared(room).written[kind])

    def _memory(self, room: Room, kind: Kind, actions: Sequence[Action]) -> dict[Hashable, torch.Tensor]:
        prepared = self._prepared(room)
        for item in (item for action in actions for item in memories(action)):
            if isinstance(item, Packed | Constant) and item not in self._weights:
                self._weights[item] = laid_out(item, self._site.device)
        scratch = {item: prepared.scratch[offset:] for item, offset in self.passes[kind].offsets.items()}
        return {**self._weights, **room.tensors, **scratch, Shared.STEP: prepared.step}  # type: ignore[dict-item]

    def _record(self, room: Room, kind: Kind, tiles: Sequence[Tile]) -> CudaGraph:
        actions = self.actions(room, kind, tiles)
        locate = {item: tensor.data_ptr() for item, tensor in self._memory(room, kind, actions).items()}.__getitem__
        steps: list[Callable[[int], object]] = []
        for action in actions:
            if isinstance(action, Launch):
                steps.append(self._binaries.load(action.kernel).prepared(action, locate))
            elif isinstance(action, Clear):
                steps.append(launching.clearing(locate(action.memory), action.size))
        stream = own_stream(self._site.device.index, steps[0])
        return CudaGraph(lambda: [step(stream.cuda_stream) for step in steps], stream)

    def _write_step(self, room: Room, step: Sequence[int]) -> int:
        """Returns the stream."""
        stream = compat.raw_stream(self._site.device.index)
        write_numbers(self._prepared(room).step.data_ptr(), np.array(step, np.int32), stream, capturing=False)
        return stream

    def _launch(self, room: Room, kind: Kind, step: Sequence[int]) -> None:
        if kind not in (graphs := self._prepared(room).graphs):
            graphs[kind] = self._record(room, kind, self.tiles[kind])
        graphs[kind].launch(self._write_step(room, step))

    def __call__(self, room: Room, kind: Kind, sequences: int, places: range, source: int) -> torch.Tensor | None:
        """The logits, which the next pass in this room overwrites."""
        self._launch(room, kind, (sequences, places.start, len(places), source))
        if not kind.gives_logits:
            return None
        logits = self._decoder.logits
        held = self._prepared(room).scratch[self.passes[kind].offsets[logits] :].view(getattr(torch, logits.dtype))
        return held[: sequences * len(places) * logits.width].view(sequences, len(places), logits.width)

    def _kernels(self, room: Room, kind: Kind, tiles: Sequence[Tile]) -> set[Kernel]:
        return {action.kernel for action in self.actions(room, kind, tiles) if isinstance(action, Launch)}

    def _compile(self, kernels: set[Kernel]) -> None:
        jobs = self._binaries.jobs(kernels)
        with closing(side_by_side(self._site, [job for _, job in jobs])) as replies:
            for group, _ in jobs:
                self._binaries.keep(group, next(replies))

    def _others(self, kind: Kind, number: int) -> list[list[Tile]]:
        """The tiles as they are, with each choice for one kind of operation."""
        tiles = self.tiles[kind]
        return [[*tiles[:number], tile, *tiles[number + 1 :]] for tile in self.passes[kind].choices[number]]

    def _time(self, room: Room, kind: Kind, source: int) -> None:
        """One kind of operation after another, each timed in its place in a step."""
        self._write_step(room, (max(kind.rows // 2, 1), TIMED_LENGTH - 1, 1, source))
        for number in range(len(self.tiles[kind])):
            graphs = []
            for tiles in self._others(kind, number):
                with suppress(StrettoError):  # It does not compile, or does not fit this GPU.
                    graphs.append((self._record(room, kind, tiles), tiles))
            if len(graphs) > 1:
                seconds = seconds_of([graph for graph, _ in graphs])
                self.tiles[kind] = graphs[seconds.index(min(seconds))][1]

    def prepare(self, name: str, source: int, announce: Announce) -> None:
        """Compile all kernels, and choose the tiles of the steps. `name` stands for the decoder without its weights."""
        site, timed = self._site, [kind for kind in KINDS if kind.rows <= FEW_ROWS]
        key = (
            f"decoder; Stretto {stretto.__version__}; Triton {triton_release()}; {platform(site.tensorrt, site.gpu)}; "
        )
        key += f"{name}; {[self.passes[kind].choices for kind in timed]}"
        if known := _measured.get(key) or (site.store and site.store.get(key)):
            for kind, numbers in zip(timed, json.loads(known), strict=True):
                self.tiles[kind] = [tiles[n] for tiles, n in zip(self.passes[kind].choices, numbers, strict=True)]
        room = Room(self._decoder, Extent(FEW_ROWS // 2, TIMED_LENGTH, source, source).rounded(), site.device)
        wanted = list(self.tiles.items())
        for kind in () if known else timed:
            wanted += [(kind, tiles) for number in range(len(self.tiles[kind])) for tiles in self._others(kind, number)]
        announce("Compiling kernels")
        self._compile({kernel for kind, tiles in wanted for kernel in self._kernels(room, kind, tiles)})
        if not known:
            announce("Timing kernels")
            for kind in timed:
                self._time(room, kind, source)
            chosen = [
                [x.index(tile) for x, tile in zip(self.passes[k].choices, self.tiles[k], strict=True)] for k in timed
            ]
            _measured[key] = json.dumps(chosen).encode()
            if site.store:
                site.store.put(key, _measured[key])
        kernels = {kernel for kind, tiles in self.tiles.items() for kernel in self._kernels(room, kind, tiles)}
        self._compile(kernels)
        for kernel in kernels:
            self._binaries.load(kernel)
