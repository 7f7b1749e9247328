"""Whatever the kernels claim of a random convolutional network, they compute as closely as the evaluator does."""

import random

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto.compiled import runner_of
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.convolutions import claims
from stretto.targets.tensorrt import reference
from tests.kernels.stacks import run_parts


def convolution(x, draw):
    channels = x.shape[1]
    groups = draw.choice([1, 1, channels, *(n for n in (2, 4) if channels % n == 0)])
    outputs = groups * draw.choice([1, 1, 2]) if groups == channels > 1 else groups * draw.choice([1, 3, 8, 12, 16])
    window, gaps = (draw.choice([1, 1, 2, 3, 5]), draw.choice([1, 3, 3])), draw.choice([1, 1, 2, 4])
    weight = torch.randn(outputs, channels // groups, *window)
    weight, bias = (weight / weight[0].numel() ** 0.5).half(), draw.choice([None, torch.randn(outputs).half()])
    geometry = draw.choice([1, 1, 2, (1, 3)]), tuple(gaps * (size // 2) for size in window), gaps, groups
    return lambda x: F.conv2d(x, weight.to(x), bias if bias is None else bias.to(x), *geometry)


def other(x, draw):
    a, b, axis = draw.randrange(3), draw.randrange(3), draw.randrange(4)
    scale = torch.randn([draw.choice([1, size]) for size in x.shape]).half()
    return draw.choice(
        [
            F.relu,
            F.hardswish,
            F.silu,
            lambda x: x * scale,
            lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
            lambda x: F.pad(x, (a, b, b, 1), value=0.5),
            lambda x: F.max_pool2d(x, 3, 1 + a, 1),
            lambda x: F.max_pool2d(x, 5, 1, 2),
            lambda x: F.avg_pool2d(x, 2 + a, 1 + b, 1, count_include_pad=bool(a)),
            lambda x: F.interpolate(x, scale_factor=2),
            lambda x: F.pixel_shuffle(x, 2),
            lambda x: F.pixel_unshuffle(x, 2),
            lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
            lambda x: x.transpose(axis, (axis + 1 + a) % 4),
            lambda x: x.flatten(2).unsqueeze(2 + a % 2),
            lambda x: x.narrow(axis, x.shape[axis] // 2, (x.shape[axis] + 1) // 2),
            lambda x: x[:, :, a::2, ::3],
            lambda x: torch.cat([x, x.tanh()], axis),
            lambda x: x.roll(1, axis),
        ]
    )


class RandomNetwork(torch.nn.Module):
    """Each step reads one of the latest tensors, and may add or join an earlier one."""

    def __init__(self, seed):
        super().__init__()
        draw, self.steps = random.Random(seed), []
        torch.manual_seed(seed)
        self.example = torch.randn(*map(draw.choice, ([1, 2, 3], [1, 3, 8, 16], [1, 4, 7, 8], [1, 6, 9, 12]))).half()
        values = [self.example]
        while len(self.steps) < 9:
            source, before = draw.choice([-1, -1, -1, -2]) % len(values), draw.randrange(len(values))
            function = (convolution if draw.random() < 0.45 or not self.steps else other)(values[source], draw)
            join = draw.choice([lambda x, y: x, torch.add, lambda x, y: torch.cat([x, y], 1)])
            try:
                result = join(function(values[source]), values[before])
            except RuntimeError:
                continue
            if 0 < result.numel() < 10_000:
                values.append(result)
                self.steps.append((function, source, join, before))
        self.also = draw.randrange(1, len(values) - 1)
        self.eval()

    def forward(self, x):
        values = [x]
        for function, source, join, before in self.steps:
            values.append(join(function(values[source]), values[before]))
        return values[-1], values[self.also]


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))])
def test_a_random_network(seed, monkeypatch):
    for limit in ("MIN_WEIGHTS", "MIN_CONVOLUTIONS", "MIN_SHARE"):
        monkeypatch.setattr(claims, limit, 0)
    model = RandomNetwork(seed)
    (step,) = runner_of(stretto.compile(model, (model.example,), kernels=False)).program.variants[0].steps
    results, _ = run_parts(step.graph, [model.example], {})
    defined = reference.evaluate(step.graph, [model.example], {})
    for ours, theirs, exact in zip(results, defined, model(model.example.float()), strict=True):
        assert relative_error(ours, exact) < 2 * relative_error(theirs, exact) + 1e-3
