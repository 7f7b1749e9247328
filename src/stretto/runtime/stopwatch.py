"""Times plans on the GPU, as a call runs them: from a CUDA graph."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.sizes import Point, evaluate_shape
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.plans import Plan
from stretto.runtime.staging import Route, Staged
from stretto.runtime.workspace import Workspace
from stretto.targets.tensorrt.layers.graph import Graph

ROUNDS, SECONDS_A_TURN = 2, 5e-4
ATTEMPTS, STEADY = 8, 1.2
"""A GPU's own clock moves a graph's time by less than this factor. Another process's turn on it adds more."""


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


def _in_turn(graphs: Sequence[CudaGraph], count: int) -> list[float]:
    """The GPU never waits for the host between them, as it would speed up after a rest."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    stream = compat.raw_stream(torch.cuda.current_device())
    graphs[0].launch(stream)
    for event, graph in zip(events, graphs, strict=False):
        event.record()
        for _ in range(count):
            graph.launch(stream)
    events[-1].record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 / count for start, end in pairwise(events)]


def _turns(graphs: Sequence[CudaGraph], count: int) -> list[list[float]]:
    """There and back, so that the GPU's changing clock weighs on all alike."""
    order = [*graphs, *reversed(graphs)] * ROUNDS
    turns = list(zip(order, _in_turn(order, count), strict=True))
    return [[seconds for x, seconds in turns if x is graph] for graph in graphs]


def undisturbed(attempt: Callable[[], list[list[float]]]) -> list[float]:
    """The mean of each one's fastest turns: in the first steady attempt, or if there is none, in all of them."""
    attempts = []
    for _ in range(ATTEMPTS):
        attempts.append(attempt())
        if all(max(turns) <= STEADY * min(turns) for turns in attempts[-1]):
            del attempts[:-1]
            break
    return [statistics.mean(sorted(chain(*turns))[:ROUNDS]) for turns in zip(*attempts, strict=True)]


def seconds_of(graphs: Sequence[CudaGraph]) -> list[float]:
    count = math.ceil(SECONDS_A_TURN / max(min(_in_turn(graphs, 1)), 1e-5))
    return undisturbed(lambda: _turns(graphs, count))
