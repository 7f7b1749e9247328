"""Keeps a trace without its weights, so that it can be compiled again with others.

A trace aliases the model's tensors, which their owner may change or want freed, and a copy would
cost the model's size again. So the weights are dropped, and a swap must bring all of them.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from stretto import compat
from stretto.archive.walk import rewritten
from stretto.compiler.options import Options
from stretto.errors import StrettoError, summarize
from stretto.frontends.torch import subclasses
from stretto.frontends.torch.capture import Capture, Path
from stretto.frontends.torch.source import Source
from stretto.graph.aten import AtenGraph, Var
from stretto.runtime.arguments import from_numpy
from stretto.targets.pytorch.submodule import SUBMODULE

Weights = torch.nn.Module | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Recipe:
    captured: Capture
    options: Options
    aliases: dict[str, tuple[str, ...]]
    """For the name of each of the model's tensors, all the names that it goes by."""
    dropped: tuple[str, ...]
    """The weights whose `Var`s hold no data."""
    viewed: tuple[str, ...]
    """The weights that the trace also reads through a view that was made before it."""
    forms: dict[str, str] = field(default_factory=dict)
    """The class and the settings of each weight that is a tensor subclass. The other fields name only its parts."""

    @classmethod
    def of(cls, source: Source, captured: Capture, options: Options) -> "Recipe":
        tensors = subclasses.flattened(whole := _tensors_of(source.module))
        groups: defaultdict[Any, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            groups[_place(tensor)].append(name)
        checkpointed = subclasses.flattened(source.module.state_dict(keep_vars=True))
        aliases: dict[str, tuple[str, ...]] = {name: (name,) for name in checkpointed}
        aliases |= {name: tuple(group) for group in groups.values() for name in group}
        weights = {name: _place(tensor) for name, tensor in tensors.items() if name in checkpointed}
        by_place = {place: name for name, place in weights.items()}
        by_storage = {place[0]: name for name, place in weights.items()}
        dropped: dict[str, None] = {}
        viewed: dict[str, None] = {}

        def release(var: Var) -> Var:
            if var.data is None:
                return var
            # A model may reach a weight by another route, such as a list that holds it.
            if name := var.name if var.name in weights else by_place.get(_place(var.data)):
                dropped[name] = None
                return replace(var, data=None, name=name)
            if name := by_storage.get(_place(var.data)[0]):
                viewed[name] = None
            return replace(var, data=var.data.to("cpu", copy=True))

        emptied = rewritten(captured, Var, release)
        return cls(emptied, options, aliases, tuple(dropped), tuple(viewed), subclasses.forms(whole))

    def filled(self, weights: Weights) -> Capture:
        """The trace with `weights` in it, which it aliases."""
        return self.fill(read_weights(weights))

    def fill(self, given: Mapping[str, Any]) -> Capture:
        given = self._parts(given)
        if self.viewed:
            raise StrettoError(
                f"The model keeps a view of {_some(list(self.viewed))} in an attribute, which a swap would leave "
                "with the old values. Take the view inside `forward`, or compile the new model itself."
            )
        if unknown := [name for name in given if name not in self.aliases]:
            raise StrettoError(
                f"The model has no weights called {_some(unknown)}; its own are {_some(list(self.aliases))}. "
                "Use the names of its `state_dict()`, and merge any adapter into the weights first."
            )
        if missing := [name for name in self.dropped if given.keys().isdisjoint(self.aliases[name])]:
            raise StrettoError(
                f"The new weights lack {_some(missing)}. A compiled model keeps no copy of the old ones, so give "
                "them all, as in `model.state_dict() | changes`."
            )
        for node in (node for path in self.captured.paths for node in path.graph.walk() if node.op is SUBMODULE):
            raise StrettoError(
                f"Submodule '{node.args[0].callee.name}' runs as Python, on a copy that a swap does not reach. "
                "Compile the new model itself."
            )
        for name, old in self.captured.tested.items():
            new = self.value(Var(old.dtype, tuple(old.shape), name=name), given)
            if new is not None and not torch.equal(new.cpu(), old):
                raise StrettoError(
                    f"The model tests '{name}' in Python, and was compiled for the value that it had. "
                    "Keep that value, or compile the new model itself."
                )
        updated = {var for path in self.captured.paths for var in path.graph.state}

        def put(var: Var) -> Var:
            data = None if var in updated else self.value(var, given)
            return var if data is None else replace(var, data=data)

        captured, first = rewritten(self.captured, Var, put), self.buffers(given)

        def restarted(graph: AtenGraph) -> AtenGraph:  # A buffer that calls never really change may become a constant.
            return replace(graph, state={var: first.get(var.name, data) for var, data in graph.state.items()})

        return replace(captured, paths=[replace(path, graph=restarted(path.graph)) for path in captured.paths])

    def _parts(self, given: Mapping[str, Any]) -> dict[str, Any]:
        forms = subclasses.forms(given)
        for name in [name for name in (*given, *forms) if forms.get(name) != self.forms.get(name)]:
            new, old = (side.get(name, "plain tensor") for side in (forms, self.forms))
            raise StrettoError(
                f"The new '{name}' is a {new}, but the model was compiled with a {old}. "
                "Quantise the new weights in the same way, or compile the new model itself."
            )
        return subclasses.flattened(given)

    def buffers(self, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The new values of those buffers that calls update."""
        given = subclasses.flattened(given)
        updated = [var for path in self.captured.paths for var in path.graph.state]
        return {var.name: value for var in updated if (value := self.value(var, given)) is not None}

    def value(self, var: Var, given: Mapping[str, Any]) -> torch.Tensor | None:
        names = [name for name in self.aliases.get(var.name, ()) if name in given]
        values = [_fitted(name, given[name], var) for name in names]
        for name, value in zip(names[1:], values[1:], strict=True):
            if value.data_ptr() != values[0].data_ptr() and not torch.equal(value.cpu(), values[0].cpu()):
                raise StrettoError(
                    f"'{names[0]}' and '{name}' were one tensor when the model was compiled, but the new weights "
                    "differ between them. Give equal values or just one, or compile the untied model."
                )
        return values[0] if values else None


TRACE_KINDS = (Recipe, Capture, Path, Options)
"""The classes in a saved trace, besides those that a program may hold."""


def _some(names: list[Any]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements in memory. The first item stands for that memory."""
    if tensor.layout != torch.strided:
        return (id(tensor),)
    return compat.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(*named))


def _fitted(name: str, value: Any, var: Var) -> torch.Tensor:
    tensor = from_numpy(value) if isinstance(value, np.ndarray) else value
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise StrettoError(f"The new '{name}' is a {type(value).__name__} without data. Give a real tensor.")
    if tuple(tensor.shape) != var.shape or tensor.is_floating_point() != var.dtype.is_floating_point:
        raise StrettoError(
            f"The new '{name}' is {tensor.dtype}{list(tensor.shape)}, but the model was compiled with "
            f"{var.dtype}{list(var.shape)}. Compile the new model itself."
        )
    return tensor.detach().to(var.dtype)


def read_weights(weights: Weights) -> Mapping[str, Any]:
    if isinstance(weights, torch.nn.Module):
        return _tensors_of(weights)
    found: Any = weights
    if isinstance(weights, str | os.PathLike):
        path = os.path.expanduser(weights)
        try:
            if path.lower().endswith(".safetensors"):
                found = safetensors.torch.load_file(path)
            else:
                found = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise StrettoError(
                f"'{weights}' does not load as weights ({summarize(error)}). "
                "Give a `.safetensors` file, or a state dict saved by `torch.save`."
            ) from error
    if not isinstance(found, Mapping):
        raise StrettoError(f"The weights are a {type(found).__name__}. Give a module, a state dict or its file.")
    return found
