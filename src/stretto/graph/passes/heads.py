"""Finds a model's head: the small last layers that work on one pooled row for each sample.

Their sums are long, and a pooled row differs little between inputs, so in float16 they add more error than all the
layers before them (`HALF_SUMS`). In float32 they cost next to nothing.
"""

import math

import torch

from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.patterns import calls
from stretto.graph.sizes import Size

aten = torch.ops.aten
_CONVOLUTIONS = (aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d)
_MATRICES = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.scaled_dot_product_attention)
MAX_WEIGHTS = 4 << 20
"""A larger head, such as a language model's, takes as long as reading its weights does."""
MIN_POOLED = 4
"""Some earlier layer must have this many rows for each of the head's."""


def _rows(node: Node) -> Size:
    shape = node.outputs[0].shape
    return math.prod((*shape[:1], *shape[2:]) if calls(node, *_CONVOLUTIONS) else shape[:-1])


def head_of(graph: AtenGraph) -> set[Var]:
    """The results of the head's products."""
    rows = {node: _rows(node) for node in graph.nodes if calls(node, *_CONVOLUTIONS, *_MATRICES)}
    batches = {var.shape[0] for var in graph.inputs if var and var.rank}
    most = max(map(sizes.tuned, rows.values()), default=0)
    before_body, head, weights = set[Var](), set[Var](), 0
    for node in reversed(graph.nodes):
        in_body = not before_body.isdisjoint(node.outputs)
        if not in_body and node in rows:
            held = sum(var.data.numel() for var in node.inputs if var.data is not None)
            pooled = rows[node] in batches and sizes.tuned(rows[node]) * MIN_POOLED <= most
            in_body = not (pooled and held and weights + held <= MAX_WEIGHTS)
            if not in_body:
                head.update(node.outputs)
                weights += held
        if in_body:
            before_body.update(node.inputs)
    return head
