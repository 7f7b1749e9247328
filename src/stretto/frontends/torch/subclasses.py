"""Weights that are tensor subclasses, such as quantised ones. A trace holds only the plain tensors inside them.

A subclass is known by its form: `__tensor_flatten__` names its parts, and gives whatever else it is made from.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.aten import leaves
from stretto.targets.tensorrt.converters.registry import CONVERTERS

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def has_parts(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether ops on it run Python, so that its own memory, if it has any, says nothing."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not compat.is_traced(tensor)


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, value
    for part in value.__tensor_flatten__()[0] if has_parts(value) else ():
        yield from _walk(f"{name}.{part}", getattr(value, part))


def flattened(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With each subclass's parts in its place, under names such as 'fc.weight.scale'."""
    return {name: x for pair in tensors.items() for name, x in _walk(*pair) if not has_parts(x)}


def forms(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each subclass, all that a trace takes as fixed, besides the shapes of its parts."""
    found = ((name, x) for pair in tensors.items() for name, x in _walk(*pair) if has_parts(x))
    return {name: _ADDRESS.sub("", f"{type(x).__name__} with {x.__tensor_flatten__()[1]!r}") for name, x in found}


def _unreadable(what: str, tensor: torch.Tensor) -> StrettoError:
    return StrettoError(
        f"{what} is a {type(tensor).__name__}, a tensor subclass that does not say what it holds. "
        "Give its class `__tensor_flatten__` and `__tensor_unflatten__`, or put a plain tensor in its place."
    )


def check_weights(module: torch.nn.Module) -> None:
    for name, part in flattened(dict(module.named_parameters()) | dict(module.named_buffers())).items():
        if isinstance(part, torch.Tensor) and is_wrapper(part):
            raise _unreadable(f"The weight '{name}'", part)


def refuse_strays(operands: Any, where: str) -> None:
    """For a call that failed in a trace. Export looks inside only the subclasses that are weights."""
    for x in (x for x in leaves(operands) if isinstance(x, torch.Tensor) and is_wrapper(x)):
        if not has_parts(x):
            raise _unreadable(f"A tensor that the model reads ({where})", x)
        raise StrettoError(
            f"The model reads a {type(x).__name__}, a tensor subclass, that is no parameter or buffer ({where}). "
            "Register it as one."
        )


def _is_foreign(op: Any) -> bool:
    return isinstance(op, compat.OpOverload) and op.namespace != "aten" and op not in CONVERTERS


def _nodes(program: ExportedProgram) -> list[Node]:
    modules = (module for module in program.graph_module.modules() if isinstance(module, GraphModule))
    return [node for module in modules for node in module.graph.nodes]


def _classes(program: ExportedProgram) -> set[type[torch.Tensor]]:
    values = (node.meta.get("val") for node in _nodes(program))
    return {type(x) for value in filter(has_parts, values) for _, x in _walk("", value) if has_parts(x)}


def need_opening(program: ExportedProgram) -> bool:
    """A library may already have opened its subclasses, and left only ops of its own on their bytes."""
    stored = (n for n in _nodes(program) if n.op == "placeholder" and getattr(n.meta.get("val"), "itemsize", 0) == 1)
    ops = {user.target for node in stored for user in node.users if _is_foreign(user.target)}
    return bool(_classes(program) or (ops and ops & compat.composite_kernels().keys()))


def opened(program: ExportedProgram, table: dict[Any, Any]) -> ExportedProgram:
    """The functional program, with neither subclasses nor their library's ops, so that a saved model needs neither."""
    kernels = compat.composite_kernels()

    def as_in_eager_mode(cls: type[torch.Tensor]) -> Any:
        """Export offers a subclass `linear` and its kin whole. It may know only the ops that they are made of."""
        own = cls.__torch_dispatch__

        def dispatch(_: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with suppress(Exception):
                if op in kernels:
                    return kernels[op](*args, **(kwargs or {}))
            return own(op, types, args, kwargs or {})

        return classmethod(dispatch)

    with ExitStack() as scopes:
        for cls, dispatch in [(cls, as_in_eager_mode(cls)) for cls in _classes(program)]:
            scopes.enter_context(patch.object(cls, "__torch_dispatch__", dispatch))
        return compat.functionalized(program, {op: kernels[op] for op in filter(_is_foreign, kernels)} | table)
