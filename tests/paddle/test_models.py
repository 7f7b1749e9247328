"""Whole models against Paddle's own results, with Paddle unimportable."""

import subprocess
import sys

import pytest
import torch

import stretto
from tests.harness import DEVICE, GPU, assert_same
from tests.paddle import recipes

pytestmark = pytest.mark.usefixtures("without_paddle")
# The largest error, as a share of the largest output. Seeded weights magnify rounding: in float32, Paddle's
# own text detector is 7e-3 from its result in float64.
WHOLE = {
    "resnet18": 1e-5,
    "mobilenet_v3_small": 5e-5,
    "transformer_encoder": 1e-5,
    "ppocrv5_mobile_det": 2e-2,
    "ppyoloe_small": 1e-3,
}
SLOW = ("mobilenet_v3_small", "ppyoloe_small")  # The detector with NMS holds all of the second.


def assert_near(actual, expected, share):
    for got, want in zip(actual if isinstance(actual, tuple) else [actual], expected, strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=share * want.abs().max().item())


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in WHOLE])
def test_one_engine_matches_paddle(oracle, name):
    saved = oracle(name)
    module, fast = stretto.from_paddle(saved.folder), stretto.compile(saved.folder, shapes=saved.shapes, fallback=False)
    assert len(fast.report.engines) == 1
    for inputs, expected in saved.calls:
        assert_near(module(*inputs), expected, WHOLE[name])
        if not GPU:  # There, products round to 10 bits, which these weights magnify: see `test_gpu.py`.
            assert_near(fast(*inputs), expected, WHOLE[name])


def test_detector_is_one_engine_and_then_nms(oracle, tmp_path):
    saved = oracle("ppyoloe_small_nms")
    module, fast = stretto.from_paddle(saved.folder), stretto.compile(saved.folder, shapes=saved.shapes)
    assert len(fast.report.engines) == 1
    assert [fallback.op for fallback in fast.report.fallbacks] == ["stretto.multiclass_nms.default"]
    for inputs, expected in saved.calls:
        assert len(expected[0]) > 50
        for model in [module] if GPU else [module, fast]:
            assert_near(model(*inputs), expected, 1e-4)
    fast.save(tmp_path / "detector.stretto")
    torch.save((inputs, fast(*inputs)), tmp_path / "call.pt")
    script = """
import sys, torch, stretto
inputs, expected = torch.load("call.pt")
torch.testing.assert_close(stretto.load("detector.stretto")(*inputs), expected, rtol=1e-3, atol=1e-3)
assert "paddle" not in sys.modules and "stretto.frontends.paddle" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["ops_probe_paddle300", "ops_probe_paddle331"])
def test_ops_as_two_versions_save_them(oracle, name):
    saved = oracle(name)
    module, fast = stretto.from_paddle(saved.folder), stretto.compile(saved.folder, shapes=saved.shapes)
    for (x,), expected in saved.calls:
        assert_same(list(module(x)), expected)
        assert_same(list(fast(x.to(DEVICE))), expected, 2e-2 if GPU else None)


def test_unusual_features_of_the_format(tmp_path):
    """Paddle cannot load this file, so the right values are those of its eager mode, where the file agrees."""
    (call,) = recipes.write("format_probe", tmp_path)
    expected = [torch.from_numpy(recipes.draw(spec)) for spec in recipes.read("format_probe")["eager_outputs"]]
    expected[0] -= expected[4]  # Eager mode also added this in place, and the file holds no such op.
    expected[7][0] = expected[9][0] = 2**53  # The file holds 2**53 + 1 as a double.
    fast = stretto.compile(tmp_path, shapes=recipes.SHAPES["format_probe"])
    assert_same(list(stretto.from_paddle(tmp_path)(**call)), expected)
    assert_same(list(fast(torch.from_numpy(call["x"]).to(DEVICE))), expected, 4e-3 if GPU else None)


def test_a_variable_that_is_first_assigned_in_a_loop(tmp_path):
    recipes.write("assigned_in_loop", tmp_path)
    fast = stretto.compile(tmp_path, shapes=["1..5,3"], fallback=False)
    for rows in (1, 5):
        y = x = torch.randn(rows, 3)
        for _ in range(rows):
            y = (half := y * 0.5) + 1
        assert_same(fast(x.to(DEVICE)), y * half)
