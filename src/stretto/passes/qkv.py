"""Makes attention's three inputs with one product and one transpose, rather than three of each.

attention(heads(linear(x, wq)), heads(linear(x, wk)), heads(linear(x, wv)))
    ->    attention(*linear(x, cat(wq, wk, wv)).view(b, n, 3, h, d).permute(2, 0, 3, 1, 4))
"""

from dataclasses import replace

import torch

from stretto.aten.graph import AtenGraph, Node, Var

aten = torch.ops.aten
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default)


def pack_projections(graph: AtenGraph) -> AtenGraph:
    makers = {var: node for node in graph.nodes if not node.refusal for var in node.outputs}
    uses = graph.uses()

    def before_heads(heads: Var) -> Var | None:
        """The [batch, length, heads * size] tensor that `heads` is a view of, for no other reader."""
        transpose = makers.get(heads)
        if not transpose or transpose.op is not aten.transpose.int or {d % 4 for d in transpose.args[1:]} != {1, 2}:
            return None
        view = makers.get(transpose.args[0])
        if not view or view.op not in (aten.view.default, aten.reshape.default):
            return None
        flat: Var = view.args[0]
        alone = all(uses[var] == 1 for var in (heads, transpose.args[0], flat))
        return (
            flat if alone and flat.shape == (heads.shape[0], heads.shape[2], heads.shape[1] * heads.shape[3]) else None
        )

    def joined(parts: list[Var]) -> tuple[Var, list[Node]] | None:
        """The parts side by side, and the nodes that make that."""
        first, *_ = nodes = [makers.get(part) for part in parts]
        if first and first.op in _SPLITS and first.outputs == parts and first.args[2] in (2, -1):
            return first.args[0], []
        if not first or not all(n and n.op is aten.linear.default and n.args[0] is first.args[0] for n in nodes):
            return None
        weights, biases = ([n.args[index] for n in nodes if n] for index in (1, 2))
        if any(var is None or var.data is None for var in weights + biases * any(biases)):
            return None
        weight, bias = (group[0] and Var.constant(torch.cat([v.data for v in group])) for group in (weights, biases))
        packed = Var(parts[0].dtype, (*parts[0].shape[:2], 3 * parts[0].shape[2]))
        return packed, [replace(first, args=(first.args[0], weight, bias), results=(packed,))]

    def pack(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if node.op is not aten.scaled_dot_product_attention.default or node.refusal:
            return [node]
        q = node.args[0]
        parts = [before_heads(x) for x in node.args[:3] if x.rank == 4 and x.shape == q.shape]
        found = len(parts) == 3 and all(parts) and joined([part for part in parts if part])
        if not found:
            return [node]
        packed, nodes = found
        batch, heads, length, size = q.shape
        viewed, stacked = Var(q.dtype, (batch, length, 3, heads, size)), Var(q.dtype, (3, *q.shape))
        split = tuple(Var(q.dtype, q.shape) for _ in range(3))
        return [
            *nodes,
            Node.call(aten.view.default, packed, list(viewed.shape), result=viewed, origin=node.origin),
            Node.call(aten.permute.default, viewed, [2, 0, 3, 1, 4], result=stacked, origin=node.origin),
            Node(aten.unbind.int, (stacked, 0), split, node.origin),
            replace(node, args=(*split, *node.args[3:])),
        ]

    return graph.rewritten(pack)
