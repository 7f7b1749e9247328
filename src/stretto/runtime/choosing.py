"""Chooses between TensorRT and Stretto's own kernels for an engine's blocks or convolutions, by timing both."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch

import stretto
from stretto.errors import StrettoError
from stretto.graph.sizes import Point
from stretto.progress import progress
from stretto.runtime.binaries import Binaries, triton_release
from stretto.runtime.bucket_maker import BucketMaker, side_by_side
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.mixed import LoadedPart, LoadedParts, MixedPlan, OnKernels
from stretto.runtime.plans import Plan
from stretto.runtime.stopwatch import Stopwatch, seconds_of, usual_inputs
from stretto.runtime.store import Store, platform
from stretto.runtime.table import BucketTable, Site
from stretto.runtime.trial import is_wrong
from stretto.system import cores
from stretto.targets.kernels import is_available
from stretto.targets.kernels.blocks.bucket import Blocks, BlocksInBucket
from stretto.targets.kernels.blocks.indices import Unclaimed
from stretto.targets.kernels.blocks.operations import Tile
from stretto.targets.kernels.blocks.values import Stack
from stretto.targets.kernels.convolutions.claims import Network
from stretto.targets.kernels.convolutions.network import NetworkOnGpu
from stretto.targets.kernels.kernel import Kernel, Launch
from stretto.targets.kernels.parts import Part, split
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.padding.weights import shared_weights, without_data
from stretto.targets.tensorrt.step import Bucket, Choice, EngineStep, Padding, Ranges

HANDICAP = 1.03
"""TensorRT must be this much faster to be chosen, as it sums in a half type and cannot skip a bucket's padding."""

_prepared: WeakKeyDictionary[Graph, tuple[threading.Thread, list[Bucket]]] = WeakKeyDictionary()
"""For a graph of fixed shapes: what compiles its kernels ahead, and the engines beside them that it has built."""
_preparing = threading.Lock()


class Chooser:
    """For one engine that has parts which the kernels can take."""

    def __init__(self, table: BucketTable, parts: Sequence[Part]) -> None:
        self._table, site, graph = table, table.site, table.step.graph
        self._true = table.padding.sizes if graph.dynamic else ()
        self._parts = list(map(self._shared_by_buckets, parts))
        self._makers = [part for part in self._parts if isinstance(part, BucketMaker)]
        self.contexts = max(len(self._makers), 1)
        """How many of TensorRT's a bucket may take."""
        self._binaries = Binaries(site.device, site.store)
        releases = f"Stretto {stretto.__version__}; Triton {triton_release()}"
        self._platform = f"{releases}; {platform(site.tensorrt, site.gpu)}"
        self._key = f"choice; {self._platform}; {without_data(graph, shared_weights(graph))[0].digest}"
        self._key += f"; {site.skips_padding}"
        self._stacks: dict[Ranges, list[OnKernels]] = {}

    @classmethod
    def of(cls, table: BucketTable) -> "Chooser | None":
        parts = split(table.step.graph) if table.site.kernels and table.has_layers else []
        return cls(table, parts) if not all(isinstance(part, Graph) for part in parts) else None

    def _shared_by_buckets(self, part: Part) -> BucketMaker | Blocks | Network:
        if not isinstance(part, Graph):
            return Blocks(part, self._table.site.skips_padding) if isinstance(part, Stack) else part
        step = EngineStep(part, b"", (), (), padding=Padding(self._true, shared_weights(part), ()))
        return BucketMaker(BucketTable(step, True, self._table.site))

    def _in_bucket(self, ranges: Ranges) -> list[OnKernels]:
        """Empty if the kernels cannot take those sizes."""
        if ranges not in self._stacks:
            gpu, self._stacks[ranges] = (self._binaries.capability, self._binaries.processors), []
            with suppress(Unclaimed):
                self._stacks[ranges] = [
                    BlocksInBucket(x, ranges, self._true, *gpu) if isinstance(x, Blocks) else NetworkOnGpu(x, *gpu)
                    for x in self._parts
                    if not isinstance(x, BucketMaker)
                ]
        return self._stacks[ranges]

    def _choices(self, ranges: Ranges) -> list[Sequence[Tile]]:
        return [tiles for stack in self._in_bucket(ranges) for tiles in stack.choices]

    def known(self, ranges: Ranges) -> Choice | None:
        """What has been measured on such a machine, from the file or the cache."""
        saved = (x for x in self._table.step.choices if (x.ranges, x.platform) == (ranges, self._platform))
        store = self._table.site.store
        if (choice := next(saved, None)) is None and store and (kept := store.get(f"{self._key}; {ranges}")):
            tensorrt, kernels, tiles = json.loads(kept)
            choice = Choice(ranges, self._platform, tensorrt, kernels, tuple(map(tuple, tiles)))
        if choice and choice.tiles:
            choices = self._choices(ranges)
            fits = len(choices) == len(choice.tiles) and all(map(list.__contains__, map(list, choices), choice.tiles))
            return choice if fits else None
        return choice

    def _tiles(self, choice: Choice) -> list[Tile]:
        return [tiles[tiles.index(x)] for tiles, x in zip(self._choices(choice.ranges), choice.tiles, strict=True)]

    def _kernels(self, choice: Choice) -> Iterator[Kernel]:
        """Those that the choice needs, or if it is still to be made, all that it may."""
        chosen = iter(self._tiles(choice) if choice.tiles else ())
        for stack in self._in_bucket(choice.ranges):
            first = [next(chosen, tiles[0]) for tiles in stack.choices]
            others = ([*first[:n], x, *first[n + 1 :]] for n, tiles in enumerate(stack.choices) for x in tiles[1:])
            for tiles in (first, *(() if choice.tiles else others)):
                yield from (action.kernel for action in stack.actions(tiles) if isinstance(action, Launch))

    def _built(self, choices: Sequence[Choice]) -> dict[tuple[Ranges, BucketMaker], Bucket | StrettoError]:
        """Builds the engines and compiles the kernels that are missing, side by side."""
        found: dict[tuple[Ranges, BucketMaker], Bucket | StrettoError] = {}
        missing = {}
        for choice in choices:
            saved = choice.engines if len(choice.engines) == len(self._makers) else ()
            for number, maker in enumerate(self._makers):
                bucket = found[choice.ranges, maker] = maker.cached(saved[number] if saved else Bucket(choice.ranges))
                if not maker.is_ready(bucket):
                    missing[choice.ranges, maker] = maker.job(bucket, compiles_kernels=True, cautious=False)
        kernels = self._binaries.jobs(kernel for choice in choices for kernel in self._kernels(choice))
        with closing(side_by_side(self._table.site, [*(job for _, job in kernels), *missing.values()])) as replies:
            for group, _ in kernels:
                self._binaries.keep(group, next(replies))
            return found | dict(zip(missing, replies, strict=True))

    def _plan(self, ranges: Ranges, engines: Sequence[Plan]) -> MixedPlan:
        table, stacks, plans = self._table, iter(self._in_bucket(ranges)), iter(engines)
        parts: list[LoadedPart] = [next(plans) if isinstance(x, BucketMaker) else next(stacks) for x in self._parts]
        tensorrt, graph = library.load(table.site.tensorrt), table.step.graph
        loaded = LoadedParts(graph, parts, tensorrt, table.site.weights, self._binaries.load)
        return MixedPlan(graph, loaded, [], ranges, self._true)

    def _tune(self, plan: MixedPlan, inputs: Sequence[torch.Tensor], point: Point) -> tuple[list[Tile], Stopwatch]:
        """One kind of operation after another, each timed in its place among the others."""
        choices = self._choices(plan.ranges)
        plan.loaded.use(chosen := [tiles[0] for tiles in choices])
        stopwatch = Stopwatch(plan, inputs, point, self._table.site.device)
        for number, tiles in enumerate(choices):
            graphs: dict[Tile, CudaGraph] = {}
            for tile in tiles if len(tiles) > 1 else ():
                try:
                    plan.loaded.use([*chosen[:number], tile, *chosen[number + 1 :]])
                    graphs[tile] = stopwatch.record()
                except (StrettoError, RuntimeError):  # It does not compile or fit, or cuBLASLt has no such kernel.
                    continue
            if graphs:
                chosen[number] = min(zip(seconds_of(list(graphs.values())), graphs, strict=True))[1]
        plan.loaded.use(chosen)
        return chosen, stopwatch

    def _measured(self, choice: Choice, plan: MixedPlan, rival: Plan) -> Choice:
        table, device, graph = self._table, self._table.site.device, self._table.step.graph
        point = table.ladder.inside(choice.ranges) if graph.dynamic else {}
        inputs = usual_inputs(graph, point, any(stack.skips_rows for stack in plan.loaded.stacks))
        for _ in range(2):  # Other work on the GPU can spoil the tuning, which only ever harms the kernels.
            tiles, ours = self._tune(plan, inputs, point)
            with closing(ours), closing(Stopwatch(rival, inputs, point, device)) as theirs:
                kernels, tensorrt = seconds_of([ours.record(), theirs.record()])
            choice = replace(choice, tensorrt_seconds=tensorrt, kernels_seconds=kernels)
            if kernels <= HANDICAP * tensorrt:
                break
        else:
            return replace(choice, engines=())
        given = usual_inputs(graph, point, False) if table.site.skips_padding else None
        if all(is_wrong(plan, point, device, lambda: rival, evaluates, given) for evaluates in (False, True)):
            raise StrettoError("they were wrong when they were tried")
        return replace(choice, tiles=tuple((*tile,) for tile in tiles))

    def _adopt(self, choice: Choice, buckets: Sequence[Bucket | StrettoError]) -> Choice:
        """Measures if it must, and gives the table the plan if it is the faster one."""
        table, engines, is_new = self._table, [], not choice.tiles
        for maker, bucket in zip(self._makers, buckets, strict=True):
            if isinstance(bucket, StrettoError):
                raise StrettoError(f"the engine beside them does not build: {bucket}")
            engines.append((maker, bucket, maker.load(bucket)))
        plan = self._plan(choice.ranges, [engine for _, _, engine in engines if engine])
        if choice.tiles:
            plan.loaded.use(self._tiles(choice))
        else:
            choice = self._measured(choice, plan, table.plan_of(choice.ranges))
            if store := table.site.store:
                figures = choice.tensorrt_seconds, choice.kernels_seconds, choice.tiles
                store.put(f"{self._key}; {choice.ranges}", json.dumps(figures).encode())
        if not choice.tiles:
            return choice
        table.replace(choice.ranges, plan)
        kept = (x if maker.is_ready(x) and not is_new else maker.passed(x, engine) for maker, x, engine in engines)
        return replace(choice, engines=tuple(kept))

    def prepare(self, engines: list[Bucket]) -> None:
        """Build all that measuring an engine of fixed shapes will need."""
        with _preparing:
            if self._in_bucket(()) and not self.known(()):
                built = (x for x in self._built([Choice((), self._platform)]).values() if isinstance(x, Bucket))
                here = platform(self._table.site.tensorrt, self._table.site.gpu)
                engines += [replace(bucket, platform=here) for bucket in built]

    def choose(self) -> tuple[list[Choice], list[tuple[Ranges, str]]]:
        """What it chose in each bucket, and the buckets in which the kernels fail, with the reason."""
        every = [bucket.ranges for bucket in self._table.buckets] if self._table.step.graph.dynamic else [()]
        if self._table.step.graph in _prepared and not self.known(()):
            self._table.general()  # It compiles TensorRT's kernels, while Stretto's may still be under way.
        ahead = await_kernels(self._table.step.graph)
        choices = {x: self.known(x) or Choice(x, self._platform, engines=ahead) for x in every if self._in_bucket(x)}
        open_ = [choice for choice in choices.values() if choice.tiles or not choice.tensorrt_seconds]
        failures = []
        with progress(quiet=all(choice.tiles for choice in open_)) as announce:
            announce("Compiling kernels")
            built = self._built(open_)
            for done, choice in enumerate(open_):
                announce("Timing kernels", done, len(open_))
                try:
                    choices[choice.ranges] = self._adopt(choice, [built[choice.ranges, x] for x in self._makers])
                except (StrettoError, torch.OutOfMemoryError) as error:
                    del choices[choice.ranges]
                    failures.append((choice.ranges, str(error)))
        return list(choices.values()), failures


def prepare_kernels(graph: Graph, tensorrt: str, store: Store | None) -> None:
    """If there is a core to spare, the kernels for a graph of fixed shapes are compiled while its engine is built."""
    if graph.dynamic or tensorrt != library.RTX or cores() < 2 or not is_available():
        return
    site = Site(tensorrt, torch.device("cuda", torch.cuda.current_device()), store, kernels=True)
    if chooser := Chooser.of(BucketTable(EngineStep(graph, b"", (), ()), True, site)):
        engines: list[Bucket] = []
        _prepared[graph] = (thread := threading.Thread(target=chooser.prepare, args=[engines], daemon=True)), engines
        thread.start()


def await_kernels(graph: Graph) -> tuple[Bucket, ...]:
    """Waits for `prepare_kernels`, and gives the engines that it has built."""
    thread, engines = _prepared.pop(graph, (None, []))
    if thread:
        thread.join()
    return tuple(engines)
