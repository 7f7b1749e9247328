"""Notices a model that keeps state by assignment, as in `self.last = x`. Export forgets all but its root's."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stretto.errors import StrettoError, StrettoWarning
from stretto.graph.aten import AtenGraph


@contextmanager
def left_as_found(model: torch.nn.Module) -> Iterator[None]:
    """Export puts back what a traced call changes, but leaves the attributes and hooks that it adds, fake or not."""
    registries = [name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict)]
    holders = [held for m in model.modules() for held in (vars(m), *(vars(m).get(name, {}) for name in registries))]
    before = [set(held) for held in holders]
    try:
        yield
    finally:
        for held, names in zip(holders, before, strict=True):
            for name in set(held) - names:
                del held[name]


class Attributes:
    """The buffers and plain tensor attributes of a model, as they are before a traced call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._before: list[tuple[str, dict[str, Any], str, Any, bool]] = []
        self._lost: list[str] = []
        for path, module in model.named_modules():
            for held, is_buffer in ((module._buffers, True), (vars(module), False)):
                self._before += [
                    (f"{path}.{name}".lstrip("."), held, name, value, is_buffer)
                    for name, value in held.items()
                    if is_buffer or isinstance(value, torch.Tensor)
                ]

    def settle(self, outputs: list[Any]) -> None:
        """Turn each assignment to a buffer into a write, and put the buffer itself back."""

        def kind(x: Any) -> object:
            return isinstance(x, torch.Tensor) and (x.dtype, [str(size) for size in x.shape])  # `==` would guard.

        writes = []
        for path, held, name, old, is_buffer in self._before:
            new: Any = held.get(name)
            if new is old:
                continue
            if is_buffer:
                held[name] = old
            if old is None:
                message = f"The model sets its buffer '{path}' when called. Every compiled call starts with it unset."
                warnings.warn(message, StrettoWarning, stacklevel=2)
            elif is_buffer and kind(new) == kind(old):
                writes.append((old, new.clone()))
            else:
                self._lost.append(path)
        if writes:  # What was read from a buffer before must not change with it.
            outputs[:] = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
        for old, new in writes:
            old.copy_(new)

    def refuse_lost_state(self, graph: AtenGraph) -> None:
        """An attribute that is only ever set, such as a table that is made anew, is no state."""
        if not self._lost:
            return
        read = {var.name for node in graph.walk() for var in node.inputs} | {var.name for var in graph.uses()}
        for path in read.intersection(self._lost):
            raise StrettoError(
                f"The model reads '{path}' and then replaces it, which a compiled model cannot remember. "
                "Make it a buffer of fixed shape and dtype, or pass it in and return it."
            )
