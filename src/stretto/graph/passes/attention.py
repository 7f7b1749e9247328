"""Finds attention, as ATen's op or written out, and makes it one node.

softmax(q @ k.mT * scale + mask, -1) @ v    ->    attention(q, k, v, mask, scale)
"""

import math
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.fused import Fused
from stretto.graph.rewrites import prefers

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
_RESHAPING = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.slice, aten.clone, aten.contiguous)
_KEEPING = (aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.dropout)


class _Reader:
    def __init__(self, graph: AtenGraph) -> None:
        self.makers, self.uses = graph.makers(), graph.uses()

    def step(self, var: Any) -> tuple[Any, tuple[Any, ...]]:
        """The op and arguments that make `var` for one reader alone, past copies and casts between floats."""
        node = self.makers.get(var) if isinstance(var, Var) and self.uses[var] == 1 else None
        if node is None or node.random:
            return None, ()
        if getattr(node.op, "overloadpacket", None) in _KEEPING and node.args[0].dtype in (*_HALVES, torch.float32):
            return self.step(node.args[0])
        return node.op, node.args

    def unscaled(self, var: Var) -> tuple[Var, float]:
        op, args = self.step(var)
        if op not in (aten.mul.Tensor, aten.div.Tensor) or not isinstance(args[1], int | float) or args[1] <= 0:
            return var, 1.0
        inner, factor = self.unscaled(args[0])
        return inner, factor * (args[1] if op is aten.mul.Tensor else 1 / args[1])

    def unmasked(self, scores: Var) -> tuple[Var, Var | None]:
        """The scores before their mask, and that: a float one is added, and a bool one says what to hide."""
        op, args = self.step(scores)
        if op is aten.masked_fill.Scalar and args[2] == -math.inf:
            return args[0], args[1]
        if op is aten.add.Tensor and args[2] == 1 and isinstance(args[1], Var) and args[1].dtype.is_floating_point:
            return args[0], args[1]
        return scores, None

    def reshaped(self, var: Var) -> list[Var]:
        """`var`, and the tensors before it that have the same elements in the same order."""
        node = self.makers.get(var)
        same = node and getattr(node.op, "overloadpacket", None) in _RESHAPING
        same = same and node and math.prod(node.args[0].shape) == math.prod(var.shape)
        return [var, *(self.reshaped(node.args[0]) if node and same else [])]

    def unrepeated(self, heads: Var) -> Var:
        """The keys or values, before each head was repeated for the query heads that share it."""
        expand = self.makers.get(repeated := self.reshaped(heads)[-1])
        if not expand or expand.op is not aten.expand.default or repeated.rank != 5:
            return heads
        shape = (heads.shape[0], repeated.shape[1], *heads.shape[2:])
        if (*repeated.shape[:2], *repeated.shape[3:]) != shape or expand.args[0].shape != (*shape[:2], 1, *shape[2:]):
            return heads
        return next((var for var in self.reshaped(expand.args[0]) if var.shape == shape), heads)

    def written_out(self, node: Node) -> list[Node] | None:
        """What to put in place of the product of attention's weights and values, if `node` is that."""
        (op, args), v = self.step(node.args[0]), node.args[1]
        if op not in (aten.softmax.int, aten._softmax.default) or args[0].rank != 4 or args[1] % 4 != 3:
            return None
        scores, mask = self.unmasked(args[0])
        scores, scale = self.unscaled(scores)
        op, operands = self.step(scores)
        if op is not aten.matmul.default or scores.shape != args[0].shape:
            return None
        (q, early), columns = self.unscaled(operands[0]), operands[1]
        if v.dtype not in _HALVES or any(
            (x.rank, x.dtype, x.shape[:2]) != (4, v.dtype, v.shape[:2]) for x in (q, columns, v)
        ):
            return None
        if not prefers("written-out attention as one op"):
            return None
        k = Var(v.dtype, (*columns.shape[:2], columns.shape[3], columns.shape[2]))
        nodes = [Node.call(aten.transpose.int, columns, 2, 3, result=k, origin=node.origin)]
        if mask is not None and mask.dtype == torch.bool:
            hidden, mask = mask, Var(torch.bool, mask.shape)
            if (maker := self.makers.get(hidden)) and maker.op in _NEGATIONS and maker.args[0].dtype == torch.bool:
                mask = maker.args[0]
            else:
                nodes.append(Node.call(aten.logical_not.default, hidden, result=mask, origin=node.origin))
        return [*nodes, Node(Fused.ATTENTION, (q, k, v, mask, False, scale * early, True), node.results, node.origin)]


def find_attention(graph: AtenGraph) -> AtenGraph:
    reader = _Reader(graph)

    def find(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if node.op is aten.matmul.default and not node.refusal:
            return reader.written_out(node) or [node]
        if node.op is not aten.scaled_dot_product_attention.default or node.refusal:
            return [node]
        q, k, v, mask, dropout, causal, scale, *_ = node.args
        if dropout or any(x.rank != 4 for x in (q, k, v)) or not prefers("attention with a compact mask"):
            return [node]
        k, v = reader.unrepeated(k), reader.unrepeated(v)
        return [Node(Fused.ATTENTION, (q, k, v, mask, causal, scale, False), node.results, node.origin)]

    return graph.rewritten(find)
