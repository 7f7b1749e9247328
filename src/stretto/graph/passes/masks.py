"""Gives attention the smallest mask that says the same.

attention(mask=(all_true & padding[:, None, None]).expand(b, 1, n, n))  ->  attention(mask=padding[:, None, None])
attention(mask=arange(n) <= arange(n)[:, None])                         ->  attention(causal=True)
"""

from dataclasses import replace
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.fused import Fused
from stretto.graph.patterns import Matcher, replace_matches

aten = torch.ops.aten
_ANDS = (aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default)
_COPIES = (aten.to, aten._to_copy, aten.alias, aten.clone, aten.contiguous, aten.slice)
_VIEWS = (*_COPIES, aten.unsqueeze, aten.view, aten.reshape)


def _factors(matcher: Matcher, mask: Var) -> list[Var]:
    """Bool tensors whose broadcast conjunction is `mask`."""
    mask, _ = matcher.back(mask, (*_COPIES, aten.expand.default), _keeps_values)
    both = matcher.maker(mask, *_ANDS)
    if both and all(isinstance(arg, Var) and arg.dtype == torch.bool for arg in both.args):
        return [factor for arg in both.args for factor in _factors(matcher, arg)]
    return [mask]


def _keeps_values(node: Node) -> bool:
    before, after = node.args[0], node.results[0]
    return node.op is aten.expand.default or (before.dtype, before.shape) == (after.dtype, after.shape)


def _counts(matcher: Matcher, var: Any) -> bool:
    """Whether the elements of `var` are 0, 1, 2 and so on."""
    if not isinstance(var, Var) or var.dtype != torch.int64:
        return False
    if var.data is not None:
        return torch.equal(var.data.flatten(), torch.arange(var.data.numel(), device=var.data.device))
    if add := matcher.maker(var, aten.add.Tensor):
        return add.args[1] == 0 and _counts(matcher, add.args[0])
    if view := matcher.maker(var, *_VIEWS):
        return (view.op is not aten.slice.Tensor or view.args[0].shape == var.shape) and _counts(matcher, view.args[0])
    return bool(matcher.maker(var, aten.arange.default))


def _always_true(matcher: Matcher, mask: Var) -> bool:
    mask, _ = matcher.back(mask, _VIEWS, lambda node: node.args[0].dtype == torch.bool)
    if mask.data is not None:
        return bool(mask.data.all())
    if at_least := matcher.maker(mask, aten.ge.Scalar):
        return at_least.args[1] == 0 and _counts(matcher, at_least.args[0])
    return bool(matcher.maker(mask, aten.ones.default, aten.new_ones.default))


def _causal(matcher: Matcher, mask: Var, rows: Any, columns: Any) -> bool:
    if mask.data is not None:
        return mask.shape[-2:] == (rows, columns) and torch.equal(mask.data, torch.ones_like(mask.data).tril())
    node = matcher.maker(mask, aten.le.Tensor, aten.ge.Tensor)
    if not node or not all(_counts(matcher, arg) for arg in node.args):
        return False
    key, query = ((1,) * (4 - x.rank) + x.shape for x in (node.args if node.op is aten.le.Tensor else node.args[::-1]))
    return bool(key == (1, 1, 1, columns) and query == (1, 1, rows, 1))


def _compacted(matcher: Matcher, node: Node) -> list[Node] | None:
    q, k, v, mask, causal, *rest = node.args
    if mask is None or mask.dtype != torch.bool:
        return None
    needed = [factor for factor in dict.fromkeys(_factors(matcher, mask)) if not _always_true(matcher, factor)]
    factors = [factor for factor in needed if not _causal(matcher, factor, q.shape[-2], k.shape[-2])]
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


def compact_masks(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, (Fused.ATTENTION,), _compacted)
