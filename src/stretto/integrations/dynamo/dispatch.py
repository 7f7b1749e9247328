"""Sends each call of a Dynamo graph to an engine that is right for it, or to PyTorch with a warning."""

import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stretto import compat
from stretto.archive.cache import open_cache
from stretto.compiler.options import Options
from stretto.compiler.specialize import check_buckets
from stretto.errors import StrettoError, StrettoWarning
from stretto.graph.experts import EXPERTS
from stretto.integrations.dynamo.build import Build, compile_range, passed_arguments, ranges_around
from stretto.integrations.dynamo.graph import DynamoGraph, Values
from stretto.integrations.dynamo.weights import Watch, can_be_watched
from stretto.runtime.runner import Runner
from stretto.targets.tensorrt import library

DEFAULTS: dict[str, Any] = {
    "precision": None,
    "fallback": True,
    "kernels": True,
    "in_pytorch": (),
    "in_fp32": (),
    "cuda_graphs": True,
    "specialize": True,
    "buckets": None,
    "cache": True,
    "watch_weights": True,
}
MAX_BUILDS = 8
"""A graph that needs more, as for a float argument that never repeats, stays in PyTorch."""
CHANGES_TO_BECOME_INPUT = 2
"""One change is a checkpoint being loaded, and worth a rebuild. A second is a habit."""


class Dispatcher:
    def __init__(
        self, module: fx.GraphModule, examples: Sequence[Any], options: dict[str, Any], mode: str | None
    ) -> None:
        self._graph = DynamoGraph(module, examples)
        self._settings, self._mode = DEFAULTS | options, mode
        self._lock = threading.Lock()
        self._builds: list[Build] = []
        self._changes: Counter[int] = Counter()
        self._constants: list[int] = []
        self._watch: Watch | None = None
        self._warned: set[str] = set()
        self._obstacle = ""
        if self._graph.needs_gradients:
            self._obstacle = "it needs gradients, which engines do not compute. Call it under `torch.no_grad()`."
        elif not self._graph.views_can_be_shared:
            self._obstacle = "it returns views that an engine's copies cannot stand in for. Clone them."

    def __call__(self, *args: Any) -> Any:
        graph = self._graph
        values = graph.values(args)
        with self._lock:
            build = self._build_for(args, values)
        if build is None or build.run is None or self._writes_to_shared_memory(build, args):
            return graph.module(*args)
        results = build.run(*(args[index] for index in build.passed))
        results = [
            x.to(traced.device, traced.dtype) if isinstance(traced, torch.Tensor) else x
            for x, traced in zip(results, graph.results, strict=True)
        ]
        if graph.grad_mode is not None:
            torch.set_grad_enabled(graph.grad_mode)
        return tuple(graph.share_memory(results, args, values) if graph.views else results)

    def _build_for(self, args: Sequence[Any], values: Values) -> Build | None:
        if self._watch is None:
            self._check_settings()
            if self._obstacle:
                self._stay_in_pytorch(self._obstacle)
                return None
            self._watch_weights(args)
        elif changed := self._watch.changed(args):
            self._changes.update(changed)
            self._builds.clear()
            self._watch_weights(args)
        floats = tuple(repr(args[index].item()) for index in self._graph.floats)
        for build in self._builds:
            if build.covers(values, floats):
                return build
        if len(self._builds) >= MAX_BUILDS:
            self._stay_in_pytorch(f"it has been built for {MAX_BUILDS} sets of numbers. Pass them as tensors.")
            return None
        new = self._compile(args, values, floats)
        corners = [{symbol: pair[end] for symbol, pair in old.ranges.items()} for old in self._builds for end in (0, 1)]
        outgrown = [new.run is not None and new.covers(corner, floats) for corner in corners]
        self._builds = [
            old
            for old, low, high in zip(self._builds, outgrown[::2], outgrown[1::2], strict=True)
            if not (low and high and old.floats == floats)
        ] + [new]
        return new

    def _check_settings(self) -> None:
        if self._mode not in (None, "default"):
            raise StrettoError(f"Stretto has no mode '{self._mode}'. Leave `mode` out, and steer it with `options`.")
        if unknown := [name for name in self._settings if name not in DEFAULTS]:
            raise StrettoError(f"`options` has {unknown}, but Stretto's are {list(DEFAULTS)}. Use those.")
        if not isinstance(self._settings["specialize"], bool):
            raise StrettoError("Under `torch.compile`, sizes have no names. Set `specialize` to True or False.")
        check_buckets(self._settings["buckets"], self._settings["specialize"])
        if kind := Options(self._settings["precision"], kernels=self._settings["kernels"]).eight_bits:
            raise StrettoError(f"`torch.compile` has no sample inputs to calibrate {kind} with. Use `stretto.compile`.")

    def _watch_weights(self, args: Sequence[Any]) -> None:
        steady = (index for index in self._graph.weights if self._changes[index] < CHANGES_TO_BECOME_INPUT)
        self._constants = [index for index in steady if can_be_watched(args[index])]
        self._watch = Watch({index: args[index] for index in self._constants}, self._settings["watch_weights"])

    def _compile(self, args: Sequence[Any], values: Values, floats: tuple[str, ...]) -> Build:
        graph = self._graph
        ranges = ranges_around(graph, values, self._builds)
        passed = passed_arguments(graph, ranges, self._constants)
        store = open_cache(self._settings["cache"])
        library.choose(torch.cuda.is_available())  # No TensorRT, or one that refuses the GPU, is always an error.
        try:
            program, device = compile_range(graph, args, passed, ranges, self._settings, store)
        except StrettoError as error:
            if not self._settings["fallback"]:
                raise
            self._stay_in_pytorch(f"it does not compile. {error}")
            return Build(ranges, floats, passed, None)
        if updated := [int(name) for name in program.state]:  # The model's own buffers must see the updates.
            self._changes.update(updated * CHANGES_TO_BECOME_INPUT)
            self._watch_weights(args)
            self._builds.clear()
            return self._compile(args, values, floats)
        if fallbacks := [fallback for fallback in program.report.fallbacks if fallback.op != str(EXPERTS)]:
            lines = dict.fromkeys(f"  {f.op}: {f.reason}" + (f" ({f.source})" if f.source else "") for f in fallbacks)
            self._warn("These ops stay in PyTorch:\n" + "\n".join(lines))
        how = {"cuda_graphs": self._settings["cuda_graphs"], "adapt": self._settings["specialize"]}
        run = Runner(replace(program, buckets=self._settings["buckets"]), device=device, store=store, **how)
        return Build(ranges, floats, passed, run)

    def _writes_to_shared_memory(self, build: Build, args: Sequence[Any]) -> bool:
        assert build.run is not None
        written = {build.passed[slot] for variant in build.run.program.variants for slot in variant.writes}
        if not written:
            return False
        memories = Counter(compat.storage_id(args[index]) for index in self._graph.tensors)
        if all(memories[compat.storage_id(args[index])] == 1 for index in written):
            return False
        self._stay_in_pytorch("it writes to an input that shares memory with another. Clone one of them.")
        return True

    def _stay_in_pytorch(self, reason: str) -> None:
        if not self._settings["fallback"]:
            raise StrettoError(f"The graph at {self._graph.location} cannot run in TensorRT: {reason}")
        self._warn(f"The graph at {self._graph.location} stays in PyTorch: {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, StrettoWarning, stacklevel=2)
