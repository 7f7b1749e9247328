"""Recognises what an expert does between its two products."""

import math
from typing import Any

import torch

from stretto.graph.aten import Var
from stretto.graph.experts import Gate
from stretto.graph.patterns import Matcher, calls

aten = torch.ops.aten


def _with_number(matcher: Matcher, var: Var, op: Any, default: float) -> tuple[Var, float]:
    """`var` as a sum or a product of a tensor and a number, which is `default` if it is not written so."""
    node = matcher.maker(var, op)
    if node and isinstance(node.args[1], int | float) and node.args[2:] in ((), (1,)):
        return node.args[0], float(node.args[1])
    return var, default


def _unclamped(matcher: Matcher, var: Var) -> tuple[Var, tuple[float, float]]:
    node = matcher.maker(var, aten.clamp.default)
    if not node or not all(isinstance(end, int | float | None) for end in node.args[1:]):
        return var, (-math.inf, math.inf)
    x, low, high = node.args
    return x, (-math.inf if low is None else float(low), math.inf if high is None else float(high))


def _activation(matcher: Matcher, var: Var) -> tuple[Var, str, float] | None:
    """Its operand, its name and its slope."""
    if not (node := matcher.maker(var)):
        return None
    if calls(node, aten.silu, aten.relu):
        return node.args[0], "silu" if calls(node, aten.silu) else "relu", 1.0
    if node.op is aten.gelu.default:
        return node.args[0], "gelu" if node.args[1] == "none" else "gelu_tanh", 1.0
    if node.op is aten.square.default or (node.op is aten.pow.Tensor_Scalar and node.args[1] == 2):
        relu = matcher.maker(node.args[0], aten.relu)
        return (relu.args[0], "relu_squared", 1.0) if relu else None
    for x, curve in (node.args, node.args[::-1]) if node.op is aten.mul.Tensor else ():
        if sigmoid := matcher.maker(curve, aten.sigmoid):
            scaled, slope = _with_number(matcher, sigmoid.args[0], aten.mul.Tensor, 1.0)
            if scaled is x:
                return x, "silu", slope
    return None


def _columns(matcher: Matcher, var: Var) -> tuple[Var, range] | None:
    """The matrix of which `var` is some columns, and which those are."""
    node = matcher.maker(var, aten.slice.Tensor, aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
    if not node or var.rank != 2 or node.named_args["dim"] not in (1, -1):
        return None
    whole = node.args[0]
    if not isinstance(whole.shape[1], int) or not all(isinstance(part.shape[1], int) for part in node.outputs):
        return None
    if node.op is aten.slice.Tensor:
        fixed = all(isinstance(end, int | None) for end in node.args[2:])
        return (whole, range(whole.shape[1])[slice(*node.args[2:])]) if fixed else None
    start = sum(part.shape[1] for part in node.results[: node.results.index(var)])
    return whole, range(start, start + node.results[node.results.index(var)].shape[1])


def gate_of(matcher: Matcher, var: Var) -> tuple[Var, Gate] | None:
    """The gate that makes `var`, and its operand."""
    if found := _activation(matcher, var):
        return found[0], Gate(found[1], "plain", found[2])
    node = matcher.maker(var, aten.mul.Tensor)
    for curve, linear in (node.args, node.args[::-1]) if node else ():
        if not (found := _activation(matcher, curve)):
            continue
        linear, shift = _with_number(matcher, linear, aten.add.Tensor, 0.0)  # noqa: PLW2901
        (g, (low, limit)), (u, limits) = _unclamped(matcher, found[0]), _unclamped(matcher, linear)
        first, second = _columns(matcher, g), _columns(matcher, u)
        if not first or not second or first[0] is not second[0] or (low, *limits) != (-math.inf, -limit, limit):
            continue
        half = len(first[1])
        layouts = {
            (range(half), range(half, 2 * half)): "halves",
            (range(0, 2 * half, 2), range(1, 2 * half, 2)): "interleaved",
        }
        if first[0].shape[1] == 2 * half and (layout := layouts.get((first[1], second[1]))):
            return first[0], Gate(found[1], layout, found[2], limit, shift)
    return None
