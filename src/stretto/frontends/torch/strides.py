"""Restates ops that read memory by strides, since the graph's tensors have none.

The memory that such an op sees in the traced program becomes a plain vector, made from the tensor
that fills it. Inputs count as contiguous there, as they do for `Tensor.stride()`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.aten import Node, Origin, Var

aten = torch.ops.aten
STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default)


class Memory:
    def __init__(self, translate: Callable[[Any], Any]) -> None:
        self._translate = translate
        self._fakes: dict[Var, torch.Tensor] = {}

    def note(self, var: Any, fake: Any) -> None:
        if isinstance(var, Var) and isinstance(fake, torch.Tensor) and fake.layout == torch.strided:
            self._fakes[var] = fake

    def _order(self, var: Var) -> list[int] | None:
        """The axes of `var` from the slowest in memory to the fastest, if it fills all of its memory."""
        fake = self._fakes[var]
        shape, strides = ([sizes.tuned(self._translate(n)) for n in side] for side in (fake.shape, fake.stride()))
        order = sorted(range(var.rank), key=lambda axis: -strides[axis])
        dense = all(
            shape[a] == 1 or strides[a] == math.prod(shape[b] for b in order[i + 1 :]) for i, a in enumerate(order)
        )
        size = sizes.tuned(self._translate(fake.untyped_storage().nbytes()))
        return order if not size or (dense and math.prod(shape) * fake.element_size() == size) else None

    def _owner(self, x: Var, origin: Origin) -> tuple[Var, list[int]]:
        storage = compat.storage_id(self._fakes[x])
        for var in (x, *reversed(self._fakes)):
            shares = compat.storage_id(self._fakes[var]) == storage and var.dtype == x.dtype
            if shares and (order := self._order(var)) is not None:
                return var, order
        raise StrettoError(
            f"The model calls `as_strided` on memory that no tensor of its own fills ({origin.source}). "
            "Call it on a contiguous clone."
        )

    def restate(self, node: Node) -> list[Node]:
        """Nodes that give the result of one of `STRIDED` by reading or writing a vector."""
        nodes: list[Node] = []

        def call(op: Any, source: Var, *args: Any, shape: Any) -> Var:
            nodes.append(Node.call(op, source, *args, result=Var(source.dtype, tuple(shape)), origin=node.origin))
            return nodes[-1].outputs[0]

        x, *rest, offset = node.args
        fake = self._fakes[x]
        own_offset = self._translate(fake.storage_offset())
        owner, order = self._owner(x, node.origin)
        laid_out = call(aten.permute.default, owner, order, shape=[owner.shape[axis] for axis in order])
        vector = call(aten.reshape.default, laid_out, [math.prod(owner.shape)], shape=[math.prod(owner.shape)])
        # If PyTorch runs these ops, the vector must be dense and start its own memory.
        vector = call(aten.repeat.default, vector, [1], shape=vector.shape)
        offset = own_offset if offset is None else offset
        if node.op is not aten.as_strided_scatter.default:
            return [*nodes, Node(aten.as_strided.default, (vector, *rest, offset), node.results, node.origin)]
        written = call(node.op, vector, *rest, offset, shape=vector.shape)
        view = written, list(x.shape), list(map(self._translate, fake.stride())), own_offset
        return [*nodes, Node(aten.as_strided.default, view, node.results, node.origin)]
