"""Decides whether a CUDA graph may hold an op of the user's own: by reading its Python, and by watching it run."""

from typing import Any

import torch

from stretto import compat
from stretto.graph.aten import Node, Origin, full_arguments, leaves
from stretto.targets.pytorch.host_effects import is_plain
from stretto.targets.pytorch.launch import LAUNCH, LAUNCHES

DECLARED: set[Any] = set()
"""The ops for which the user has vouched."""
_BUILT_IN = ("aten", "prims")
_SELDOM_WAITING = (torch.ops.aten.index, torch.ops.aten.repeat_interleave, torch.ops.aten.one_hot)
"""The data decides their shapes only for some arguments, such as a mask. With those, the recording itself fails."""


def may_be_recorded(op: Any, args: tuple[Any, ...]) -> bool:
    """Before it has run."""
    if op in DECLARED:
        return True
    if op is LAUNCH:
        return is_plain(LAUNCHES[args[0]].kernel)
    if torch.Tag.cudagraph_unsafe in op.tags or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    functions = compat.python_kernels(op)
    return bool(functions) and all(map(is_plain, functions))


class Watch(compat.TorchDispatchMode):
    """Follows a call into the ops that it is made of, to see whether each only launches kernels on the device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.recordable = True

    def _on_device(self, value: Any) -> bool:
        """Whether it holds tensors, all of them dense and on the device."""
        kinds = {(x.device.type, x.layout) for x in leaves(value) if isinstance(x, torch.Tensor)}
        return kinds == {(self._device.type, torch.strided)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = Node(op, full_arguments(op, args, kwargs), (), Origin(""))
        if op.namespace not in _BUILT_IN:
            self.recordable &= may_be_recorded(op, args) and self._on_device(call.args)
            if self.recordable and op not in DECLARED:
                with self:
                    return compat.run_kernel(op, self._device, args, kwargs)
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        waits = isinstance(result, bool | int | float | complex) or (
            torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket not in _SELDOM_WAITING
        )
        self.recordable &= not waits and not call.random and self._on_device([call.args, result])
        return result
