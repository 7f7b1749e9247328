"""Tries a new dynamic engine on the GPU before anyone relies on it.

TensorRT-RTX 1.4 compiles some fusions of ordinary layers wrongly when sizes vary, and says nothing. No list of
such faults can be complete, so each engine runs once on made-up inputs beside the reference evaluator.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from stretto.errors import BuildError, StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Point
from stretto.runtime.engine import Engine
from stretto.runtime.lane import Lane
from stretto.runtime.store import Store, plan_key
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.step import EngineStep

SUSPECT = {False: 1e-3, True: 5e-2}
"""The relative error that calls for a second opinion, by whether the engine rounds to 10 bits or fewer."""


class _Spoiled(Engine):
    """Its memory is full of NaN, so that what no kernel writes cannot pass for right."""

    def _allocate(self, tensor: Tensor, point: Point) -> torch.Tensor:
        self._scratch.fill_(255)
        buffer = super()._allocate(tensor, point)
        return buffer.fill_(math.nan if buffer.is_floating_point() else 111)


def _made_up(tensor: Tensor, point: Point, generator: torch.Generator) -> torch.Tensor:
    """Zeros and ones will do for most indices and masks."""
    dtype, shape = getattr(torch, tensor.dtype), sizes.evaluate_shape(tensor.shape, point)
    noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
    return (noise if dtype.is_floating_point else noise > -0.5).to(dtype)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    known = expected.isfinite()
    difference = (actual[known].double() - expected[known].double()).nan_to_num(1e30, 1e30, 1e30)
    return float(difference.norm() / expected[known].double().norm().clamp(min=1e-30))


def _rounds(graph: Graph) -> bool:
    return any(isinstance(x.op, layers.MatMul | layers.Conv) or x.outputs[0].dtype in HALVES for x in graph.layers)


def is_miscompiled(step: EngineStep, build: Callable[[Graph], bytes], tensorrt: str, store: Store | None) -> bool:
    """Whether the engine is far from the evaluator where a static one is not, which rounding cannot explain."""
    graph = step.graph
    if not torch.cuda.is_available() or not graph.dynamic or graph.has_control_flow:  # A loop might never end.
        return False
    key = f"sound; {plan_key(graph, tensorrt)}" if store else ""
    if store and store.get(key):
        return False
    device = torch.device("cuda", torch.cuda.current_device())
    point = {symbol.name: sizes.tuned(symbol) for symbol in sizes.symbols([x.shape for x in graph.inputs])}
    generator, lane = torch.Generator(device).manual_seed(0), Lane(device)

    def errors(trial: EngineStep) -> list[float]:
        engine = _Spoiled(trial, tensorrt, lane, False, store)
        return list(map(_error, engine(inputs, point, None), expected))

    try:
        inputs = [_made_up(tensor, point, generator) for tensor in graph.inputs]
        with device:
            expected = reference.evaluate(graph, inputs, point)
    except (StrettoError, RuntimeError):  # These inputs do not suit the engine, or the evaluator lacks memory.
        return False
    if not any(x.numel() for x in expected):
        return False
    found, suspect = errors(step), SUSPECT[_rounds(graph)]
    if max(found) > suspect:
        try:
            second = errors(replace(step, graph=(static := graph.specialize(point)), plan=build(static)))
        except BuildError:
            return True
        if any(ours > suspect + 4 * theirs for ours, theirs in zip(found, second, strict=True)):
            return True
    if store:
        store.put(key, b"yes")
    return False
