"""Gives attention the smallest mask that says the same.

attention(mask=(all_true & padding[:, None, None]).expand(b, 1, n, n))  ->  attention(mask=padding[:, None, None])
attention(mask=arange(n) <= arange(n)[:, None])                         ->  attention(causal=True)
"""

from dataclasses import replace
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.fused import Fused

aten = torch.ops.aten
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_COPIES = (aten.to, aten._to_copy, aten.alias, aten.clone, aten.contiguous, aten.slice)
_VIEWS = (*_COPIES, aten.unsqueeze, aten.view, aten.reshape)


class _Masks:
    def __init__(self, graph: AtenGraph) -> None:
        self.makers = graph.makers()

    def maker(self, var: Var) -> tuple[Any, tuple[Any, ...]]:
        node = self.makers.get(var)
        return (node.op, node.args) if node and hasattr(node.op, "overloadpacket") else (aten.empty_like.default, ())

    def factors(self, mask: Var) -> list[Var]:
        """Bool tensors whose broadcast conjunction is `mask`."""
        op, args = self.maker(mask)
        if op in _ANDS and all(isinstance(arg, Var) and arg.dtype == torch.bool for arg in args):
            return [factor for arg in args for factor in self.factors(arg)]
        copied = op.overloadpacket in _COPIES and (args[0].dtype, args[0].shape) == (mask.dtype, mask.shape)
        return self.factors(args[0]) if copied or op is aten.expand.default else [mask]

    def counts(self, var: Any) -> bool:
        """Whether the elements of `var` are 0, 1, 2 and so on."""
        if not isinstance(var, Var) or var.dtype != torch.int64:
            return False
        if var.data is not None:
            return torch.equal(var.data.flatten(), torch.arange(var.data.numel(), device=var.data.device))
        op, args = self.maker(var)
        if op is aten.add.Tensor and args[1] == 0:
            return self.counts(args[0])
        if op.overloadpacket in _VIEWS:
            return (op is not aten.slice.Tensor or args[0].shape == var.shape) and self.counts(args[0])
        return op is aten.arange.default

    def always_true(self, mask: Var) -> bool:
        if mask.data is not None:
            return bool(mask.data.all())
        op, args = self.maker(mask)
        if op.overloadpacket in _VIEWS and args[0].dtype == torch.bool:
            return self.always_true(args[0])
        ones = op in (aten.ones.default, aten.new_ones.default)
        return ones or (op is aten.ge.Scalar and args[1] == 0 and self.counts(args[0]))

    def causal(self, mask: Var, rows: Any, columns: Any) -> bool:
        if mask.data is not None:
            whole = mask.shape[-2:] == (rows, columns)
            return whole and torch.equal(mask.data, torch.ones_like(mask.data).tril())
        op, args = self.maker(mask)
        if op not in (aten.le.Tensor, aten.ge.Tensor) or not all(map(self.counts, args)):
            return False
        key, query = ((1,) * (4 - var.rank) + var.shape for var in (args if op is aten.le.Tensor else args[::-1]))
        return bool(key == (1, 1, 1, columns) and query == (1, 1, rows, 1))


def compact_masks(graph: AtenGraph) -> AtenGraph:
    masks = _Masks(graph)

    def compact(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if node.op is not Fused.ATTENTION:
            return [node]
        q, k, v, mask, causal, *rest = node.args
        if mask is None or mask.dtype != torch.bool:
            return [node]
        needed = [factor for factor in dict.fromkeys(masks.factors(mask)) if not masks.always_true(factor)]
        factors = [factor for factor in needed if not masks.causal(factor, q.shape[-2], k.shape[-2])]
        causal = causal or len(factors) < len(needed)
        nodes: list[Node] = []
        mask = factors.pop() if factors else None
        for factor in factors:
            assert mask is not None
            rank = max(factor.rank, mask.rank)
            axes = zip(*((1,) * (rank - var.rank) + var.shape for var in (factor, mask)), strict=True)
            both = Var(torch.bool, tuple(b if a == 1 or (b != 1 and isinstance(b, int)) else a for a, b in axes))
            nodes.append(Node.call(aten.logical_and.default, factor, mask, result=both, origin=node.origin))
            mask = both
        return [*nodes, replace(node, args=(q, k, v, mask, causal, *rest))]

    return graph.rewritten(compact)
