"""`tune=True`, and the spellings that it chooses between."""

import io

import pytest
import torch
from torch import nn

import stretto
from stretto.compiled import recipe_of
from stretto.compiler import tuning
from stretto.compiler.options import Options
from stretto.compiler.pipeline import Compiler, trace_model
from stretto.frontends.torch.source import prepare
from stretto.runtime.runner import Runner
from tests.core.test_rewrites import Attention
from tests.harness import GPU, assert_same, sample


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(3, 128, 7, 2, 3), nn.Conv2d(128, 32, 3, padding=1))
        self.attention = Attention(mask="causal")

    def forward(self, x):
        maps = self.convolutions(x)
        tokens = maps.flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens[..., 0] > 0)[0], maps.mean((2, 3))


@pytest.fixture
def mixed():
    return Mixed().half().eval(), sample(2, 3, 20, 20).half()


def test_each_rewrite_can_be_turned_around_and_keeps_the_answer(mixed):
    model, x = mixed
    source = prepare(model, x, None, None, None)
    compiler = Compiler(source.signature, trace_model(source), None)

    def digest(program):
        with torch.no_grad():
            assert_same(Runner(program)(x), model(x))
        return [step.graph.digest for step in program.variants[0].engines()]

    program, rewrites = compiler.build_with_rewrites(Options())
    default, names = digest(program), list(rewrites)
    assert len(names) == 8
    for name in names:
        assert digest(compiler.build(Options(flipped=(name,)))) != default, name


def test_tuning_needs_a_gpu_and_an_example():
    with pytest.raises(stretto.StrettoError, match="there are none" if GPU else "no usable one"):
        stretto.compile(nn.Linear(4, 4).eval(), shapes=["1..4,4"], tune=True)


@pytest.mark.gpu
def test_the_winner_is_kept_in_the_cache_the_file_and_a_swap(mixed, monkeypatch):
    model, x = mixed
    monkeypatch.setattr(tuning, "MIN_GAIN", -1e9)  # Then something wins, however the timings fall.
    fast = stretto.compile(model, x, tune=True)
    *tried, verdict = fast.report.notes
    assert sum(note.endswith(" time") for note in tried) == len(tried) == 8 + 3 + 1
    assert verdict.startswith("Tuned: ") and "defaults" not in verdict
    monkeypatch.delattr(tuning, "_search")
    assert stretto.compile(model, x, tune=True).report.notes == fast.report.notes
    fast.save(file := io.BytesIO())
    loaded = stretto.load(file)
    assert loaded.report == fast.report
    with torch.no_grad():
        assert_same(loaded(x), model(x))
        loaded.swap_weights(other := Mixed().half().eval())
        assert_same(loaded(x), other(x))
    assert recipe_of(loaded).options == recipe_of(fast).options != Options()


@pytest.mark.gpu
def test_a_candidate_with_a_wrong_result_never_wins(monkeypatch):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()).half().eval(), sample(4, 8).half()
    source = prepare(nn.Sequential(nn.Linear(8, 8), nn.GELU()).half().eval(), x, None, None, None)
    other, build = Compiler(source.signature, trace_model(source), None), Compiler.build

    def with_other_weights(self, options, **how):
        return build(other if options.flipped else self, options, **how)

    monkeypatch.setattr(Compiler, "build", with_other_weights)
    monkeypatch.setattr(tuning, "MIN_GAIN", -1e9)
    tried, verdict = stretto.compile(model, x, tune=True, fallback=False).report.notes
    assert tried.endswith("is too large") and verdict == "Tuned: the defaults are fastest"
