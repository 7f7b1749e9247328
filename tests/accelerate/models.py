"""Small models that behave as real applications do."""

from dataclasses import dataclass

import torch
from torch import nn

import stretto

CLOSE = {"rtol": 1e-2, "atol": 1e-2} if torch.cuda.is_available() else {"rtol": 1e-4, "atol": 1e-5}


@dataclass
class Scores:
    logits: torch.Tensor
    hidden: torch.Tensor | None = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)
        self.register_buffer("shift", torch.zeros(2))
        self.options = {"scale": 1.0}
        self.eval()

    def forward(self, x, hidden=False):
        inner = self.first(x).tanh()
        return Scores(self.last(inner) * self.options["scale"] + self.shift, inner if hidden else None)


class Branching(Net):
    def forward(self, x):
        inner = self.first(x)
        return Scores(self.last(inner if inner.sum() > 0 else -inner))


def by_hand(model, x):
    """What `Net` gives, with no module called."""
    inner = nn.functional.linear(x, model.first.weight, model.first.bias).tanh()
    return nn.functional.linear(inner, model.last.weight, model.last.bias) * model.options["scale"] + model.shift


def check(model, batch=3):
    x = torch.randn(batch, 4).to(model.first.weight)
    torch.testing.assert_close(model(x).logits, by_hand(model, x), **CLOSE)


def accelerated(model=None, batches=(3,), **options):
    model = model or Net()
    stretto.accelerate(model, lambda: [model(torch.ones(batch, 4)) for batch in batches], **options)
    return model, stretto.acceleration(model)


def counts(state):
    return state.compiled_calls, state.eager_calls


def compiled_parts(state):
    return {part.name for part in state.parts if part.compiled_calls}
