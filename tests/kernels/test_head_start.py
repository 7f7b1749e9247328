"""Processes that start while a model is traced do its jobs, and none outlives the compile."""

from functools import partial

import pytest
import torch

import stretto
from stretto.compiler import head_start
from stretto.errors import StrettoError
from stretto.runtime.binaries import Binaries
from stretto.targets.kernels.compiling import compile_all
from stretto.targets.kernels.kernel import Binary, Kernel
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs, processes
from tests.harness import sample

pytest.importorskip("triton")

GOOD = Kernel("def fill(p0):\n    tl.store(p0, 7)\n", "fill", ("*i32",), 1, 1)
BAD = GOOD._replace(source="def fill(p0):\n    tl.no_such(p0)\n")


def compiling(*kernels):
    return partial(compile_all, kernels=kernels, capability=90, threads=2)


def waiting(function):
    return [worker.process for worker in processes._ahead[function, library.RTX, 0]]


def test_a_process_does_the_job_that_it_waits_for_and_one_with_no_job_ends():
    with (
        processes.started_ahead(compile_all, library.RTX, 0, rehearsal=compiling(BAD)),
        processes.started_ahead(jobs.build_bucket, library.RTX, 0),
    ):
        (used,), (spare,) = waiting(compile_all), waiting(jobs.build_bucket)
        (good, bad), (again,) = processes.each([compiling(GOOD, BAD), compiling(GOOD)], library.RTX, 1)
        assert isinstance(good, Binary) and "no_such" in bad and again == good
        assert used.poll() is not None and spare.poll() is None
    assert spare.poll() is not None and not waiting(jobs.build_bucket)


def test_one_that_has_died_meanwhile_is_replaced():
    with processes.started_ahead(compile_all, library.RTX, 0, rehearsal=compiling()):
        (process,) = waiting(compile_all)
        process.kill()
        process.wait()
        ((binary,),) = processes.each([compiling(GOOD)], library.RTX, 1)
    assert isinstance(binary, Binary)


def test_weights_that_are_not_made_yet_are_left_for_the_trace_to_refuse():
    with pytest.raises(StrettoError, match="uninitialized parameter"):
        stretto.compile(torch.nn.LazyLinear(4).eval(), sample(2, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "options", "count"),
    [(512, {}, 3), (512, {"kernels": False}, 1), (512, {"shapes": ["1..9,512"], "buckets": False}, 0), (64, {}, 0)],
)
def test_only_a_large_model_of_fixed_shapes_gets_them(width, options, count, monkeypatch):
    started, real = [], processes.started_ahead
    monkeypatch.setattr(head_start, "cores", lambda: 4)
    monkeypatch.setattr(processes, "started_ahead", lambda *args, **more: started.append(args) or real(*args, **more))
    stretto.compile(torch.nn.Linear(width, width).eval().cuda(), sample(2, width).cuda(), **options)
    assert len(started) == count and not any(processes._ahead.values())


@pytest.mark.gpu
def test_kernels_whose_process_failed_are_tried_by_the_next_compile():
    first, second = (Binaries(torch.device("cuda", 0), None) for _ in range(2))
    first.keep([GOOD], StrettoError("It was killed."))
    with pytest.raises(StrettoError, match="was killed"):
        first.load(GOOD)
    assert not first.jobs([GOOD]) and [kernels for kernels, _ in second.jobs([GOOD])] == [[GOOD]]
