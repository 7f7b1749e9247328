"""Folds a frozen batch norm into the convolution before it, in float32.

batch_norm(conv(x, w, b), ...)    ->    conv(x, w * scale, b * scale + shift)
"""

from dataclasses import replace

import torch

from stretto.aten.graph import AtenGraph, Node, Var

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


def fold_batch_norms(graph: AtenGraph) -> AtenGraph:
    uses = graph.uses()
    convolutions: dict[Var, Node] = {}

    def fold(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if getattr(node.op, "overloadpacket", None) in _CONVOLUTIONS and not node.refusal:
            convolutions[node.results[0]] = node
        conv = convolutions.get(node.args[0]) if node.op in _NORMS and not node.refusal else None
        if (
            conv is None
            or uses[node.args[0]] > 1
            or node.named_args.get("training")
            or any(uses[v] for v in node.outputs[1:])
        ):
            return [node]
        x, weight, bias, *geometry = conv.args
        parameters = [weight, bias, *node.args[1:5]]
        if x.rank != weight.rank or any(var is not None and var.data is None for var in parameters):
            return [node]
        kernel, offset, gain, shift, mean, variance = (
            default if var is None else var.data.float().cpu()
            for var, default in zip(parameters, (0, 0, 1, 0, 0, 1), strict=True)
        )
        scale = gain * torch.rsqrt(variance + node.named_args["eps"])
        wide = (kernel * scale.reshape(-1, *[1] * (weight.rank - 1)), (offset - mean) * scale + shift)
        folded = [data.to(weight.dtype) for data in wide]
        if not all(data.isfinite().all() for data in folded):
            return [node]
        return [replace(conv, args=(x, *map(Var.constant, folded), *geometry), results=node.results[:1])]

    return graph.rewritten(fold)
