"""Joins attention with the linear layers around it, whose converter then needs no transposes of the heads.

linear(merge(attention(heads(linear(x)), heads(linear(y)), heads(linear(y)))))    ->    one node

Models cut heads out of one, two or three projections with any mix of views. So the views are run on
the meta device, and the strides that result say which rows of a weight each head reads.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Var, run_op, symbols_in
from stretto.graph.fused import Fused
from stretto.graph.patterns import Matcher, calls, replace_matches
from stretto.graph.rewrites import prefers

aten = torch.ops.aten
_META = torch.device("meta")
_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
_COPIES = (aten.contiguous, aten.clone, aten.alias, aten.dropout)
_MOVES = (
    aten.transpose,
    aten.mT,
    aten.permute,
    aten.unbind,
    aten.split,
    aten.split_with_sizes,
    aten.chunk,
    aten.select,
    aten.slice,
)


def _largest(shape: Sequence[Any]) -> list[int]:
    """The top of each range, where the fewest sizes are 1 and so tell nothing by their stride."""
    return [sizes.bounds(size)[1] for size in shape]


def _viewed(start: torch.Tensor, source: Var, chain: list[Node], end: Var) -> torch.Tensor | None:
    """`end` as a view of `start`, which stands for `source`. None if it would be a copy."""
    values = {source: start}
    for node in chain:
        x = values[node.args[0]]
        if calls(node, *_MOVES):
            results = run_op(node.op, (x, *node.args[1:]), _META)
        else:
            try:
                results = [x.view(_largest(node.results[0].shape))]
            except RuntimeError:
                return None
        values.update(zip(node.results, results, strict=True))
    return values[end]


def _strides_are(x: torch.Tensor, strides: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=False))


@dataclass(frozen=True)
class _Projection:
    x: Var
    weight: Var
    bias: Var | None
    nodes: list[Node]


def _is_view(node: Node) -> bool:
    return node.args[0].dtype == node.outputs[0].dtype and not (calls(node, *_MOVES) and symbols_in(node.args[1:]))


def _behind_views(matcher: Matcher, var: Var, op: Any) -> tuple[Node | None, list[Node]]:
    """The node of `op` whose result `var` is a view of, and the nodes from there to `var`."""
    source, chain = matcher.back(var, _RESHAPES + _COPIES + _MOVES, _is_view)
    return matcher.maker(source, op), chain


def _has_weights(linear: Node) -> bool:
    """Whether a linear layer is in a half type, and its parameters are constants."""
    x, weight, bias = linear.args
    constant = weight.data is not None and (bias is None or (bias.data is not None and bias.shape == weight.shape[:1]))
    return constant and weight.rank == 2 and x.dtype in (torch.float16, torch.bfloat16)


def _projection(matcher: Matcher, heads: Var) -> _Projection | None:
    linear, chain = _behind_views(matcher, heads, aten.linear.default)
    if not linear or not _has_weights(linear) or linear.args[0].shape[:-1] != (heads.shape[0], heads.shape[2]):
        return None
    whole = torch.empty(_largest(linear.results[0].shape), device=_META)
    view = _viewed(whole, linear.results[0], chain, heads)
    if view is None or not _strides_are(view.transpose(1, 2), whole.stride()[:2]):
        return None
    head, element = (torch.arange(view.shape[axis], device="cpu") * view.stride(axis) for axis in (1, 3))
    rows = (head[:, None] + element).flatten() + int(view.storage_offset())
    if rows.max() >= whole.shape[2]:
        return None

    def picked(var: Var | None) -> Any:
        if var is None or var.data is None:
            return None
        run = bool((rows.diff() == 1).all())  # Then a view will do, and the weights are not copied.
        return Var.constant(var.data[rows[0] : rows[-1] + 1] if run else var.data[rows])

    return _Projection(linear.args[0], picked(linear.args[1]), picked(linear.args[2]), [linear, *chain])


def _joined(matcher: Matcher, last: Node) -> list[Node] | None:
    attention, chain = _behind_views(matcher, last.args[0], Fused.ATTENTION)
    if not attention or not _has_weights(last):
        return None
    (q, k, v, *settings), result = attention.args, attention.results[0]
    batch, heads, length, size = q.shape
    if not (isinstance(heads, int) and isinstance(size, int) and size % 8 == 0 and 16 <= size <= 256):
        return None  # TensorRT has no fused kernel that reads such heads in place.
    if k.shape != v.shape or (*k.shape[:2], k.shape[3]) != (batch, heads, size):
        return None
    bounded = all(map(math.isfinite, _largest((*q.shape, *k.shape))))
    if not bounded or last.args[0].shape != (batch, length, heads * size):
        return None
    by_position = torch.empty(_largest((batch, length, heads, size)), device=_META).transpose(1, 2)
    merged = _viewed(by_position, result, chain, last.args[0])
    parts = [part for x in (q, k, v) if (part := _projection(matcher, x))]
    if merged is None or not merged.is_contiguous() or len(parts) < 3 or parts[1].x is not parts[2].x:
        return None
    inside = {attention, *chain, *(node for part in parts for node in part.nodes)}
    read = Counter(var for node in (*inside, last) for var in node.inputs)
    if any(matcher.uses[var] > read[var] for node in inside for var in node.outputs):
        return None  # Something else reads the keys, as a cache does.
    if not prefers("attention with its projections"):
        return None
    weights, biases = [*(p.weight for p in parts), last.args[1]], [*(p.bias for p in parts), last.args[2]]
    args = (parts[0].x, parts[1].x, weights, biases, heads, *settings)
    return [Node(Fused.PROJECTED_ATTENTION, args, last.results, last.origin)]


def join_projections(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, (aten.linear.default,), _joined)
