"""Looks back, in the middle of a trace, at the ops that made a tensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from stretto import compat
from stretto.graph.aten import full_arguments, leaves, map_leaves

aten = torch.ops.aten


class Unknown(Exception):
    """The ops do not tell."""


def traced(node: Any) -> Any:
    """The tensor or number that tracing has for an argument."""
    return map_leaves(lambda leaf: leaf.meta.get("val") if isinstance(leaf, fx.Node) else leaf, node)


def _storages(node: Any) -> Iterator[int]:
    tensors = (x for x in leaves(traced(node)) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return map(compat.storage_id, tensors)


class History:
    def __init__(self, graph: fx.Graph) -> None:
        self._written: dict[int, list[fx.Node]] = {}
        for node in graph.nodes:
            if isinstance(node.target, compat.OpOverload) and node.target is not aten.detach_.default:
                schema = compat.schema(node.target)
                given = full_arguments(node.target, node.args, dict(node.kwargs)) if schema.is_mutable else ()
                for argument, value in zip(schema.arguments, given, strict=False):
                    for storage in _storages(value) if argument.alias_info and argument.alias_info.is_write else ():
                        self._written.setdefault(storage, []).append(node)

    def is_intact(self, node: fx.Node) -> bool:
        """Whether no op after `node` has written to its result, which might be through another view."""
        return not any(writer > node for storage in _storages(node) for writer in self._written.get(storage, ()))

    def call(self, node: fx.Node) -> tuple[str, tuple[Any, ...]]:
        """The name of the ATen op, without the mark of one that works in place, and all its arguments."""
        op = node.target
        if not isinstance(op, compat.OpOverload) or op.namespace != "aten" or not self.is_intact(node):
            raise Unknown
        return op.overloadpacket.__name__.strip("_"), full_arguments(op, node.args, dict(node.kwargs))


def literal(node: fx.Node) -> torch.Tensor:
    """The data of a `torch.tensor(...)` in the model's code."""
    if node.target is not aten.lift_fresh_copy.default:
        raise Unknown
    held = compat.traced_constant(node.args[0])
    if not isinstance(held, torch.Tensor) or compat.is_traced(held):
        raise Unknown
    return held
