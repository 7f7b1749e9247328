"""Small models that between them use every part of the file format."""

import dataclasses
from typing import NamedTuple

import torch
from torch import nn

import stretto


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extremes: Pair
    extras: dict


class Everything(nn.Module):
    """Dynamic sizes, a size that the data decides, a fallback, a buffer that calls update, nested results.

    The kept files hold this model, so it must never change.
    """

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.linear.weight.data = torch.arange(-6.0, 6.0).reshape(3, 4) / 8
        self.linear.bias.data = torch.tensor([0.5, -0.25, 0.0])
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("edges", torch.tensor([-1.0, 0.0, 1.0], dtype=torch.float64))
        self.eval()

    def forward(self, x, more, *, gain=2.0, floor=float("-inf")):
        self.calls += 1
        scores = (self.linear(x).relu() * gain + more["shift"] + self.calls).clamp(min=floor)
        extras = {
            "positive": (x > 0).nonzero(),
            "wide": x[:, :3].double() * self.edges,
            "rows": x.shape[0] * 2,
            "label": ["text", None],
        }
        return Result(scores, Pair(scores.amin(1), scores.amax(1)), extras)


def call(batch):
    """Eighths are exact in TF32, so the results are the same on a GPU."""
    return torch.randint(-16, 16, (batch, 4)) / 8, {"shift": torch.randint(-16, 16, (batch, 1)) / 8}


def compile_everything(**options):
    return stretto.compile(Everything(), call(2), shapes=["n=1..8,4", "n,1"], in_pytorch="aten.nonzero", **options)


def flat(result):
    """The same for a `Result` and for its stand-in."""
    return result.scores, result.extremes.low, result.extremes.high, dict(result.extras)


class Scorer(nn.Module):
    """Rows that do not affect each other, and a branch on the data. Kept files hold it, so it must never change."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(-6.0, 6.0).reshape(4, 3) / 8)
        self.register_buffer("sign", torch.ones(()))
        self.eval()

    def forward(self, x):
        return {"scores": torch.cond(self.sign > 0, torch.relu, torch.neg, (x @ self.weight,))}
