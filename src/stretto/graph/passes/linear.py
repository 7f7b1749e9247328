"""Reads a flattened `addmm` as the linear layer that it is, so that later passes know one form.

addmm(b, x.view(-1, c), w).view(batch, n, d)    ->    linear(x, w.t(), b)
"""

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.patterns import Matcher, replace_matches

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten.reshape.default)


def _linear(matcher: Matcher, node: Node) -> list[Node] | None:
    if not (product := matcher.maker(node.args[0], aten.addmm.default, alone=True)):
        return None
    bias, rows, weight, *factors = product.args
    if not (flatten := matcher.maker(rows, *_RESHAPES)) or weight.data is None or factors != [1, 1]:
        return None
    x, result = flatten.args[0], node.results[0]
    if (x.shape[-1], *bias.shape) != weight.shape or result.shape != (*x.shape[:-1], *bias.shape):
        return None
    transposed = Var.constant(weight.data.t())
    return [Node.call(aten.linear.default, x, transposed, bias, result=result, origin=product.origin)]


def recognize_linears(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, _RESHAPES, _linear)
