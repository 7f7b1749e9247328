"""One op that PyTorch runs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from stretto import compat
from stretto.graph.aten import leaves, map_leaves, run_op
from stretto.targets.interface import Slot, resolve
from stretto.targets.pytorch.recording import Watch, may_be_recorded

MAX_COUNTED = 4096
_CPU = torch.device("cpu")
_REINTERPRETING = {torch.ops.aten.view.dtype, torch.ops.aten.view_as_complex.default}


@dataclass(frozen=True, eq=False)
class TorchStep:
    op: Any
    args: tuple[Any, ...]
    """As in the op's schema, with slots for tensors and expressions for sizes."""
    outputs: tuple[int | None, ...]
    measures: tuple[Any, ...]

    def __str__(self) -> str:
        return str(self.op)

    def reads(self) -> Iterable[int]:
        return (leaf.index for leaf in leaves(self.args) if isinstance(leaf, Slot))


class LoadedTorchStep:
    def __init__(self, step: TorchStep, device: torch.device) -> None:
        self._step, self._device, self._cpu_only = step, device, False
        op, self._is_users = step.op, step.op.namespace != "aten"
        allowed = may_be_recorded(op, step.args) if self._is_users else torch.Tag.nondeterministic_seeded not in op.tags
        self.recordable = allowed and compat.has_gpu_kernel(op) and not step.measures
        self._calls: Counter[object] = Counter()

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        if not (self._is_users and self.recordable):
            return self._run(slots, point)
        if len(self._calls) >= MAX_COUNTED:
            self._calls.clear()
        self._calls[key] += 1
        # The first call at a size may autotune a kernel, and no call is recorded before its fourth.
        if self._calls[key] != 2:
            return self._run(slots, point)
        with Watch(self._device) as watch:
            results = self._run(slots, point)
        self.recordable = watch.recordable and not self._cpu_only
        return results

    def _run(self, slots: dict[int, Any], point: dict[str, Any]) -> list[Any]:
        op, device = self._step.op, self._device

        def given(leaf: Any) -> Any:
            value = resolve(leaf, slots, point)
            return value.to(device) if isinstance(leaf, Slot) else value

        with torch.autocast(device.type, enabled=False):
            args = map_leaves(given, self._step.args)
            if op in _REINTERPRETING:  # The traced tensor was laid out to suit these, and ours may not be.
                args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
            if op is torch.ops.aten.tensor_split.tensor_indices_or_sections:  # It takes them only on the CPU.
                args = args[0], args[1].cpu(), *args[2:]
            if device.type == "cpu":
                return run_op(op, args, device)
            if not self._cpu_only:
                try:
                    return run_op(op, args, device)
                except RuntimeError as error:
                    if not isinstance(error, NotImplementedError) and "not supported" not in str(error):
                        raise
                    self._cpu_only = True  # It, or an op inside it, has no kernel for this dtype on the GPU.
            results = run_op(op, map_leaves(lambda x: _moved(x, _CPU), args), _CPU)
            return [_moved(result, device) for result in results]


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
