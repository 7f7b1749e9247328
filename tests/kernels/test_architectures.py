"""Whatever the kernels claim of an architecture that they were not written for, they compute as the evaluator does."""

import pytest
import torch

import stretto
from benchmarks import architectures, zoo
from stretto.runtime import runner
from stretto.runtime.trial import relative_error
from stretto.targets.kernels.blocks import claims
from stretto.targets.kernels.blocks.values import Stack
from stretto.targets.kernels.compiling import compile_kernel
from stretto.targets.kernels.kernel import Launch
from tests.kernels.stacks import in_bucket, run_parts

WITH_ATTENTION = ("transformers/", "deit", "beit", "eva02", "cait", "pit", "swin", "pvt", "xcit", "edgenext")


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in architectures.ARCHITECTURES if any(map(x.__contains__, WITH_ATTENTION))])
@torch.no_grad()
def test_what_is_claimed_is_right_and_compiles(name, monkeypatch):
    monkeypatch.setattr(claims, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(zoo, "DEVICE", torch.device("cpu"))
    evaluated, claimed = runner.evaluated_engine, []

    def beside_the_kernels(table):
        def call(inputs, point, key):
            expected, graph = evaluated(table)(inputs, point, key), table.step.graph
            for stack in (stacks := [part for part in claims.split(graph) if isinstance(part, Stack)]):
                bucket = in_bucket(stack, graph, 90)
                actions = bucket.actions([choices[0] for choices in bucket.choices])
                assert all(compile_kernel(x, 90) for x in {a.kernel for a in actions if isinstance(a, Launch)})
                claimed.append(len(stack.attentions))
            if stacks:
                carried = [x.to(getattr(torch, t.dtype)) for t, x in zip(graph.inputs, inputs, strict=True)]
                assert max(map(relative_error, run_parts(graph, carried, point)[0], expected)) < 1e-2
            return expected

        return call

    monkeypatch.setattr(runner, "evaluated_engine", beside_the_kernels)
    model, inputs, shapes = architectures.ARCHITECTURES[name]()
    fast = stretto.compile(architectures.lively(model, inputs), (), inputs(2, 1), shapes=shapes, precision="fp16")
    fast(**inputs(3, 1))
    print(f"{name}: stacks of {claimed} blocks")
