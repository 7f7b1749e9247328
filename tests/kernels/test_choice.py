"""The choice between TensorRT and Stretto's own kernels is measured once, kept, and shown."""

import io
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import stretto
from stretto.archive import format as saved_file
from stretto.cli import timing
from stretto.compiled import runner_of
from stretto.runtime import bucketing, choosing
from stretto.runtime.mixed import MixedPlan
from stretto.runtime.stopwatch import ATTEMPTS, Stopwatch, undisturbed
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.blocks import claims, writing
from stretto.targets.kernels.blocks.tiles import AttentionTile, ProductTile
from stretto.targets.tensorrt.step import Choice
from tests.harness import DEVICE, GPU
from tests.kernels.graphs import is_one_graph
from tests.kernels.on_kernels import use_tiles
from tests.kernels.transformers_of import Text, masked_mean, of_lengths

RANGES = ["batch=1..5,length=2..40"] * 2


@pytest.fixture(autouse=True)
def _small_models_count(monkeypatch):
    monkeypatch.setattr(claims, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(choosing, "HANDICAP", math.inf)
    monkeypatch.setattr(bucketing, "MAX_FIRST", 1)


def encoder():
    return Text("bert", masked_mean).to(DEVICE).requires_grad_(False)


def request(*lengths):
    return tuple(x.to(DEVICE) for x in of_lengths(*lengths))


def is_right(fast, model, args):
    return relative_error(fast(*args), model(*args)) < 5e-3


def runs_on_kernels(fast):
    (table,) = runner_of(fast).tables.values()
    return all(isinstance(plan, MixedPlan) for plan in table.plans() or [table.general()])


def reloaded(fast, **options):
    fast.save(file := io.BytesIO(), portable=options.pop("portable", True))
    return stretto.load(io.BytesIO(file.getvalue()), **options)


def test_a_choice_from_another_machine_is_kept_until_a_gpu_makes_its_own():
    model, args = encoder(), request(9, 4)
    program = runner_of(stretto.compile(model, args, kernels=False)).program
    foreign = Choice((), "another GPU", 2e-3, 1e-3, ((1, 2, 3, 4, 5, 6, "__import__('os')"),))
    variant = program.variants[0].with_engines(lambda step: replace(step, choices=(foreign,)))
    saved_file.write(file := io.BytesIO(), saved_file.Saved(replace(program, variants=(variant,), kernels=True), True))
    loaded = reloaded(stretto.load(io.BytesIO(file.getvalue())))
    assert is_right(loaded, model, args)
    (shown,) = loaded.report.blocks
    assert ((shown.tensorrt_seconds, shown.kernels_seconds) == (2e-3, 1e-3)) != GPU
    assert "Own kernels" in str(loaded.report)


def test_a_steady_timing_is_taken_once():
    attempts = iter([[[1.1, 1.0, 1.0, 1.1], [2.0, 2.2, 2.3, 2.2]], "never asked for"])
    assert undisturbed(attempts.__next__) == [1.0, 2.1] and len(list(attempts)) == 1


def test_a_timing_that_other_work_disturbs_is_taken_again():
    disturbed, steady = [[5, 3, 5, 5], [2, 2, 4, 4]], [[2.5] * 4, [2.75] * 4]
    assert undisturbed(iter([disturbed, steady]).__next__) == [2.5, 2.75]


def test_on_a_gpu_that_stays_busy_the_fastest_turns_count():
    attempts = [[[5, 3, 5, 5], [2, 2, 4, 4]]] * (ATTEMPTS - 2) + [[[1, 3, 5, 5], [4] * 4]] * 2
    assert undisturbed(iter(attempts).__next__) == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [None, RANGES])
def test_the_file_and_the_cache_each_spare_the_measuring(shapes, monkeypatch, tmp_path):
    model, args = encoder(), request(9, 4, 6)
    fast = stretto.compile(model, args, shapes=shapes, cache=tmp_path)
    assert runs_on_kernels(fast) and is_right(fast, model, args)
    assert all(x.runs_on == "kernels" and min(x.tensorrt_seconds, x.kernels_seconds) > 0 for x in fast.report.blocks)
    monkeypatch.setattr(choosing, "Stopwatch", None)
    for again in (reloaded(fast, cache=False), stretto.compile(model, args, shapes=shapes, cache=tmp_path)):
        assert again.report.blocks == fast.report.blocks and runs_on_kernels(again)
        assert torch.equal(again(*args), fast(*args))
    for plain in (reloaded(fast, portable=False), reloaded(fast, cuda_graphs=False)):
        assert not plain.report.blocks and not runs_on_kernels(plain) and is_right(plain, model, args)
    monkeypatch.setattr(choosing, "Stopwatch", Stopwatch)
    fast.swap_weights(other := encoder())
    assert runs_on_kernels(fast) and is_right(fast, other, args)


@pytest.mark.gpu
def test_tensorrt_keeps_the_blocks_where_it_is_faster_or_alone(monkeypatch):
    model, args = encoder(), request(9, 4)
    for options in ({"kernels": False}, {"fallback": False}):
        assert not (fast := stretto.compile(model, args, **options)).report.blocks and not runs_on_kernels(fast)
    monkeypatch.setattr(choosing, "HANDICAP", 0)
    fast = stretto.compile(model, args, cache=False)
    assert [x.runs_on for x in fast.report.blocks] == ["TensorRT"] and not runs_on_kernels(fast)
    assert is_right(fast, model, args)


@pytest.mark.gpu
def test_tensorrt_must_win_twice(monkeypatch):
    monkeypatch.setattr(choosing, "HANDICAP", 1)
    use_tiles(monkeypatch, ProductTile(64, 64, 128, 4, 3), AttentionTile(16, 16, 4, 2))
    kernels_and_tensorrt = iter([[3e-3, 2e-3], [1e-3, 2e-3]])
    monkeypatch.setattr(choosing, "seconds_of", lambda graphs: next(kernels_and_tensorrt))
    model, args = encoder(), request(9, 4)
    fast = stretto.compile(model, args, cache=False)
    assert [(x.runs_on, x.kernels_seconds) for x in fast.report.blocks] == [("kernels", 1e-3)]
    assert runs_on_kernels(fast) and is_right(fast, model, args)


@pytest.mark.gpu
@pytest.mark.parametrize(("formula", "reason"), [("{0} + {1}", "wrong when"), ("tl.no_such({0})", "cannot compile")])
def test_kernels_that_fail_are_not_used_and_the_report_says_why(formula, reason, monkeypatch):
    monkeypatch.setitem(writing.FORMULAS, "prod", formula)
    model, args = encoder(), request(9, 4)
    fast = stretto.compile(model, args, cache=False)
    assert not runs_on_kernels(fast) and is_right(fast, model, args)
    assert any("own kernels are not used" in note and reason in note for note in fast.report.notes)


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [None, RANGES])
def test_they_run_in_every_kind_of_cuda_graph_and_on_many_streams(shapes):
    model, args = encoder(), request(9, 4, 6)
    fast = stretto.compile(model, args, shapes=shapes)
    assert runs_on_kernels(fast)
    assert all(is_right(fast, model, args) for _ in range(8)) and is_one_graph(fast)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(*args)
    for given, new in zip(args, request(2, 9, 1), strict=True):
        given.copy_(new)
    graph.replay()
    assert relative_error(result, model(*args)) < 5e-3 and is_right(fast, model, args)

    def serve(calls):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [relative_error(fast(*call), expected) for _ in range(50) for call, expected in calls]

    work = [[(call := request(9, first, n), model(*call)) for n in range(1, 9)] for first in range(1, 5)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        assert max(map(max, threads.map(serve, work))) < 5e-3
    (times,) = timing.profile(fast, list(args)).values()
    assert sum("attention" in name and "Own kernel" in name for name in times) == 2
