"""Whole models on the GPU against the translated module on the CPU. These need no Paddle."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stretto
from tests.paddle.calibrated import calibrated, pictures
from tests.paddle.recipes import SHAPES

pytestmark = pytest.mark.gpu


def flat(result):
    return [x.float().cpu() for x in (result if isinstance(result, tuple) else [result])]


class CutShort(TorchDispatchMode):
    """Convolutions drop all but 10 bits of their operands, as some of TensorRT's kernels for TF32 do."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        count = 2 * (op.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.conv2d))
        cut = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in args[:count]]
        return op(*cut, *args[count:], **(kwargs or {}))


def errors_beside(rounding, name, precision):
    """The engine's error and that of eager under `rounding`, for each size and output.

    Untrained weights magnify rounding, so no fixed tolerance suits every size.
    """
    module, eager = calibrated(name), calibrated(name).cuda()
    fast = stretto.compile(module, shapes=SHAPES[name], precision=precision, fallback=False)
    assert len(fast.report.engines) == 1
    errors = []
    for size in [(2, 64, 96), (1, 128, 64), (4, 256, 256)]:
        inputs = pictures(module, *size, seed=1)
        on_gpu = [x.cuda() for x in inputs]
        with rounding:
            rounded = eager(*on_gpu)
        other = module(pictures(module, *size, seed=2)[0], *inputs[1:])
        for exact, moved, *results in zip(*map(flat, (module(*inputs), other, fast(*on_gpu), rounded)), strict=True):
            # As a share of how far another picture moves the output, so that ignoring the input cannot pass.
            errors.append([((result - exact).norm() / (moved - exact).norm()).item() for result in results])
            print("{} {} {}: engine {:.1e}, eager {:.1e}".format(name, precision, size, *errors[-1]))
    return errors


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["ppocrv5_mobile_det", "ppyoloe_small"])
def test_detector_is_within_twice_the_error_of_autocast(name, precision):
    errors = errors_beside(torch.autocast("cuda", torch.float16), name, precision)
    assert all(ours < min(2 * theirs, 0.25) for ours, theirs in errors), errors


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_classifier_is_within_the_error_of_10_bit_operands(name, precision):
    """The mean over a picture evens out autocast's rounding, but not a kernel's that always goes one way."""
    errors = errors_beside(CutShort(), name, precision)
    assert all(ours < min(theirs, 0.25) for ours, theirs in errors), errors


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
