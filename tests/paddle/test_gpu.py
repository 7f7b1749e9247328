"""Whole models on the GPU against the translated module on the CPU. These need no Paddle."""

import pytest

import stretto
from tests.paddle.calibrated import calibrated, pictures
from tests.paddle.recipes import SHAPES

pytestmark = pytest.mark.gpu


def distance(a, b):
    return (a.cpu() - b).norm().item()


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["ppocrv5_mobile_det", "ppyoloe_small", "resnet18", "mobilenet_v3_small"])
def test_engine_matches(name, precision):
    module = calibrated(name)
    fast = stretto.compile(module, shapes=SHAPES[name], precision=precision, fallback=False)
    assert len(fast.report.engines) == 1
    for size in [(2, 64, 96), (1, 128, 64), (4, 256, 256)]:
        inputs = pictures(module, *size, seed=1)
        other = pictures(module, *size, seed=2)[0], *inputs[1:]
        results = fast(*(x.cuda() for x in inputs)), module(*inputs), module(*other)
        for actual, expected, moved in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
            # Against how far another picture moves the output, so that ignoring the input cannot pass.
            share = distance(actual, expected) / distance(moved, expected)
            print(f"{name} {precision} {size}: {share:.1e}")
            assert share < (0.05 if precision else 0.02)


def test_detector_keeps_the_same_boxes():
    module = calibrated("ppyoloe_small_nms")
    fast = stretto.compile(module, shapes=SHAPES["ppyoloe_small_nms"])
    assert len(fast.report.engines) == 1
    for size in [(2, 64, 96), (1, 256, 256)]:
        inputs = pictures(module, *size, seed=1)
        (actual, counts), (expected, expected_counts) = fast(*(x.cuda() for x in inputs)), module(*inputs)
        assert counts.tolist() == expected_counts.tolist()
        assert len(expected) >= 100
        # Rounding can swap two boxes whose scores all but tie, or put one on the other side of a threshold.
        gaps = (actual.cpu()[:, None] - expected).abs()
        found = ((gaps[..., :2].amax(2) < 0.01) & (gaps[..., 2:].amax(2) < 1)).any(0)
        print(f"{size}: {found.sum()} of {len(found)} boxes")
        assert found.float().mean() >= 0.95
