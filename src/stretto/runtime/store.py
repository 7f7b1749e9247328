"""Keeps what is slow to make again: plans, and the kernels that TensorRT compiles on the GPU."""

from functools import cache
from typing import Protocol

import torch

from stretto.ir.graph import Graph
from stretto.trt import build, library


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...


@cache
def platform(tensorrt: str, device: int | None) -> str:
    """What a plan or a kernel depends on, apart from its graph."""
    return f"{library.load(tensorrt).name}; {'no GPU' if device is None else torch.cuda.get_device_name(device)}"


def plan_key(graph: Graph, tensorrt: str) -> str:
    device = torch.cuda.current_device() if torch.cuda.is_available() else None
    return f"plan; {platform(tensorrt, device)}; {graph.digest}"


def plan_for(graph: Graph, tensorrt: str, store: Store | None) -> bytes:
    """The plan for `graph`, built only if `store` lacks it."""
    if store is None:
        return build.build(graph, tensorrt)
    if (plan := store.get(key := plan_key(graph, tensorrt))) is None:
        store.put(key, plan := build.build(graph, tensorrt))
    return plan
