"""Engines of their own for the sizes that a dynamic model is called at most."""

import ctypes
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from stretto.errors import StrettoError, StrettoWarning
from stretto.graph.sizes import Point
from stretto.program.steps import Variant
from stretto.runtime.executor import Executor
from stretto.runtime.store import Store, plan_for
from stretto.targets.tensorrt.step import EngineStep

HOT_CALLS = 2000
MAX_HOT = 4
MAX_MEMORY_SHARE = 0.1
"""Each such engine holds the weights again. Together they get this much of the GPU's memory."""


class HotSizes:
    """Counts calls by size, and builds for one hot size at a time in the background."""

    def __init__(self, tensorrt: str, device: torch.device, store: Store | None) -> None:
        self._tensorrt, self._device, self._store = tensorrt, device, store
        self._calls: Counter[object] = Counter()
        self._bytes_left = torch.cuda.get_device_properties(device).total_memory * MAX_MEMORY_SHARE
        self._tried: set[object] = set()
        self.builder: threading.Thread | None = None
        self.ready: dict[object, Executor] = {}

    def count(self, key: object) -> bool:
        """Whether it is time to `start` on these sizes."""
        if len(self._tried) >= MAX_HOT or key in self._tried:
            return False
        if len(self._calls) > 4096:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] >= HOT_CALLS and not (self.builder and self.builder.is_alive())

    def start(self, key: object, variant: Variant, point: Point, load: Callable[[Variant], Executor]) -> None:
        self._tried.add(key)
        steps = list(variant.engines())
        needed = sum(len(step.plan) for step in steps)
        if needed <= self._bytes_left and all(s.graph.layers for s in steps) and any(s.graph.dynamic for s in steps):
            self._bytes_left -= needed
            self.builder = threading.Thread(target=self._build, args=(key, variant, point, load), name="stretto")
            self.builder.start()

    def _build(self, key: object, variant: Variant, point: Point, load: Callable[[Variant], Executor]) -> None:
        def specialized(step: EngineStep) -> EngineStep:
            graph = step.graph.specialize(point)
            return replace(step, graph=graph, plan=plan_for(graph, self._tensorrt, self._store))

        try:
            with torch.cuda.device(self._device):
                executor = load(variant.with_engines(specialized))
                torch.cuda.current_stream().synchronize()
            self.ready[key] = executor
            ctypes.CDLL(None).malloc_trim(0)  # Else this thread's heap keeps what compiling kernels freed.
        except (StrettoError, torch.OutOfMemoryError) as error:
            warnings.warn(f"Calls at {point} stay on the dynamic engine: {error}", StrettoWarning, stacklevel=1)
