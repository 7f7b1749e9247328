"""A seeded slice of the suite, and checks that the suite can fail."""

import fnmatch
import json
import os
import random
import subprocess
import sys
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.conformance import judge as judging
from tests.conformance import table
from tests.conformance.judge import FAILURES, judge
from tests.conformance.processes import Processes
from tests.conformance.samples import database, other_sizes, pick

PARTS, ENTRIES_PER_PART = 8, 6
OTHER_DTYPES = [torch.float16, torch.bfloat16, torch.int64, torch.bool]


@pytest.mark.parametrize("part", range(PARTS))
def test_a_slice_of_the_entries(part):
    # Ranked by a hash of each name, so that a new entry in PyTorch displaces at most one.
    names = sorted(database(), key=lambda name: random.Random(name).random())[part::PARTS][:ENTRIES_PER_PART]
    results = [result for name in names for result in judge(name, [torch.float32, OTHER_DTYPES[part % 4]], 2, 1)]
    assert [result for result in results if result.verdict in FAILURES] == []
    assert any(result.verdict == "whole" for result in results)


def test_the_table_names_real_entries():
    patterns = [pattern for rule in table.TABLE if rule.everywhere for pattern in rule.patterns]
    assert [pattern for pattern in patterns if not fnmatch.filter(database(), pattern)] == []


def test_samples_have_elements_and_come_at_other_sizes():
    (sample,) = pick("matmul", torch.float32, 1)
    assert all(tensor.numel() > 1 for tensor in sample.tensors)
    ranges, others = other_sizes(sample)
    assert all(low == 1 and high > size for size, (low, high) in ranges.items())
    assert len({other.tensors[0].shape for other in (sample, *others)}) == 4


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda y: y * 1.0002, "differ"),
        (lambda y: y.where(y != y.max(), torch.nan), "differ"),
        (lambda y: y.double(), "float64"),
        (lambda y: y[None], "result 0 is"),
    ],
)
def test_a_result_that_is_slightly_off_is_wrong(spoil, problem):
    (sample,) = pick("exp", torch.float32, 1)
    result, after = sample.eager()
    assert judging._difference("exp", sample, [result, after]) is None
    assert problem in judging._difference("exp", sample, [spoil(result), after])


def test_fallbacks_are_strict_both_ways(monkeypatch):
    rule = next(iter(table.rules("linalg.slogdet", "fallback")))
    monkeypatch.setattr(table, "TABLE", [replace(rule, entries="exp")])
    assert [judge(name)[0].verdict for name in ("exp", "linalg.slogdet")] == ["stale fallback", "unexpected fallback"]


def test_the_command_goes_on_after_a_process_dies():
    processes = Processes()
    with pytest.raises(BrokenExecutor):
        processes.call(os._exit, 1)
    assert processes.call(abs, -2) == 2
    processes.pool.shutdown()


@pytest.mark.slow
def test_the_command_meets_the_headline(tmp_path):
    command = [sys.executable, "-m", "tests.conformance", "--headline", "--jobs", "2", "--json", tmp_path / "all.json"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    assert json.loads((tmp_path / "all.json").read_text())["entries"]["whole"] >= 490
