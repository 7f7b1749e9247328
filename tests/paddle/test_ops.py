"""Every translated op against Paddle on the CPU: as a module, and compiled with fixed and dynamic sizes."""

import pytest

import stretto
from stretto.frontends.paddle.program import read_program
from stretto.frontends.paddle.registry import TRANSLATIONS, registered_name
from tests.harness import DEVICE, TF32, assert_same
from tests.paddle.cases import CASES
from tests.paddle.recipes import DATA

pytestmark = pytest.mark.usefixtures("without_paddle")
DIFFER_WHEN_FIXED = ("creation", "sizes", "control_flow", "pooling")
WITH_PRODUCTS = ("products_and_norms", "convolutions", "detection", "recurrent", "rarer_ops")


def compare(model, saved, device, float32=5e-5):
    wrong = {}
    for inputs, expected in saved.calls:
        actual = model(*(x.to(device) for x in inputs))
        for index, (label, *pair) in enumerate(zip(saved.labels, actual, expected, strict=True)):
            try:
                assert_same(*pair, float32)
            except AssertionError as error:
                wrong.setdefault(f"{label}, result {index - saved.labels.index(label)}", " ".join(str(error).split()))
    assert not wrong, "\n".join(f"{place}: {problem}" for place, problem in wrong.items())


@pytest.mark.parametrize("sizes", ["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_translated(oracle, name, sizes):
    saved = oracle(f"{name}-{sizes}")
    compare(stretto.from_paddle(saved.folder), saved, "cpu")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [(name, "dynamic") for name in CASES]
    + [pytest.param(name, "static", marks=() if name in DIFFER_WHEN_FIXED else pytest.mark.slow) for name in CASES],
)
def test_compiled(oracle, name, sizes):
    saved, allowed = oracle(f"{name}-{sizes}"), CASES[name].fallbacks
    fast = stretto.compile(saved.folder, shapes=saved.shapes)
    compare(fast, saved, DEVICE, max(TF32 * 3 * (name in WITH_PRODUCTS), 5e-5))
    left = {(fallback.op, fallback.reason) for fallback in fast.report.fallbacks}
    assert allowed is None or not [entry for entry in left if not entry[0].startswith(allowed)]
    assert allowed != () or len(fast.report.engines) == 1


def test_every_op_has_a_case(oracle):
    programs = [read_program(oracle(f"{name}-dynamic").folder / "inference.json") for name in CASES]
    used = {op.name for program in programs for op in program.body.walk()}
    listed = {f"pd_op.{name}" for name in (DATA / "paddle_tensorrt_ops.txt").read_text().split()}
    assert len(listed) == 169
    assert listed - used == set()
    used |= {op.name for op in read_program(oracle("ops_probe_paddle331").folder / "inference.json").body.walk()}
    used.add("builtin.slice")  # Only legacy files have it, such as `split` in `test_with_paddle.py`.
    untested = TRANSLATIONS.keys() - set(map(registered_name, used))
    assert not untested, untested
