"""The self-test behind `stretto doctor --check`."""

import os
import time
from functools import partial

import numpy as np
import pytest
import torch

from stretto.cli.selftest import worded
from stretto.errors import StrettoError
from stretto.targets.tensorrt import library, reference
from stretto.targets.tensorrt.quirks.table import QUIRKS
from stretto.targets.tensorrt.selftest import checks
from stretto.targets.tensorrt.selftest.cases import CASES, POINT, RECORDED, as_bytes
from stretto.targets.tensorrt.selftest.children import Children
from tests.cli.conftest import as_json
from tests.harness import GPU

WITH_EXAMPLES = [name for name, quirk in QUIRKS.items() if quirk.example]


@pytest.mark.parametrize(
    ("work", "message"),
    [(partial(os._exit, 3), "died with status 3"), (partial(int, "x"), "ValueError")],
    ids=["crash", "error"],
)
def test_failed_work_is_an_error_and_the_next_gets_a_fresh_process(work, message):
    with Children() as children:
        first = children.call(os.getpid)
        assert children.call(os.getpid) == first != os.getpid()
        with pytest.raises(StrettoError, match=message):
            children.call(work)
        assert children.call(os.getpid) != first


def test_work_that_hangs_is_given_up():
    with Children(max_seconds=0.2) as children, pytest.raises(StrettoError, match="did not end within 0.2 s"):
        children.call(partial(time.sleep, 60))


def test_the_evaluators_results_pass_for_every_case_and_a_changed_value_does_not():
    recorded = dict(np.load(RECORDED))
    results = {name: reference.evaluate(case.graph, case.inputs, POINT) for name, case in CASES.items()}

    def verdict(name):
        return checks.judge_case(name, list(map(as_bytes, results[name])), recorded)

    assert [name for name in CASES if verdict(name)] == []
    for name, spoiled in [("Transpose float32", torch.nan), ("Transpose float32", 9), ("CumSum int64", 2**53)]:
        results[name][0].view(-1)[0] = spoiled
        assert verdict(name).startswith("1 of ")


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_evaluates_and_a_last_output_of_zeros_would_fail_it(name):
    example = QUIRKS[name].example()
    *others, last = checks.right_outputs(example)
    assert last.isfinite().all()
    assert checks.judge_example(example, list(map(as_bytes, [*others, last]))) is None
    assert "values differ" in checks.judge_example(example, list(map(as_bytes, [*others, last * 0])))


def test_cases_are_left_out_only_where_the_gpu_lacks_their_types():
    def left_out(gpu):
        return {name for name, case in CASES.items() if not checks.suits(case, library.load(library.RTX), gpu)}

    assert left_out((8, 9)) == set()
    assert left_out((8, 6)) == {"QuantizedMatMul fp8 float16"}
    products = {"Conv volume float32", "MatMul float32", "MatMul transposed float32", "MatMul of nothing float32"}
    assert left_out((7, 5)) - left_out((8, 6)) == {name for name in CASES if "bfloat16" in name} | products


def test_a_known_fault_is_a_note_and_a_case_that_differs_is_a_problem():
    findings = list(worded(checks.Outcome({"A": "crashed", "B": None}, {"c": "differs", "d": None})))
    statuses = {finding.part: finding.status for finding in findings}
    assert statuses == {"A": "note", "B": "ok", "c": "problem", "Recordings": "problem"}
    assert findings[-1].found.startswith("1 of 2 cases")


@pytest.mark.skipif(GPU, reason="there is a GPU")
def test_with_no_gpu_the_command_says_that_it_needs_one():
    assert "needs a GPU" in as_json("doctor", "--check", status=2)["error"]


@pytest.mark.skipif(GPU, reason="there is a GPU")
def test_a_crash_of_the_builder_and_an_engine_that_does_not_load_are_reported():
    outcome = checks.check(["CONSTANT_DIVISION", "WRONG_FUSIONS"], ["Transpose float32"], 1)
    assert outcome.examples == {"CONSTANT_DIVISION": "TensorRT crashed with SIGFPE"}
    assert "cannot load the engine" in outcome.cases["Transpose float32"]


@pytest.mark.gpu
def test_the_gpu_gives_what_was_recorded_and_shows_the_faults_that_the_table_says():
    findings = {finding["part"]: finding for finding in as_json("doctor", "--check")["findings"]}
    assert findings["Recordings"]["status"] == "ok" and findings.keys() >= set(WITH_EXAMPLES)
    for name, quirk in QUIRKS.items():
        if quirk.shown and any(f"RTX {release}." in findings["TensorRT"]["found"] for release in quirk.seen_in):
            assert findings[name]["status"] == "note", name
