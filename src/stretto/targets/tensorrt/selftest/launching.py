"""Builds and launches the self-test's engines, with none of the runtime in between. Results are bare bytes."""

from collections.abc import Sequence
from functools import partial

import torch

from stretto.errors import StrettoError
from stretto.graph.sizes import Point, evaluate_shape
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs, processes
from stretto.targets.tensorrt.execution import ALIGNMENT, Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.quirks.table import QUIRKS
from stretto.targets.tensorrt.selftest.cases import CASES, POINT, Bytes, as_bytes, noise

_UNWRITTEN = 77
"""What an output holds before the launch, so that one which is never written cannot be right by chance."""


def _launch(
    plan: LoadedPlan, context: Context, graph: Graph, inputs: Sequence[torch.Tensor], point: Point
) -> list[Bytes]:
    inputs = [x.contiguous().cuda() for x in inputs]
    outputs = [
        torch.full(evaluate_shape(t.shape, point), _UNWRITTEN).to(getattr(torch, t.dtype)).cuda() for t in graph.outputs
    ]
    context.set_shapes([tuple(x.shape) for x in inputs])
    size = plan.scratch_bytes + ALIGNMENT
    scratch = torch.empty(size, dtype=torch.uint8, device="cuda")
    reads, writes = ([x.data_ptr() or scratch.data_ptr() for x in side] for side in (inputs, outputs))
    context.launch(reads, writes, (scratch.data_ptr(), size), torch.cuda.current_stream().cuda_stream)
    return [as_bytes(x.cpu()) for x in outputs]


def run_cases(names: Sequence[str]) -> dict[str, list[Bytes]]:
    """The outputs of each case. They share an engine, since each engine takes a second to start."""
    graphs, module = [CASES[name].graph for name in names], library.choose(torch.cuda.is_available())
    joined = Graph(*(sum((getattr(graph, part) for graph in graphs), ()) for part in ("inputs", "layers", "outputs")))
    context = Context(plan := LoadedPlan(processes.build(joined, module), module))
    results = iter(_launch(plan, context, joined, [x for name in names for x in CASES[name].inputs], POINT))
    return {name: [next(results) for _ in CASES[name].graph.outputs] for name in names}


def example_inputs(graph: Graph, point: Point, call: int) -> list[torch.Tensor]:
    """Floats are noise. Flags and indices are 0 and 1 by turns, along the tensor and from call to call."""
    made = []
    for tensor in graph.inputs:
        x, dtype = noise(*evaluate_shape(tensor.shape, point), seed=call + 1), getattr(torch, tensor.dtype)
        turns = (torch.arange(x.numel()).reshape(x.shape) + call + 1) % 2
        made.append((x if dtype.is_floating_point else turns).to(dtype))
    return made


def run_example(name: str) -> list[Bytes]:
    """The outputs of all calls of a fault's example, built without the workarounds and run in one context."""
    make = QUIRKS[name].example
    assert make
    example, module = make(), library.choose(torch.cuda.is_available())
    (built,) = processes.each([partial(jobs.write_plan, graph=example.graph, workarounds=False)], module, 0)
    if isinstance(built, StrettoError):
        raise built
    context = Context(plan := LoadedPlan(built, module))
    return [
        output
        for call, point in enumerate(example.points)
        for output in _launch(plan, context, example.graph, example_inputs(example.graph, point, call), point)
    ]
