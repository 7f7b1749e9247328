"""Runs a linear layer in int8 if the model rounds both its operands to that, around zero.

linear(dequantize(quantize(x)), dequantize(w))    ->    one node
"""

from dataclasses import dataclass
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var, run_op
from stretto.graph.fused import Fused
from stretto.graph.patterns import Matcher, replace_matches
from stretto.graph.rewrites import prefers

aten = torch.ops.aten
_FAKE = ("aten.fake_quantize_per_tensor_affine.", "aten.fake_quantize_per_channel_affine.")
_REAL = ("quantized_decomposed.dequantize_per_tensor.", "quantized_decomposed.dequantize_per_channel.")
_CPU = torch.device("cpu")


def rounds(node: Node) -> bool:
    """Whether `node` gives floats on a grid. Folding it would lose the grid's step."""
    return str(node.op).startswith(_FAKE + _REAL)


@dataclass(frozen=True)
class _Grid:
    node: Node
    scales: torch.Tensor


def _data(operand: Any) -> torch.Tensor | None:
    if isinstance(operand, Var):
        return None if operand.data is None else operand.data.cpu()
    return torch.tensor(operand or 0, device="cpu")


def _grid(matcher: Matcher, var: Var) -> _Grid | None:
    """The int8 grid around zero that `var` lies on, with one step or one for each row."""
    node = matcher.maker(var)
    if node and node.op is aten._to_copy.default and node.args[0].dtype == torch.float32:
        node = matcher.maker(node.args[0])
    if not node or not rounds(node):
        return None
    named, scales, zeros = node.named_args, _data(node.args[1]), _data(node.args[2])
    if scales is None or zeros is None or zeros.any() or named.get("axis", 0) or named["quant_max"] != 127:
        return None
    return _Grid(node, scales.float().flatten()) if named["quant_min"] in (-128, -127) else None


def _int8_linear(matcher: Matcher, node: Node) -> list[Node] | None:
    x, weight, bias = node.args
    inputs, weights = _grid(matcher, x), _grid(matcher, weight)
    if not inputs or not weights or len(inputs.scales) > 1 or x.rank < 2 or weight.rank != 2:
        return None
    if any(size % 16 for size in weight.shape) or any(var.data is None for var in weights.node.inputs):
        return None
    if node.results[0].dtype == torch.bfloat16 or not prefers("quantised linear layers in int8"):
        return None
    operands = tuple(_data(arg) if isinstance(arg, Var) else arg for arg in weights.node.args)
    steps = (run_op(weights.node.op, operands, _CPU)[0].float() / weights.scales[:, None]).round()
    constants = Var.constant(steps.to(x.dtype)), Var.constant(weights.scales)
    return [Node(Fused.INT8_LINEAR, (x, float(inputs.scales), *constants, bias), node.results, node.origin)]


def recognize_int8(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, (aten.linear.default,), _int8_linear)
