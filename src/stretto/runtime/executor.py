"""Steps through one variant of a program. It knows nothing of what a step is, beyond `targets.interface`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.aten import leaves, map_leaves
from stretto.graph.sizes import Point, Symbol
from stretto.program.steps import Variant
from stretto.runtime.aliasing import refuse_overlaps
from stretto.targets.interface import LoadedStep, Slot, Step, resolve


class Executor:
    def __init__(self, variant: Variant, held: dict[int, torch.Tensor], load: Callable[[Step], LoadedStep]) -> None:
        """`held` has the tensors of the variant's constants and state, by slot."""
        self.variant, self._held = variant, held
        self._steps = list(zip(variant.steps, map(load, variant.steps), _spent_slots(variant), strict=True))
        self._written = [slot for slot in variant.writes if slot not in variant.state]

    @property
    def recordable(self) -> bool:
        """A step may find out as it runs that it is not."""
        return bool(self._steps) and all(loaded.recordable for _, loaded, _ in self._steps)

    def __call__(self, given: list[Any], point: dict[str, Any], key: object) -> list[Any]:
        """The outputs' leaves. `key` stands for `point`, the sizes of the inputs."""
        if self._written:
            refuse_overlaps(given, self._written)
        slots = dict(enumerate(given)) | self._held
        for step, run, spent in self._steps:
            results = run(slots, point, key)
            if step.measures:
                point = self._measure(step, results, point)
                key = tuple(point.values())
            slots.update((slot, x) for slot, x in zip(step.outputs, results, strict=True) if slot is not None)
            for slot in spent:
                del slots[slot]
        outputs = [resolve(leaf, slots, point) for leaf in self.variant.outputs]
        if self.variant.writes:
            self._write(slots, point)
        return outputs

    def _write(self, slots: dict[int, Any], point: Point) -> None:
        def operand(device: torch.device, leaf: Any) -> Any:
            return resolve(leaf, slots, point).to(device) if isinstance(leaf, Slot) else resolve(leaf, slots, point)

        targets = [slots[slot] for slot in self.variant.writes]
        pairs = zip(targets, self.variant.writes.values(), strict=True)
        # All are read before any is written, as the new value of one may be the old value of another.
        values = [map_leaves(partial(operand, target.device), value) for target, value in pairs]
        for target, value in zip(targets, values, strict=True):
            for update in value if isinstance(value, tuple) else [[(torch.Tensor.copy_, value)]]:
                reduce(lambda view, call: call[0](view, *call[1:]), update, target)

    def _measure(self, step: Step, results: Sequence[Any], point: Point) -> dict[str, Any]:
        """`point` with the sizes that the data has just decided."""
        point = dict(point)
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
                    f"{step} gave {actual} for this data, but the model needs {size} in {sizes.bounds(size)}."
                )
        for check in self.variant.checks:
            if all(symbol.name in point for symbol in sizes.symbols(check)) and not sizes.evaluate(check, point):
                raise StrettoError(f"After {step} the model needs {check}, but this data gives {point}.")
        return point


def _spent_slots(variant: Variant) -> list[list[int]]:
    """For each step, the slots that nothing needs after it."""
    needed = {leaf.index for leaf in leaves([variant.outputs, *variant.writes.values()]) if isinstance(leaf, Slot)}
    needed |= set(variant.writes)
    spent = []
    for step in reversed(variant.steps):
        used = set(step.reads())
        spent.append(sorted(used - needed))
        needed |= used
    return spent[::-1]
