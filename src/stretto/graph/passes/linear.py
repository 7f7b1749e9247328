"""Reads a flattened `addmm` as the linear layer that it is, so that later passes know one form.

addmm(b, x.view(-1, c), w).view(batch, n, d)    ->    linear(x, w.t(), b)
"""

import torch

from stretto.graph.aten import AtenGraph, Node, Var

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)


def recognize_linears(graph: AtenGraph) -> AtenGraph:
    makers, uses = graph.makers(), graph.uses()

    def recognize(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        product = makers.get(node.args[0]) if node.op in _RESHAPES and not node.refusal else None
        if not product or product.op is not aten.addmm.default or uses[node.args[0]] > 1:
            return [node]
        bias, rows, weight, *factors = product.args
        flatten = makers.get(rows)
        if not flatten or flatten.op not in _RESHAPES or weight.data is None or factors != [1, 1]:
            return [node]
        x, result = flatten.args[0], node.results[0]
        if (x.shape[-1], *bias.shape) != weight.shape or result.shape != (*x.shape[:-1], *bias.shape):
            return [node]
        transposed = Var.constant(weight.data.t())
        return [Node.call(aten.linear.default, x, transposed, bias, result=result, origin=product.origin)]

    return graph.rewritten(recognize)
