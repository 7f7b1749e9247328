"""Keeps what is slow to make again: plans, and the kernels that TensorRT compiles on the GPU."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Protocol
from weakref import WeakKeyDictionary

import torch

from stretto import weights
from stretto.system import cores
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.build.subgraphs import subgraphs
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.step import EngineStep

MAX_HELPERS, CORES_EACH, GPU_BYTES_EACH = 4, 4, 2 << 30
"""How many processes may compile kernels beside a build, and what the machine must have for each."""

_kernels: WeakKeyDictionary[Graph, list[bytes]] = WeakKeyDictionary()
"""What this process has had compiled for each graph, which a store may not hold."""


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...


def current_gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


def gpu_capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


@cache
def platform(tensorrt: str, device: int | None) -> str:
    """What a plan or a kernel depends on, apart from its graph."""
    return f"{library.load(tensorrt).name}; {'no GPU' if device is None else torch.cuda.get_device_name(device)}"


def plan_key(graph: Graph, tensorrt: str) -> str:
    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    return f"plan; {platform(tensorrt, device)}; {graph.digest}"


def plan_for(graph: Graph, tensorrt: str, store: Store | None, awaited: bool = False) -> bytes:
    """The plan for `graph`, built only if `store` lacks it. It is `awaited` if someone waits to run it."""
    key = plan_key(graph, tensorrt) if store else ""
    if store and (plan := store.get(key)) is not None:
        return plan
    with _compiling_kernels(graph, tensorrt) if awaited else nullcontext():
        plan = processes.build(graph, tensorrt, current_gpu())
        if store:
            store.put(key, plan)
    return plan


@contextmanager
def _compiling_kernels(graph: Graph, tensorrt: str) -> Iterator[None]:
    """Where there are cores and memory to spare, most of the graph's kernels are compiled during the block."""
    helpers = min(MAX_HELPERS, cores() // CORES_EACH)
    parts = subgraphs(graph, helpers) if tensorrt == library.RTX and torch.cuda.is_available() else []
    if not parts or torch.cuda.mem_get_info()[0] < len(parts) * GPU_BYTES_EACH:
        yield
        return
    with processes.compiling_kernels(parts, tensorrt, torch.cuda.current_device()) as kernels:
        yield
    _kernels[graph] = kernels


def load_plan(step: EngineStep, tensorrt: str, device: int, store: Store | None) -> tuple[LoadedPlan, Context]:
    """The step's plan on the current GPU, and a first context. Only kernels that are not known yet are compiled."""
    key = f"kernels; {platform(tensorrt, device)}; {len(step.plan)}; {zlib.crc32(step.plan)}"
    stored = (store and store.get(key)) or b""
    plan = LoadedPlan(step.plan, tensorrt, [stored] if stored else _kernels.get(step.graph, ()))
    weights.release(step.plan)
    context = Context(plan)
    if len(kernels := plan.kernel_bytes()) > len(stored) or plan.refused_kernels:
        _kernels[step.graph] = [kernels]
        if store:
            store.put(key, kernels)
    return plan, context
