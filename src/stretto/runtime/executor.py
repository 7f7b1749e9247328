"""Steps through one variant of a program, on a GPU or on the reference evaluator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.aten import leaves as flat
from stretto.graph.aten import map_leaves, run_op
from stretto.graph.sizes import Expr, Point, Symbol
from stretto.program.steps import ControlStep, Variant
from stretto.runtime.aliasing import refuse_overlaps
from stretto.targets.interface import Slot
from stretto.targets.pytorch.step import TorchStep
from stretto.targets.tensorrt import reference
from stretto.targets.tensorrt.build.rows import by_rows
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.step import EngineStep

EngineCall = Callable[[Sequence[torch.Tensor], Point, object], list[torch.Tensor]]
_CPU = torch.device("cpu")
_REINTERPRETING = {torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default}


def reference_engine(step: EngineStep) -> EngineCall:
    graph = by_rows(step.graph)  # As TensorRT gets it.

    def call(inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
        carried = [x.to(getattr(torch, t.dtype)) for t, x in zip(step.graph.inputs, inputs, strict=True)]
        with torch.autocast("cpu", enabled=False):
            return reference.evaluate(graph, carried, point)

    return call


class Executor:
    def __init__(
        self,
        variant: Variant,
        state: dict[str, torch.Tensor],
        device: torch.device,
        load: Callable[[EngineStep], EngineCall],
    ) -> None:
        self.variant, self._device = variant, device
        self._engines = {step: load(step) for step in variant.steps if isinstance(step, EngineStep)}
        self._blocks = {
            step: [Executor(block, state, device, load) for block in step.blocks]
            for step in variant.steps
            if isinstance(step, ControlStep)
        }
        self._written = [slot for slot in variant.writes if slot not in variant.state]
        self._held = {slot: constant.to(device) for slot, constant in variant.constants.items()}
        self._held |= {slot: state[name] for slot, name in variant.state.items()}
        self._cpu_only: set[TorchStep] = set()
        self._may_idle = {step for step in self._engines if all(map(_may_be_empty, step.graph.outputs))}
        self._spent = _spent_slots(variant)

    def __call__(self, leaves: list[Any], point: dict[str, Any], key: object) -> list[Any]:
        """The outputs' leaves. `key` stands for `point`, the sizes of the inputs."""
        if self._written:
            refuse_overlaps(leaves, self._written)
        slots = dict(enumerate(leaves)) | self._held
        for step, spent in zip(self.variant.steps, self._spent, strict=True):
            if isinstance(step, EngineStep) and step in self._may_idle and (empty := self._nothing(step, point)):
                results = empty
            elif isinstance(step, EngineStep):
                inputs = [
                    torch.empty(sizes.evaluate_shape(tensor.shape, point)) if slot is None else _real(slots[slot])
                    for slot, tensor in zip(step.inputs, step.graph.inputs, strict=True)
                ]
                results = self._engines[step](inputs, point, key)
            else:
                if isinstance(step, ControlStep):
                    results = self._run_blocks(step, slots, point, key)
                else:
                    results = self._run_in_pytorch(step, slots, point)
                if step.measures:
                    point = self._measure(step, results, point)
                    key = tuple(point.values())
            slots.update((slot, x) for slot, x in zip(step.outputs, results, strict=True) if slot is not None)
            for slot in spent:
                del slots[slot]
        outputs = [_resolve(leaf, slots, point) for leaf in self.variant.outputs]
        for target, value in self.variant.writes.items():
            slots[target].copy_(_resolve(value, slots, point))
        return outputs

    def _nothing(self, step: EngineStep, point: Point) -> list[torch.Tensor]:
        """The engine's outputs if none has an element, as after a mask that picks nothing."""
        kinds = [(sizes.evaluate_shape(t.shape, point), getattr(torch, t.dtype)) for t in step.graph.outputs]
        if not all(0 in shape for shape, _ in kinds):
            return []
        return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in kinds]

    def _run_blocks(self, step: ControlStep, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        first, second = self._blocks[step]
        values = [_resolve(leaf, slots, point) for leaf in step.args]
        if step.kind == "cond":
            results = (first if values[0] else second)(values[1:], point, key)
        else:
            count = len(step.outputs)
            while first(values, point, key)[0]:
                values[:count] = second(values, point, key)
            results = values[:count]
        return [result.to(self._device) for result in results]

    def _run_in_pytorch(self, step: TorchStep, slots: dict[int, Any], point: Point) -> list[Any]:
        def resolve(leaf: Any) -> Any:
            value = _resolve(leaf, slots, point)
            return value.to(self._device) if isinstance(leaf, Slot) else value

        with torch.autocast(self._device.type, enabled=False):
            args = map_leaves(resolve, step.args)
            if step.op in _REINTERPRETING:  # The traced tensor was laid out to suit these, and ours may not be.
                args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
            if step.op is torch.ops.aten.tensor_split.tensor_indices_or_sections:  # It takes them only on the CPU.
                args = args[0], args[1].cpu(), *args[2:]
            if self._device.type == "cpu":
                return run_op(step.op, args, self._device)
            if step not in self._cpu_only:
                try:
                    return run_op(step.op, args, self._device)
                except RuntimeError as error:
                    if not isinstance(error, NotImplementedError) and "not supported" not in str(error):
                        raise
                    self._cpu_only.add(step)  # It, or an op inside it, has no kernel for this dtype on the GPU.
            results = run_op(step.op, map_leaves(lambda x: _moved(x, _CPU), args), _CPU)
            return [_moved(result, self._device) for result in results]

    def _measure(self, step: TorchStep | ControlStep, results: list[Any], point: dict[str, Any]) -> dict[str, Any]:
        """`point` with the sizes that the data has just decided."""
        point = dict(point)
        name = step.op if isinstance(step, TorchStep) else step.kind
        pairs: list[tuple[Any, Any]] = []
        for expected, result in zip(step.measures, results, strict=True):
            if expected is not None:
                pairs += (
                    zip(expected, result.shape, strict=True) if isinstance(expected, tuple) else [(expected, result)]
                )
        for size, actual in pairs:
            unknown = [symbol for symbol in sizes.symbols(size) if symbol.name not in point]
            if unknown:
                form = None if isinstance(size, Symbol) else sizes.linear(size)
                point[unknown[0].name] = (actual - form[2]) // form[1] if form else actual
            in_range = all(not s.low > point[s.name] and not point[s.name] > s.high for s in unknown)
            if not in_range or (
                (not isinstance(size, Symbol) or not unknown) and sizes.evaluate(size, point) != actual
            ):
                raise StrettoError(
                    f"{name} gave {actual} for this data, but the model needs {size} in {sizes.bounds(size)}."
                )
        for check in self.variant.checks:
            if all(symbol.name in point for symbol in sizes.symbols(check)) and not sizes.evaluate(check, point):
                raise StrettoError(f"After {name} the model needs {check}, but this data gives {point}.")
        return point


def _may_be_empty(tensor: Tensor) -> bool:
    return any(sizes.bounds(size)[0] <= 0 for size in tensor.shape)


def _real(x: torch.Tensor) -> torch.Tensor:
    """Engines take and give complex numbers as pairs along one more axis."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _resolve(leaf: Any, slots: dict[int, Any], point: Point) -> Any:
    if isinstance(leaf, Slot):
        tensor = slots[leaf.index]
        if leaf.dtype.is_complex != tensor.is_complex():
            tensor = _real(tensor) if tensor.is_complex() else torch.complex(*tensor.unbind(-1))
        return tensor.to(leaf.dtype, copy=True) if leaf.copy or tensor.dtype != leaf.dtype else tensor
    return sizes.evaluate(leaf, point) if isinstance(leaf, Expr) else leaf


def _spent_slots(variant: Variant) -> list[list[int]]:
    """For each step, the slots that nothing needs after it."""
    needed = {leaf.index for leaf in (*variant.outputs, *variant.writes.values()) if isinstance(leaf, Slot)}
    needed |= set(variant.writes)
    spent = []
    for step in reversed(variant.steps):
        if isinstance(step, EngineStep):
            used = {slot for slot in step.inputs if slot is not None}
        else:
            used = {leaf.index for leaf in flat(step.args) if isinstance(leaf, Slot)}
        spent.append(sorted(used - needed))
        needed |= used
    return spent[::-1]
