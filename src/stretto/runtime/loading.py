"""Turns each kind of step into something that the executor can run."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.experts import EXPERTS
from stretto.graph.sizes import Point
from stretto.program.steps import ControlStep, Variant
from stretto.runtime.executor import Executor
from stretto.targets import kernels
from stretto.targets.interface import LoadedStep, Step, as_real, resolve
from stretto.targets.pytorch.step import LoadedTorchStep, TorchStep
from stretto.targets.tensorrt.step import EngineStep

EngineCall = Callable[[Sequence[torch.Tensor], Point, object], list[torch.Tensor]]
"""Takes an engine's inputs, the sizes of the call, and a key that stands for those."""
_BITS = {2: torch.int16, 4: torch.int32}


class _LoadedEngineStep:
    def __init__(self, step: EngineStep, call: EngineCall, device: torch.device) -> None:
        self._graph, self._call, self._device = step.graph, call, device
        self._inputs = list(zip(step.inputs, step.graph.inputs, strict=True))
        self._may_idle = all(any(sizes.bounds(size)[0] <= 0 for size in x.shape) for x in step.graph.outputs)
        self.recordable = not step.outline.has_control_flow

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        if self._may_idle:  # No output may have an element, as after a mask that picks nothing.
            kinds = [(sizes.evaluate_shape(x.shape, point), getattr(torch, x.dtype)) for x in self._graph.outputs]
            if all(0 in shape for shape, _ in kinds):
                return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in kinds]
        inputs = [
            torch.empty(sizes.evaluate_shape(tensor.shape, point)) if slot is None else as_real(slots[slot])
            for slot, tensor in self._inputs
        ]
        return self._call(inputs, point, key)


class _LoadedControlStep:
    recordable = False

    def __init__(self, step: ControlStep, blocks: Sequence[Executor], device: torch.device) -> None:
        self._step, self._blocks, self._device = step, blocks, device

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        first, second = self._blocks
        values = [resolve(leaf, slots, point) for leaf in self._step.args]
        if self._step.kind == "cond":
            results = (first if values[0] else second)(values[1:], point, key)
        else:
            count = len(self._step.outputs)
            while first(values, point, key)[0]:
                values[:count] = second(values, point, key)
            results = values[:count]
        return [result.to(self._device) for result in results]


class Loader:
    """Makes executors that share one copy of a program's constants and state."""

    def __init__(self, state: dict[str, torch.Tensor], device: torch.device) -> None:
        self._state, self._device = state, device
        self._held: dict[Variant, dict[int, torch.Tensor]] = {}
        self._moved: defaultdict[object, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    def __call__(self, variant: Variant, engine: Callable[[EngineStep], EngineCall]) -> Executor:
        return Executor(variant, self.held(variant), lambda step: self.step(step, engine))

    def _on_device(self, constant: torch.Tensor) -> torch.Tensor:
        """Each variant has its own constants, and those that are equal get one copy."""
        if constant.layout != torch.strided or not constant.is_floating_point() or constant.itemsize not in _BITS:
            return constant.to(self._device)
        bits = constant.resolve_neg().view(_BITS[constant.itemsize])
        alike = self._moved[constant.dtype, constant.shape, constant.stride()]
        if (moved := next((moved for other, moved in alike if torch.equal(other, bits)), None)) is None:
            alike.append((bits, moved := constant.to(self._device)))
        return moved

    def held(self, variant: Variant) -> dict[int, torch.Tensor]:
        if variant not in self._held:
            self._held[variant] = {slot: self._on_device(constant) for slot, constant in variant.constants.items()}
            self._held[variant] |= {slot: self._state[name] for slot, name in variant.state.items()}
        return self._held[variant]

    def step(self, step: Step, engine: Callable[[EngineStep], EngineCall]) -> LoadedStep:
        if isinstance(step, EngineStep):
            return _LoadedEngineStep(step, engine(step), self._device)
        if isinstance(step, ControlStep):
            return _LoadedControlStep(step, [self(block, engine) for block in step.blocks], self._device)
        assert isinstance(step, TorchStep)
        if step.op is EXPERTS and self._device.type == "cuda" and kernels.is_available():
            from stretto.targets.kernels.experts import LoadedExperts  # noqa: PLC0415 (Triton is optional)

            return LoadedExperts(step.args, self._device)
        return LoadedTorchStep(step, self._device)
