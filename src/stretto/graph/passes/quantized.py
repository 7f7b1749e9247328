"""Reads the quantised linear layers that a model holds.

One runs in int8 if the model rounds both its operands to that, around zero. PyTorch's kernels for packed weights
become the plain ops that they stand for.

linear(dequantize(quantize(x)), dequantize(w))    ->    one node
_weight_int8pack_mm(x, steps, scales)             ->    linear(x, steps * scales[:, None])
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
_INT4_PRODUCTS = (aten._weight_int4pack_mm.default, aten._weight_int4pack_mm_for_cpu.default)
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


def _int4_steps(node: Node) -> torch.Tensor | None:
    """Their order in memory depends on the processor that packed them. The kernel tells it, given unit vectors."""
    x, packed, group, factors = node.args
    device = torch.device("cuda" if node.op is _INT4_PRODUCTS[0] else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        return None
    plain = torch.tensor([1, 0], dtype=x.dtype, device=device).expand(factors.shape).contiguous()
    units = torch.eye(x.shape[1], dtype=x.dtype, device=device)
    steps: torch.Tensor = node.op(units, packed.data.to(device), group, plain)
    return steps.t().to("cpu", torch.int8, memory_format=torch.contiguous_format)


def _opened(matcher: Matcher, node: Node) -> list[Node] | None:
    x, *parameters = node.inputs
    nodes: list[Node] = []

    def then(op: Any, *args: Any, shape: Any = None) -> Var:
        result = Var(torch.float32, shape or args[0].shape)
        nodes.append(Node.call(op, *args, result=result, origin=node.origin))
        return result

    if len(data := [var.data for var in parameters if var.data is not None]) < 2:
        return None
    if node.op not in _INT4_PRODUCTS:
        weight = then(aten.mul.Tensor, parameters[0], Var.constant(data[1].float()[:, None]))
    elif (steps := _int4_steps(node)) is not None:
        scales, zeros = map(Var.constant, data[1].float().permute(2, 1, 0)[..., None])
        groups = then(aten.mul.Tensor, Var.constant(steps.unflatten(1, (-1, node.args[2]))), scales)
        weight = then(aten.reshape.default, then(aten.add.Tensor, groups, zeros), [*steps.shape], shape=(*steps.shape,))
    else:
        return None
    rounded = Var(x.dtype, weight.shape)
    nodes.append(Node.call(aten._to_copy.default, weight, dtype=x.dtype, result=rounded, origin=node.origin))
    return [*nodes, Node(aten.linear.default, (x, rounded, None), node.results, node.origin)]


def open_packed_products(graph: AtenGraph) -> AtenGraph:
    return replace_matches(graph, (*_INT4_PRODUCTS, aten._weight_int8pack_mm.default), _opened)
