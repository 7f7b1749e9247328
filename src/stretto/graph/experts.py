"""The op that stands for a mixture of experts, and its definition in PyTorch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}


class Gate(NamedTuple):
    """What an expert does between its two products: `activation(min(g, limit)) * (clamp(u, -limit, limit) + shift)`."""

    activation: str
    """One of `_ACTIVATIONS`, or "silu", which is `g * sigmoid(slope * g)`."""
    layout: str
    """Where `g` and `u` are among the first product's columns: "halves", "interleaved", or "plain" for no `u`."""
    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.layout == "plain":
            return self._activated(x)
        g, u = x.chunk(2, -1) if self.layout == "halves" else (x[:, ::2], x[:, 1::2])
        return self._activated(g) * (u.clamp(-self.limit, self.limit) + self.shift)

    def _activated(self, g: Tensor) -> Tensor:
        g = g.clamp(max=self.limit)
        return g * (self.slope * g).sigmoid() if self.activation == "silu" else _ACTIVATIONS[self.activation](g)


def _product(x: Tensor, weights: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    return F.linear(x.float(), weights[expert].float(), None if biases is None else biases[expert].float())


def experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    choices: Tensor,
    shares: Tensor,
    *gate: str | float,
) -> Tensor:
    """For each token, the sum of its chosen experts' results, each times its share. Sums are in float32.

    `x` is [..., width], and `choices` and `shares` are [..., chosen]. The weights are [experts, outputs, inputs].
    A choice that names no expert adds nothing.
    """
    between = Gate(*gate)  # type: ignore[arg-type]
    rows, choices, shares = (tensor.flatten(0, -2) for tensor in (x, choices, shares))
    results = rows.new_zeros((*choices.shape, down.shape[1]), dtype=torch.float32)
    for expert in range(len(up)):
        token, place = torch.where(choices == expert)
        if len(token):
            hidden = between(_product(rows[token], up, up_bias, expert)).to(x.dtype)
            result = _product(hidden, down, down_bias, expert).to(x.dtype)
            results[token, place] = result.float() * shares[token, place, None].float()
    return results.sum(1).to(x.dtype).reshape(*x.shape[:-1], down.shape[1])


_LIBRARY = torch.library.Library("stretto", "FRAGMENT")
_LIBRARY.define(
    "experts(Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, Tensor choices, Tensor shares, "
    "str activation, str layout, float slope, float limit, float shift) -> Tensor"
)
_LIBRARY.impl("experts", experts, "CompositeExplicitAutograd")
_LIBRARY.impl("experts", lambda x, up, down, *_: x.new_empty(*x.shape[:-1], down.shape[1]), "Meta")
EXPERTS = torch.ops.stretto.experts.default
