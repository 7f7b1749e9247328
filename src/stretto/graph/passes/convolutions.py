"""Folds into a convolution whatever is linear around it, in float64.

batch_norm(conv(x, w, b)) * gain + shift              ->    conv(x, w', b')
conv(x, w3x3) + conv(x, w1x1) + batch_norm(x)         ->    conv(x, w3x3', b')
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.patterns import calls

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)


@dataclass(frozen=True)
class _Linear:
    """A function of `x`: a convolution with the geometry of `conv`, or without one, a factor for each channel."""

    x: Var
    kernel: torch.Tensor
    bias: torch.Tensor
    conv: Node | None = None

    def then(self, scale: torch.Tensor, shift: torch.Tensor) -> "_Linear":
        kernel = self.kernel.cpu() * scale.reshape(-1, *[1] * (self.kernel.ndim - 1))
        return replace(self, kernel=kernel, bias=self.bias * scale + shift)

    def with_bias_in(self, dtype: torch.dtype) -> "_Linear":
        """Each channel scaled by less than one rounding, so that its bias needs none in `dtype`.

        A folded bias mostly cancels the sum that it is added to, and rounding it doubles ResNet-50's error.
        """
        if dtype.itemsize > 2:
            return self
        ratio = self.bias.to(dtype) / self.bias
        return self.then(ratio.where((ratio - 1).abs() <= torch.finfo(dtype).eps, 1), _wide(None, 0))

    def centred(self) -> tuple[Any, ...] | None:
        """The stride and groups, if each window has its output's pixel in the middle."""
        assert self.conv
        *geometry, groups = self.conv.args[3:]
        if isinstance(geometry[1], str):
            return None
        stride, padding, dilation = (list(given) * (self.kernel.ndim - 2) for given in geometry)
        fits = all(size == 2 * padding[i] + 1 and dilation[i] == 1 for i, size in enumerate(self.kernel.shape[2:]))
        return (stride[: self.kernel.ndim - 2], groups) if fits else None


def _sum(a: _Linear, b: _Linear) -> _Linear | None:
    a, b = sorted((a, b), key=lambda form: (form.conv is None, -form.kernel.numel()))
    if a.x is not b.x or a.conv is None or (geometry := a.centred()) is None:
        return None
    kernel, (outputs, inputs, *window) = b.kernel.cpu().double(), a.kernel.shape
    if b.conv is None and set(geometry[0]) == {1} and outputs == a.x.shape[1]:
        diagonal = torch.eye(inputs, device="cpu").repeat(outputs // inputs, 1)
        kernel = (diagonal * kernel[:, None]).reshape(outputs, inputs, *[1] * len(window))
    elif b.conv is None or b.centred() != geometry or kernel.shape[:2] != (outputs, inputs):
        return None
    margins = [(whole - own) // 2 for whole, own in zip(window, kernel.shape[2:], strict=True)]
    if min(margins) < 0:
        return None
    padded = F.pad(kernel, [margin for margin in reversed(margins) for _ in range(2)])
    return replace(a, kernel=a.kernel.cpu() + padded, bias=a.bias + b.bias)


def _wide(var: Var | None, default: float) -> torch.Tensor:
    if var is None or var.data is None:
        return torch.tensor([default], dtype=torch.float64, device="cpu")
    return var.data.cpu().double()


def _per_channel(operand: Any, result: Var) -> torch.Tensor | None:
    if not isinstance(operand, Var):
        return _wide(None, operand) if isinstance(operand, int | float) else None
    shape = (1,) * (result.rank - operand.rank) + operand.shape
    return _wide(operand, 0).flatten() if operand.data is not None and math.prod(shape) == shape[1] else None


class _Folding:
    def __init__(self, graph: AtenGraph, narrowed: Callable[[Node], torch.dtype | None]) -> None:
        self.uses, self.narrowed = graph.uses(), narrowed
        self.forms: dict[Var, _Linear] = {}

    def taken(self, operand: Any, like: Var) -> _Linear | None:
        """The form of an operand that has no other reader."""
        alike = isinstance(operand, Var) and (operand.dtype, operand.shape) == (like.dtype, like.shape)
        return self.forms.get(operand) if alike else None

    def form(self, node: Node) -> _Linear | None:
        if calls(node, *_CONVOLUTIONS):
            x, weight, bias = node.args[:3]
            if (
                x.rank != weight.rank
                or any(var.data is None for var in node.inputs[1:])
                or not x.dtype.is_floating_point
            ):
                return None
            return _Linear(x, weight.data, _wide(bias, 0).expand(weight.shape[0]), node)
        if node.op in _NORMS:
            x, gain, shift, mean, variance = node.args[:5]
            frozen = not node.named_args.get("training") and all(var.data is not None for var in node.inputs[1:])
            if not frozen or any(self.uses[var] for var in node.outputs[1:]):
                return None
            scale = _wide(gain, 1) * torch.rsqrt(_wide(variance, 1) + node.named_args["eps"])
            before = self.taken(x, node.results[0]) or _Linear(x, torch.ones_like(scale), torch.zeros_like(scale))
            return before.then(scale, _wide(shift, 0) - _wide(mean, 0) * scale)
        if node.op not in (aten.add.Tensor, aten.mul.Tensor) or node.args[2:] not in ((), (1,)):
            return None
        result, adds = node.results[0], node.op is aten.add.Tensor
        a, b = (self.taken(operand, result) for operand in node.args[:2])
        if a and b:
            return _sum(a, b) if adds else None
        if (form := a or b) is None or (constant := _per_channel(node.args[1 if a else 0], result)) is None:
            return None
        return form.then(_wide(None, 1), constant) if adds else form.then(constant, _wide(None, 0))

    def fold(self, node: Node, renamed: dict[Var, Var]) -> list[Node]:
        form = None if node.refusal else self.form(node)
        for var in node.inputs:
            self.forms.pop(var, None)
        if form is None:
            return [node]
        if form.conv and form.conv is not node:
            final = form.with_bias_in((form.x.dtype == torch.float32 and self.narrowed(form.conv)) or form.x.dtype)
            folded = [data.to(form.x.dtype) for data in (final.kernel, final.bias)]
            if not all(data.isfinite().all() for data in folded):
                return [node]
            node = replace(
                form.conv, args=(form.x, *map(Var.constant, folded), *form.conv.args[3:]), results=node.results[:1]
            )
        if self.uses[node.results[0]] == 1:
            self.forms[node.results[0]] = form
        return [node]


def fold_into_convolutions(graph: AtenGraph, narrowed: Callable[[Node], torch.dtype | None]) -> AtenGraph:
    """`narrowed` gives the half type that a float32 convolution will run in, if any."""
    return graph.rewritten(_Folding(graph, narrowed).fold)
