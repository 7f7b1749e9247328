"""Notices a model that keeps state by assignment, as in `self.last = x`. Export forgets all but its root's."""

import warnings
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError, StrettoWarning
from stretto.frontends.torch.rebinding import Rebindings, kind_of
from stretto.graph.aten import AtenGraph


class LostState(StrettoError):
    """The model reads a tensor and then replaces it. It may only be a table that grows."""


class Attributes:
    """The weights, buffers and plain tensor attributes of a model, as they are before a traced call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._before: list[tuple[str, dict[str, Any], str, Any, bool]] = []
        self._lost: list[str] = []
        self.replaced: set[str] = set()
        """The buffers that a call has replaced with another kind of tensor."""
        for path, module in model.named_modules():
            for held, is_buffer in ((module._parameters, True), (module._buffers, True), (vars(module), False)):
                self._before += [
                    (f"{path}.{name}".lstrip("."), held, name, value, is_buffer)
                    for name, value in held.items()
                    if is_buffer or isinstance(value, torch.Tensor)
                ]

    def settle(self, inputs: list[Any], outputs: list[Any], rebindings: Rebindings) -> None:
        """Turn each assignment to a buffer, or to `.data`, into a write, and put the buffer itself back."""
        outputs[:] = rebindings.current(outputs)
        writes = []
        for path, held, name, old, is_buffer in self._before:
            new: Any = held[name] if name in held else None  # noqa: SIM401 (TorchScript's tables have no `get`)
            if new is old:
                continue
            if old is not None and compat.is_fake_of(new, old):  # As after `self.table = self.table.to(x.device)`.
                held[name] = old
                continue
            if is_buffer:
                held[name] = old
            if is_buffer and kind_of(new) != kind_of(old):
                self.replaced.add(f"self.{path}")
            if old is None:
                message = f"The model sets its buffer '{path}' when called. Every compiled call starts with it unset."
                warnings.warn(message, StrettoWarning, stacklevel=2)
            elif is_buffer and kind_of(new) == kind_of(old):
                writes.append((old, new.clone()))
            else:
                self._lost.append(path)
        writes = rebindings.settle([*inputs, *(old for *_, old, _ in self._before)]) + writes
        if writes:  # What was read from a buffer before must not change with it.
            outputs[:] = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
        for old, new in writes:
            old.copy_(new)

    def refuse_lost_state(self, graph: AtenGraph) -> None:
        """An attribute that is only ever set, such as a table that is made anew, is no state."""
        if not self._lost:
            return
        read = {var.name: "" for var in graph.uses()}
        read |= {var.name: node.origin.source for node in reversed(list(graph.walk())) for var in node.inputs}
        for path in filter(read.__contains__, self._lost):
            raise LostState(
                f"The model reads '{path}' and then replaces it, which a compiled model cannot remember"
                f"{f' ({read[path]})' if read[path] else ''}. "
                "Make it a buffer of fixed shape and dtype, or pass it in and return it."
            )
