"""Keeps quantised weights small: the engine holds their integers, and widens them in each call.

linear(x, steps.float() * scales)    ->    linear(x, stored(steps).float() * scales)

No format is known here. Whatever the model does to make a weight out of a large tensor of small integers is left
unfolded, and runs as ordinary layers.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from stretto.graph.aten import AtenGraph, Node, Origin, Var, symbols_in
from stretto.graph.fused import Fused
from stretto.graph.passes.fold import is_computable
from stretto.graph.patterns import Matcher, calls, replace_matches
from stretto.graph.rewrites import prefers

MIN_ELEMENTS = 4096
"""A smaller weight is folded, as its layers would take more room than it saves."""

aten = torch.ops.aten
_MATRICES = (aten.linear, aten.mm, aten.matmul)
_PRODUCTS = (
    *_MATRICES, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum, aten._int_mm, aten.convolution, aten.conv1d,
    aten.conv2d, aten.conv3d,
)  # fmt: skip
_LOOKUPS = (aten.embedding, aten.index, aten.index_select)
_CASTS = (aten.to, aten._to_copy)
_MOVES = (aten.t, aten.transpose, aten.permute, aten.numpy_T, aten.mT, aten.detach, aten.alias, aten.clone)
_BYTES = (torch.int8, torch.uint8)


def _is_fp8(var: Var) -> bool:
    return var.dtype.is_floating_point and var.dtype.itemsize == 1


def _is_small(var: Var) -> bool:
    """Whether it is a weight in 8 bits, or one whose integers may each hold several."""
    narrow = var.dtype in (*_BYTES, torch.int16, torch.int32) or _is_fp8(var)
    return narrow and var.data is not None and var.data.layout == torch.strided and var.data.numel() >= MIN_ELEMENTS


class _Widening:
    """The nodes that make weights out of small ones, and the products and lookups that read those weights."""

    def __init__(self, graph: AtenGraph) -> None:
        makers: dict[Var, Node] = {}
        self.from_small: set[Var] = set()
        self.readers: set[Node] = set()
        pending: list[Var] = []
        for node in graph.nodes:
            self.from_small.update(filter(_is_small, node.inputs))
            fixed = all(var.data is not None or var in makers for var in node.inputs)
            if fixed and is_computable(node) and not symbols_in((node.args, node.results)):
                makers |= dict.fromkeys(node.outputs, node)
                self.from_small.update(() if self.from_small.isdisjoint(node.inputs) else node.outputs)
            elif not node.refusal and calls(node, *_PRODUCTS, *_LOOKUPS):
                operands = node.inputs[:1] if calls(node, *_LOOKUPS) else node.inputs
                usable = (var for var in operands if var.dtype.is_floating_point or var.dtype in _BYTES)
                weights = [var for var in usable if var in self.from_small]
                self.readers.update([node] if weights else [])
                pending += weights
        self.nodes: set[Node] = set()
        for var in pending:
            if var in makers and makers[var] not in self.nodes:
                self.nodes.add(makers[var])
                pending += makers[var].inputs


def widens_weights(graph: AtenGraph) -> Callable[[Node], bool]:
    """Tells the nodes that folding must leave. A view of FP8 is folded, as no layer carries that type."""
    widening = _Widening(graph)
    kept = {var for node in widening.nodes for var in node.outputs if var in widening.from_small and not _is_fp8(var)}
    return lambda node: not kept.isdisjoint(node.outputs)


def _stored(var: Var, origin: Origin) -> Node:
    assert var.data is not None
    if not _is_fp8(var):
        return Node(Fused.STORED, (var, None), (Var(var.dtype, var.shape),), origin)
    meanings = torch.arange(256, dtype=torch.uint8, device="cpu").view(var.dtype).float()
    args = Var.constant(var.data.view(torch.uint8)), Var.constant(meanings)
    return Node(Fused.STORED, args, (Var(torch.float32, var.shape),), origin)


def store_small(graph: AtenGraph) -> AtenGraph:
    widening = _Widening(graph)
    if not widening.readers or not prefers("quantised weights stay small"):
        return graph
    stored: dict[Var, Var] = {}

    def rewrite(node: Node) -> list[Node]:
        if node not in widening.nodes and node not in widening.readers:
            return [node]
        held = [var for var in node.inputs if _is_small(var)]
        if not held and all(var.data is not None for var in node.inputs):
            held = node.inputs[:1]  # It spreads scales over a whole weight, or it would have been folded.
        held = [var for var in dict.fromkeys(held) if calls(node, *_CASTS) or not _is_fp8(var)]
        added = {var: _stored(var, node.origin) for var in held if var not in stored}
        stored.update({var: made.outputs[0] for var, made in added.items()})
        return [*added.values(), node.with_args(lambda x: stored[x] if isinstance(x, Var) and x in held else x)]

    return replace(graph, nodes=tuple(new for node in graph.nodes for new in rewrite(node)))


def _unscaled(matcher: Matcher, product: Node) -> bool:
    """Whether a product's weight is the integers themselves, or FP8's, with no scale."""
    if not calls(product, *_MATRICES) or not product.outputs[0].dtype.is_floating_point:
        return False
    return _is_small(matcher.back(product.args[1], _CASTS + _MOVES, lambda node: True)[0])


def _scaled_first(matcher: Matcher, node: Node) -> list[Node] | None:
    made, scales = node.args if matcher.maker(node.args[0]) else reversed(node.args)
    product = matcher.maker(made, *_MATRICES, alone=True)
    if not product or not _unscaled(matcher, product) or any(product.args[2:]) or product.args[1].rank != 2:
        return None
    x, weight, result = *product.args[:2], node.outputs[0]
    if (made.dtype, made.shape) != (result.dtype, result.shape):
        return None
    if isinstance(scales, Var):
        if scales.data is None or math.prod(scales.shape[:-1]) != 1:
            return None
        scales = Var.constant(scales.data.reshape((-1, 1) if calls(product, aten.linear) else (1, -1)).to(made.dtype))
    elif symbols_in(scales):
        return None
    scaled = Node.call(aten.mul.Tensor, weight, scales, result=Var(weight.dtype, weight.shape), origin=node.origin)
    return [scaled, replace(product, args=(x, *scaled.results, *product.args[2:]), results=node.results)]


def scale_before_products(graph: AtenGraph) -> tuple[AtenGraph, Callable[[Node], bool]]:
    """Sums of unscaled integers overflow a half type. Also tells the products for which that is still a danger.

    linear(x, steps.float()) * scales    ->    linear(x, steps.float() * scales[:, None])
    """
    graph = replace_matches(graph, (aten.mul.Tensor,), _scaled_first)
    matcher = Matcher(graph)
    left = {node.outputs[0] for node in graph.nodes if _unscaled(matcher, node)}
    return graph, lambda node: not left.isdisjoint(node.outputs)
