"""Times plans on the GPU, as a call runs them: from a CUDA graph."""

import math
from collections.abc import Sequence

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.sizes import Point, evaluate_shape
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.plans import Plan
from stretto.runtime.staging import Route, Staged
from stretto.runtime.workspace import Workspace
from stretto.targets.tensorrt.layers.graph import Graph

ROUNDS, SECONDS_A_ROUND = 3, 1e-3


def usual_inputs(graph: Graph, point: Point, has_padding: bool) -> list[torch.Tensor]:
    """Ones will do for indices and masks. With padding, each row but the first ends in zeros from some place on."""
    generator, inputs = torch.Generator("cpu").manual_seed(0), []
    for tensor in graph.inputs:
        dtype, shape = getattr(torch, tensor.dtype), evaluate_shape(tensor.shape, point)
        if dtype.is_floating_point:
            inputs.append(torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype))
            continue
        inputs.append(torch.ones(shape, dtype=dtype, device="cpu"))
        for number in range(1, shape[0]) if has_padding and len(shape) == 2 else ():
            inputs[-1][number, 1 + int(number * 0.618 % 1 * shape[1]) :] = 0
    return inputs


class Stopwatch:
    """Holds a plan with its inputs in place."""

    def __init__(self, plan: Plan, inputs: Sequence[torch.Tensor], point: Point, device: torch.device) -> None:
        self._staged = Staged(plan, plan.context(), point, workspace := Workspace(device))
        self._workspace = workspace
        Route(self._staged, point)(inputs)

    def record(self) -> CudaGraph:
        """The plan as it is now."""
        self._staged.enqueue()
        if not self._staged.record() or not self._staged.graph:
            raise StrettoError("no CUDA graph can hold it")
        return self._staged.graph

    def close(self) -> None:
        self._workspace.drain()
        self._staged.plan.spare.append(self._staged.context)


def _seconds(graph: CudaGraph, count: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = compat.raw_stream(torch.cuda.current_device())
    graph.launch(stream)  # The host gets ahead of the GPU meanwhile.
    start.record()
    for _ in range(count):
        graph.launch(stream)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def best_seconds(graphs: Sequence[CudaGraph]) -> list[float]:
    """They take turns, so that other work and the GPU's changing clock weigh on all alike."""
    best = [_seconds(graph, 1) for graph in graphs]
    count = math.ceil(SECONDS_A_ROUND / max(min(best), 1e-5))
    for _ in range(ROUNDS - 1):
        best = [min(seconds, _seconds(graph, count)) for seconds, graph in zip(best, graphs, strict=True)]
    return best
