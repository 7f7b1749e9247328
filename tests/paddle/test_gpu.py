"""Whole models on the GPU against the translated module on the CPU. These need no Paddle."""

import pytest
import torch

import stretto
from tests.paddle.calibrated import calibrated, pictures
from tests.paddle.recipes import SHAPES

pytestmark = pytest.mark.gpu


def flat(result):
    return [x.float().cpu() for x in (result if isinstance(result, tuple) else [result])]


MODELS = ["ppocrv5_mobile_det", "ppyoloe_small", "resnet18", "mobilenet_v3_small"]


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_engine_matches(name, precision):
    """Untrained weights magnify rounding, so the measure is PyTorch's own error with 10-bit products."""
    module, eager = calibrated(name), calibrated(name).cuda()
    fast = stretto.compile(module, shapes=SHAPES[name], precision=precision, fallback=False)
    assert len(fast.report.engines) == 1
    errors = []
    for size in [(2, 64, 96), (1, 128, 64), (4, 256, 256)]:
        inputs = pictures(module, *size, seed=1)
        on_gpu = [x.cuda() for x in inputs]
        with torch.autocast("cuda", torch.float16):
            rounded = eager(*on_gpu)
        other = module(pictures(module, *size, seed=2)[0], *inputs[1:])
        for exact, moved, *results in zip(*map(flat, (module(*inputs), other, fast(*on_gpu), rounded)), strict=True):
            # As a share of how far another picture moves the output, so that ignoring the input cannot pass.
            errors.append([((result - exact).norm() / (moved - exact).norm()).item() for result in results])
            print("{} {} {}: engine {:.1e}, eager in float16 {:.1e}".format(name, precision, size, *errors[-1]))
    assert all(ours < min(2 * theirs, 0.25) for ours, theirs in errors), errors


def test_detector_keeps_the_same_boxes():
    module = calibrated("ppyoloe_small_nms")
    fast = stretto.compile(module, shapes=SHAPES["ppyoloe_small_nms"])
    assert len(fast.report.engines) == 1
    for size in [(2, 64, 96), (1, 128, 128)]:
        inputs = pictures(module, *size, seed=1)
        (actual, counts), (expected, expected_counts) = fast(*(x.cuda() for x in inputs)), module(*inputs)
        assert counts.tolist() == expected_counts.tolist()
        assert len(expected) >= 100
        assert expected[:, 1].max() < 1  # On large pictures every score is 1, and any boxes would be as right.
        # Rounding can swap two boxes whose scores all but tie, or put one on the other side of a threshold.
        gaps = (actual.cpu()[:, None] - expected).abs()
        found = ((gaps[..., :2].amax(2) < 0.01) & (gaps[..., 2:].amax(2) < 1)).any(0)
        print(f"{size}: {found.sum()} of {len(found)} boxes")
        assert found.float().mean() >= 0.95
