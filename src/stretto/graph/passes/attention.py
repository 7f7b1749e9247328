"""Finds attention, as ATen's op or written out, and makes it one node.

softmax(q @ k.mT * scale + mask, -1) @ v    ->    attention(q, k, v, mask, scale)
"""

import math
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.fused import Fused
from stretto.graph.patterns import Matcher, replace_matches
from stretto.graph.rewrites import prefers

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
_RESHAPING = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.slice, aten.clone, aten.contiguous)
_KEEPING = (aten.to, aten._to_copy, aten.type_as, aten.contiguous, aten.clone, aten.dropout)


def _step(matcher: Matcher, var: Var, *ops: Any) -> Node | None:
    """The node of `ops` that makes `var` for one reader alone, past copies and casts between floats."""
    source, _ = matcher.back(var, _KEEPING, lambda node: node.args[0].dtype in (*_HALVES, torch.float32), alone=True)
    return matcher.maker(source, *ops, alone=True)


def _unscaled(matcher: Matcher, var: Var) -> tuple[Var, float]:
    node = _step(matcher, var, aten.mul.Tensor, aten.div.Tensor)
    if not node or not isinstance(number := node.args[1], int | float) or number <= 0:
        return var, 1.0
    inner, factor = _unscaled(matcher, node.args[0])
    return inner, factor * (number if node.op is aten.mul.Tensor else 1 / number)


def _unmasked(matcher: Matcher, scores: Var) -> tuple[Var, Var | None]:
    """The scores before their mask, and that: a float one is added, and a bool one says what to hide."""
    if (fill := _step(matcher, scores, aten.masked_fill.Scalar)) and fill.args[2] == -math.inf:
        return fill.args[0], fill.args[1]
    add = _step(matcher, scores, aten.add.Tensor)
    if add and add.args[2] == 1 and isinstance(mask := add.args[1], Var) and mask.dtype.is_floating_point:
        return add.args[0], mask
    return scores, None


def _keeps_elements(node: Node) -> bool:
    return bool(math.prod(node.args[0].shape) == math.prod(node.results[0].shape))


def _unrepeated(matcher: Matcher, heads: Var) -> Var:
    """The keys or values, before each head was repeated for the query heads that share it."""
    repeated, _ = matcher.back(heads, _RESHAPING, _keeps_elements)
    if not (expand := matcher.maker(repeated, aten.expand.default)) or repeated.rank != 5:
        return heads
    shape = (heads.shape[0], repeated.shape[1], *heads.shape[2:])
    if (*repeated.shape[:2], *repeated.shape[3:]) != shape or expand.args[0].shape != (*shape[:2], 1, *shape[2:]):
        return heads
    _, chain = matcher.back(expand.args[0], _RESHAPING, _keeps_elements)
    return next((node.args[0] for node in reversed(chain) if node.args[0].shape == shape), heads)


def _written_out(matcher: Matcher, node: Node) -> list[Node] | None:
    """What to put in place of the product of attention's weights and values, if `node` is that."""
    softmax, v = _step(matcher, node.args[0], aten.softmax.int, aten._softmax.default), node.args[1]
    if not softmax or softmax.args[0].rank != 4 or softmax.args[1] % 4 != 3:
        return None
    scores, mask = _unmasked(matcher, softmax.args[0])
    scores, scale = _unscaled(matcher, scores)
    if not (product := _step(matcher, scores, aten.matmul.default)) or scores.shape != softmax.args[0].shape:
        return None
    (q, early), columns = _unscaled(matcher, product.args[0]), product.args[1]
    alike = all((x.rank, x.dtype, x.shape[:2]) == (4, v.dtype, v.shape[:2]) for x in (q, columns, v))
    if v.dtype not in _HALVES or not alike or not prefers("written-out attention as one op"):
        return None
    k = Var(v.dtype, (*columns.shape[:2], columns.shape[3], columns.shape[2]))
    nodes = [Node.call(aten.transpose.int, columns, 2, 3, result=k, origin=node.origin)]
    if mask is not None and mask.dtype == torch.bool:
        hidden, mask = mask, Var(torch.bool, mask.shape)
        if (negation := matcher.maker(hidden, *_NEGATIONS)) and negation.args[0].dtype == torch.bool:
            mask = negation.args[0]
        else:
            nodes.append(Node.call(aten.logical_not.default, hidden, result=mask, origin=node.origin))
    return [*nodes, Node(Fused.ATTENTION, (q, k, v, mask, False, scale * early, True), node.results, node.origin)]


def _attention(matcher: Matcher, node: Node) -> list[Node] | None:
    if node.op is aten.matmul.default:
        return _written_out(matcher, node)
    q, k, v, mask, dropout, causal, scale, *_ = node.args
    if dropout or any(x.rank != 4 for x in (q, k, v)) or not prefers("attention with a compact mask"):
        return None
    k, v = _unrepeated(matcher, k), _unrepeated(matcher, v)
    return [Node(Fused.ATTENTION, (q, k, v, mask, causal, scale, False), node.results, node.origin)]


def find_attention(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, (aten.matmul.default, aten.scaled_dot_product_attention.default), _attention)
