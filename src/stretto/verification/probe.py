"""Records the values inside a run of a compiled model."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from stretto.errors import BuildError
from stretto.graph import sizes
from stretto.graph.aten import COND, WHILE_LOOP
from stretto.graph.sizes import Point
from stretto.program.steps import ControlStep, Program, Variant
from stretto.runtime.engine import Engine
from stretto.runtime.evaluated import evaluated_engine
from stretto.runtime.executor import Executor
from stretto.runtime.loading import EngineCall, Loader
from stretto.runtime.store import plan_for
from stretto.runtime.table import BucketTable, Site
from stretto.runtime.workspace import Workspace
from stretto.targets.interface import LoadedStep, Step
from stretto.targets.pytorch.step import TorchStep
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.step import EngineStep

Seen = defaultdict[Any, list[torch.Tensor]]
"""Tensors by the name of the node whose layers made them, or by the op if PyTorch ran it."""

_CPU = torch.device("cpu")


def _handed_on(graph: Graph, wanted: Callable[[str, Tensor], bool]) -> list[tuple[str, Tensor]]:
    """The tensors that one node's layers make for another's. Each node's results are among them."""
    origins = {tensor: layer.origin for layer in graph.layers if layer.inputs for tensor in layer.outputs}
    leaving = [t for layer in graph.layers for t in layer.inputs if origins.get(t, layer.origin) != layer.origin]
    return [
        (origins[t], t) for t in dict.fromkeys([*leaving, *graph.outputs]) if t in origins and wanted(origins[t], t)
    ]


@dataclass(frozen=True)
class _Watched:
    """A step that PyTorch runs, whose results are kept."""

    run: LoadedStep
    seen: list[torch.Tensor]
    recordable: bool = False

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        results = self.run(slots, point, key)
        self.seen.extend(x.to(_CPU, copy=True) for x in results if isinstance(x, torch.Tensor))
        return results


def run_variant(
    program: Program,
    variant: Variant,
    state: dict[str, torch.Tensor],
    device: torch.device,
    leaves: list[Any],
    point: Point,
    counts: dict[str, set[int]],
) -> Seen:
    """Run with the inner results exposed. `counts` has the number of elements in each node's results.

    On a GPU that takes a new build of each engine, in which TensorRT may fuse fewer layers.
    """
    seen: Seen = defaultdict(list)
    engines: list[EngineCall] = []  # They must outlive their work on the GPU.

    def load(step: EngineStep) -> EngineCall:
        if step not in variant.steps:  # It is inside a branch or a loop, which is judged as a whole.
            return _engine(step, program.tensorrt, device)

        def call(inputs: Sequence[torch.Tensor], at: Point, key: object) -> list[torch.Tensor]:
            def wanted(origin: str, tensor: Tensor) -> bool:
                return math.prod(sizes.evaluate_shape(tensor.shape, at)) in counts.get(origin, ())

            inner = _handed_on(step.graph, wanted)
            outputs = (*step.graph.outputs, *(t for _, t in inner if t not in step.graph.outputs))
            opened = replace(step, graph=replace(step.graph, outputs=outputs))
            engines.append(_engine(opened, program.tensorrt, device))
            results = engines[-1](inputs, at, key)
            values = dict(zip(outputs, results, strict=True))
            for origin, tensor in inner:
                seen[origin].append(values[tensor].to(_CPU, copy=True))
            return results[: len(step.graph.outputs)]

        return call

    loader = Loader({name: value.clone() for name, value in state.items()}, device)

    def watched(step: Step) -> LoadedStep:
        if isinstance(step, ControlStep):
            return _Watched(loader.step(step, load), seen[COND if step.kind == "cond" else WHILE_LOOP])
        return (
            _Watched(loader.step(step, load), seen[step.op]) if isinstance(step, TorchStep) else loader.step(step, load)
        )

    executor = Executor(variant, loader.held(variant), watched)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        executor(leaves, dict(point), None)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return seen


def _engine(step: EngineStep, tensorrt: str, device: torch.device) -> EngineCall:
    site = Site(tensorrt, device, None)
    if device.type == "cuda":
        with suppress(BuildError):  # The evaluator still shows any fault that is not TensorRT's own.
            built = replace(step, plan=plan_for(step.graph, tensorrt, None))
            return Engine(BucketTable(built, True, site), Workspace(device), cuda_graphs=False)
    evaluated = evaluated_engine(BucketTable(step, True, site))
    return lambda inputs, point, key: [x.to(device) for x in evaluated([x.cpu() for x in inputs], point, key)]
