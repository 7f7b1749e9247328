"""Tries a new plan on the GPU before anyone relies on it.

TensorRT compiles some fusions of ordinary layers wrongly, and says nothing (`WRONG_FUSIONS`). No list of such faults
can be complete, so each dynamic engine and each bucket runs once on made-up inputs, beside the reference evaluator.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakSet

import torch

from stretto.errors import BuildError, StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Point
from stretto.runtime.plans import Plan
from stretto.runtime.staging import Route, Staged
from stretto.runtime.store import Store, plan_key
from stretto.runtime.workspace import Workspace
from stretto.targets.interface import as_real
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.step import EngineStep
from stretto.weights import Blob

SUSPECT = {False: 1e-3, True: 5e-2}
"""The relative error that calls for a second opinion, by whether the engine rounds to 10 bits or fewer."""

Tensors = Sequence[torch.Tensor]

_sound: WeakSet[Graph] = WeakSet()
"""The dynamic graphs that have passed in this process, which a store may not hold."""


def _made_up(tensor: Tensor, point: Point, generator: torch.Generator) -> torch.Tensor:
    """Zeros and ones will do for most indices and masks."""
    dtype, shape = getattr(torch, tensor.dtype), sizes.evaluate_shape(tensor.shape, point)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
    return (noise if dtype.is_floating_point else noise > -0.5).to(dtype)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Over the whole tensor, so that rounding in a few elements counts for little. NaN for a number is huge."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = as_real(actual), as_real(expected)
    known = expected.isfinite()
    difference = (actual[known].double() - expected[known].double()).nan_to_num(1e30, 1e30, 1e30)
    return float(difference.norm() / expected[known].double().norm().clamp(min=1e-30))


def _rounds(graph: Graph) -> bool:
    return any(isinstance(x.op, layers.MatMul | layers.Conv) or x.outputs[0].dtype in HALVES for x in graph.layers)


def _run(plan: Plan, inputs: Tensors, point: Point, device: torch.device) -> Tensors:
    """In spoiled memory, so that neither padding nor what no kernel writes can pass for right."""
    workspace = Workspace(device)
    route = Route(Staged(plan, context := plan.context(), point, workspace), point)
    workspace.spoil()
    results = route(inputs)
    workspace.drain()
    plan.spare.append(context)
    return results


def is_wrong(
    plan: Plan,
    point: Point,
    device: torch.device,
    other: Callable[[], Plan],
    evaluates: bool = True,
    given: Tensors | None = None,
) -> bool:
    """Whether `plan` is far from the evaluator where the `other` plan is not, which rounding cannot explain.

    Unless it `evaluates`, the other plan is taken to be right. That is quicker, and needs no weights from the host.
    PyTorch's part then runs on the CPU, as loading a kernel for the first time would hold up the application's calls.
    """
    graph, generator = plan.graph, torch.Generator(device if evaluates else "cpu").manual_seed(0)
    if graph.has_control_flow:  # A loop might never end.
        return False
    try:
        inputs = [x.to(generator.device) for x in given or (_made_up(t, point, generator) for t in graph.inputs)]
        with device, torch.autocast("cuda", enabled=False):
            expected = reference.evaluate(graph, inputs, point) if evaluates else _run(other(), inputs, point, device)
    except (StrettoError, RuntimeError):  # These inputs do not suit the engine, or the evaluator lacks memory.
        return False
    if not any(x.numel() for x in expected):
        return False
    pairs, suspect = zip(_run(plan, inputs, point, device), expected, strict=True), SUSPECT[_rounds(graph)]
    found = [relative_error(ours.to(generator.device), theirs.to(generator.device)) for ours, theirs in pairs]
    if max(found) <= suspect or not evaluates:
        return max(found) > suspect
    second = map(relative_error, _run(other(), inputs, point, device), expected)
    return any(ours > suspect + 4 * theirs for ours, theirs in zip(found, second, strict=True))


def is_miscompiled(step: EngineStep, build: Callable[[Graph], Blob], tensorrt: str, store: Store | None) -> bool:
    """Whether a dynamic engine is wrong at its tuned sizes. A static one gives the second opinion."""
    graph = step.graph
    if not torch.cuda.is_available() or not graph.dynamic or graph.has_control_flow or graph in _sound:
        return False
    key = f"sound; {plan_key(graph, tensorrt)}" if store else ""
    if store and store.get(key):
        return False
    device = torch.device("cuda", torch.cuda.current_device())
    point = {symbol.name: sizes.tuned(symbol) for symbol in sizes.symbols([x.shape for x in graph.inputs])}

    def static() -> Plan:
        return Plan.general(
            replace(step, graph=(fixed := graph.specialize(point)), plan=build(fixed)), tensorrt, device, store
        )

    try:
        if is_wrong(Plan.general(step, tensorrt, device, store), point, device, static):
            return True
    except BuildError:
        return True
    _sound.add(graph)
    if store:
        store.put(key, b"yes")
    return False
