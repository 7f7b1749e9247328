"""The quick ways through a call that is like earlier ones: a graph of the whole call, or else a direct call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.program.signature import Signature
from stretto.runtime.arguments import take_apart
from stretto.runtime.call_graph import PATIENCE, WITHIN, CallGraph, can_copy, layout_of
from stretto.runtime.direct_call import DirectCall, only_engine
from stretto.runtime.engine import Engine
from stretto.runtime.executor import Executor
from stretto.runtime.refinement import Refiner
from stretto.runtime.table import BucketTable
from stretto.runtime.workspace import Workspace
from stretto.targets.tensorrt.step import EngineStep

MAX_DIRECT = 4096


@dataclass
class Binding:
    """How calls at one set of sizes are run."""

    variant: int
    point: dict[str, int]
    key: tuple[int, ...]
    recordable: bool


class Given(NamedTuple):
    """The arguments of a call, as keys without and with their addresses."""

    layout: object
    addresses: object
    tensors: list[torch.Tensor]


class Replays:
    """For one workspace. Use it under that one's lock, and on its GPU."""

    def __init__(
        self,
        signature: Signature,
        executors: Sequence[Executor],
        engines: Mapping[EngineStep, Engine],
        workspace: Workspace,
        refiner: Refiner | None,
    ) -> None:
        self._signature, self._executors, self._engines = signature, executors, engines
        self._workspace, self._refiner = workspace, refiner
        self._direct: dict[object, tuple[DirectCall, Binding, list[tuple[BucketTable, bool]]]] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Given | None:
        """A new bucket changes the keys, since calls may then take it."""
        tensors: list[torch.Tensor] = []
        if (layout := layout_of(args, kwargs, tensors)) is None:
            return None
        layout = layout, self._refiner and self._refiner.added
        return Given(layout, (layout, *map(torch.Tensor.data_ptr, tensors)), tensors)

    def run(self, given: Given, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | None:
        """The result, if there is a quick way. After the launch, the host's work overlaps the GPU's."""
        workspace = self._workspace
        found = workspace.graphs.get(given.addresses)
        known = None if found else self._direct.get(given.layout)
        if found := found or (not known and workspace.graphs.get(given.layout)):
            graph, binding, tables = found
            result = graph(given.tensors, workspace.join())
        elif known:
            direct, binding, tables = known
            workspace.join()
            outputs = direct(given.tensors, binding.point)
            if self._earns_graph(given.addresses, binding):
                self._record(given.addresses, binding, take_apart(self._signature.flatten(args, kwargs))[0], outputs)
            result = direct.variant.tree.build(iter(outputs))
        else:
            return None
        if self._refiner:
            for table, served in tables:
                self._refiner.count(table, binding.key, binding.point, served)
        return (result,)

    def note(self, given: Given, binding: Binding, leaves: list[Any], outputs: list[Any], is_repeat: bool) -> None:
        """After a call that went the long way."""
        variant = self._executors[binding.variant].variant
        if is_repeat and not self._signature.distinct and (step := only_engine(variant)):
            route = self._engines[step].route_of(binding.key)
            if direct := route and DirectCall.of(variant, route, leaves, given.tensors):
                if len(self._direct) >= MAX_DIRECT:
                    self._direct.clear()
                self._direct[given.layout] = direct, binding, self._tables(binding)
        if self._earns_graph(given.addresses, binding):
            self._record(given.addresses, binding, leaves, outputs)
        elif self._takes_copies(binding, given, leaves) and self._earns_graph(given.layout, binding):
            self._record(given.layout, binding, leaves, outputs, copied=given.tensors)

    def _takes_copies(self, binding: Binding, given: Given, leaves: list[Any]) -> bool:
        """Whether a graph on copies of the inputs would save launches, and mean the same."""
        variant = self._executors[binding.variant].variant
        only_reads = set(variant.writes) <= set(variant.state) and not self._signature.distinct
        return binding.recordable and len(variant.steps) > 1 and only_reads and can_copy(given.tensors, leaves)

    def _tables(self, binding: Binding) -> list[tuple[BucketTable, bool]]:
        """Those that count a call, each with whether it has a bucket for it."""
        steps = self._executors[binding.variant].variant.engines()
        tables = [self._engines[step].table for step in steps if step.graph.dynamic]
        return [(table, bool(table.find(binding.point))) for table in tables]

    def _earns_graph(self, key: object, binding: Binding) -> bool:
        executor = self._executors[binding.variant]
        binding.recordable = binding.recordable and executor.recordable
        within = WITHIN * len(executor.variant.steps)  # A call of several steps misses the cache several times.
        return binding.recordable and self._workspace.graphs.admits(key, PATIENCE, within)

    def _record(
        self, key: object, binding: Binding, leaves: list[Any], outputs: list[Any], copied: Sequence[torch.Tensor] = ()
    ) -> None:
        workspace, executor = self._workspace, self._executors[binding.variant]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        # A graph would have to keep an input alive to return it, or a view of it.
        inputs = {compat.storage_id(x) for x in tensors}
        dense = (x for x in outputs if isinstance(x, torch.Tensor) and x.layout is torch.strided)
        if any(x.device != workspace.device for x in tensors) or any(compat.storage_id(x) in inputs for x in dense):
            binding.recordable = False
            return
        try:
            copies = {id(x): torch.empty_like(x) for x in copied}
            run = partial(executor, [copies.get(id(x), x) for x in leaves], binding.point, binding.key)
            graph = CallGraph(run, executor.variant.tree, workspace, list(copies.values()))
        except (RuntimeError, StrettoError):  # A step waits for the GPU, which no graph can hold.
            binding.recordable = False
            return
        workspace.graphs.put(key, (graph, binding, self._tables(binding)))
