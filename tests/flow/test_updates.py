"""A write to a part of a large buffer or input costs that part, and so does reading a part back."""

import io
import random

import pytest
import torch
from torch import nn

import stretto
from stretto.compiled import runner_of
from stretto.graph.passes import updates
from tests.harness import DEVICE, TF32, Fn, assert_same, check

ROOM = 9001
SHAPES = ["batch=2..3,2,new=2..4,8", "seen=4..40"]


class Cached(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("cache", torch.randn(3, 2, ROOM, 8))
        self.register_buffer("used", torch.tensor(0))
        self.eval()

    def forward(self, x, seen):
        result = self.step(self.cache, x, self.used + torch.arange(x.shape[2], device=x.device), len(seen))
        self.used += x.shape[2]
        return result


def by_slice(cache, x, places, end):
    cache[: len(x), :, end - x.shape[2] : end] = x
    return cache[: len(x), :, :end] * 2


def by_index(cache, x, places, end):
    cache[: len(x), :, places] = x
    return cache[: len(x), :, :end] * 2


def from_the_end(cache, x, places, end):
    cache[:, :, places - ROOM] = x[0, 0]
    cache[:, :, -1 - places] = x[1, 1]
    return cache[1:, :, :end] * 2


def by_layer(cache, x, places, end):
    new = x[0]
    for layer in range(3):
        cache[layer].index_copy_(1, places, new)
        new = new + cache[layer, :, :end].mean(1, keepdim=True)
    return new


def through_views(cache, x, places, end):
    cache.view(-1, 8)[places * 5] = x[0, 0]
    cache.transpose(0, 2)[end] = 1
    cache[0, 0].index_add_(0, places, x[1, 1])
    cache[1, 1].scatter_(0, places[:, None].expand(-1, 8), x[1, 0])
    return x * 2


def calls():
    return [
        (torch.randn(batch, 2, new, 8), torch.ones(seen)) for batch, new, seen in ((2, 3, 5), (3, 4, 4), (2, 2, 40))
    ]


def whole_copies(fast):
    """The layers that compute something for each place of the cache, other than a view of it."""
    layers = (
        x for variant in runner_of(fast).program.variants for step in variant.engines() for x in step.graph.layers
    )
    large = (type(layer.op).__name__ for layer in layers if {ROOM, 6 * ROOM} & set(layer.outputs[0].shape))
    return set(large) - {"Slice", "Reshape"}


@pytest.mark.parametrize("step", [by_slice, by_index, from_the_end, by_layer, through_views])
def test_a_step_does_not_copy_the_cache(step):
    fast = check(model := Cached(step), *calls(), shapes=SHAPES, float32=TF32)
    assert not whole_copies(fast)
    assert len(fast.report.engines) == len(runner_of(fast).program.variants)
    fast.save(file := io.BytesIO())
    loaded, last = stretto.load(io.BytesIO(file.getvalue())), calls()[0]
    assert_same(loaded(*(x.to(DEVICE) for x in last)), model(*last), TF32)
    assert_same(runner_of(loaded).state["cache"], model.cache, TF32)


def test_half_precision_does_not_round_what_was_not_written():
    model = Cached(by_index)
    fast = stretto.compile(model, calls()[0], precision="fp16")
    fast(*calls()[0])
    assert torch.equal(runner_of(fast).state["cache"].cpu()[:, :, 3:], model.cache[:, :, 3:])


def test_a_callers_cache_at_a_position_in_a_tensor():
    def f(cache, new, position):
        at = position.item()
        torch._check(at >= 0)
        torch._check(at < 40)
        cache[:, at] = new
        return cache[:, : at + 1].sum(1)

    arguments = [(torch.randn(2, ROOM, 8), torch.randn(2, 8), torch.tensor(at)) for at in (3, 0, 39)]
    fast = check(f, *arguments, fallback=True)
    assert not whole_copies(fast)
    strided = torch.zeros(8, ROOM, 2).permute(2, 1, 0)  # It stays on the CPU.
    fast(strided, torch.ones(2, 8), torch.tensor(7))
    assert strided.sum() == strided[:, 7].sum() == 16


def test_a_small_tensor_is_written_whole():
    def f(cache, new):
        cache[1:3] = new

    (variant,) = runner_of(stretto.compile(Fn(f), (torch.zeros(9, 4), torch.ones(2, 4)))).program.variants
    assert not any(isinstance(value, tuple) for value in variant.writes.values())


def _random_step(chance):
    """A write or a read of two tensors of 4 by 5 by 6. It adds what it reads to a list."""

    def index(size):
        start, end = sorted(chance.sample(range(size + 1), 2))
        ways = [slice(None), slice(end), slice(start, end), slice(start - size, None), slice(start, end, 2)]
        return chance.choice([*ways, start, start - size])

    which, turned, place = chance.randrange(2), chance.random() < 0.2, [index(size) for size in (4, 5, 4)]
    kind, axis, shift = (
        chance.choice(["read", "read", "set", "add", "index", "index"]),
        chance.randrange(3),
        chance.random(),
    )

    def step(both, places, read):
        x, at = both[which].transpose(0, 2) if turned else both[which], list(place)
        if kind == "index":
            at[axis] = places
        if kind == "read":
            read.append(x[tuple(at)] * 2)
        elif kind == "add":
            x[tuple(at)] += both[1 - which][0, 0, 0]
        else:
            x[tuple(at)] = x[tuple(at)] * shift + both[1 - which][1, 1, 1]

    return step


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_and_reads(monkeypatch, seed):
    monkeypatch.setattr(updates, "BYTES_AN_UPDATE", 0)
    chance = random.Random(seed)
    steps = [_random_step(chance) for _ in range(12)]

    def f(a, b, places):
        read = []
        for step in steps:
            step((a, b), places, read)
        return read, a[:, :3] + b[:, :3]

    fast = check(
        f, *((torch.randn(4, 5, 6), torch.randn(4, 5, 6), torch.tensor(places)) for places in ([0, 3], [2, -3]))
    )
    assert any(isinstance(value, tuple) for value in runner_of(fast).program.variants[0].writes.values())
