"""Convolutions that TensorRT's own layer cannot do."""

import pytest
import torch.nn.functional as F
from torchvision.ops import deform_conv2d

import stretto
from tests.harness import TF32, Fn, assert_same, check, sample


@pytest.mark.oldest
def test_a_kernel_for_each_sample_with_the_batch_as_groups():
    def f(x, kernel):
        b = x.shape[0]
        planes, bias = x.flatten(0, 1)[None], kernel[..., 0, 0, 0].flatten()
        return (
            F.conv2d(planes, kernel.flatten(0, 1), bias, (2, 1), (1, 2), (1, 2), groups=b),
            F.conv2d(planes, kernel[:, 0].flatten(0, 1)[:, None], padding="same", groups=b * 3),
            F.conv_transpose2d(planes, kernel.transpose(1, 2).flatten(0, 1), bias, 2, 1, 1, groups=b),
            F.conv1d(planes[:, :, 0], kernel[:, :, :, 0].flatten(0, 1), groups=b),
            F.conv2d(x, kernel[:, 0]),
        )

    calls = [(sample(b, 3, h, 6), sample(b, 4, 3, 3, 3) / 5) for b, h in [(2, 5), (1, 4), (5, 9)]]
    check(f, *calls, shapes=["b=1..5,3,4..9,6", "b=1..5,4,3,3,3"], float32=TF32)


@pytest.mark.oldest
def test_deformable_convolution():
    weight, grouped, bias = sample(6, 4, 3, 2) / 5, sample(6, 2, 3, 2) / 3, sample(6)

    def f(x, guide):
        strided = guide[:, :24, 1::2, : x.shape[3] - 2]
        return (
            deform_conv2d(x, guide[:, :12] * 3, weight, bias, padding=1, mask=guide[:, 12:18].sigmoid()),
            deform_conv2d(x, strided, grouped, stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
            deform_conv2d(x, guide[:, :12].round(), weight, padding=1),
        )

    calls = [(sample(b, 4, h, 5), sample(b, 24, h, 6)) for b, h in [(2, 6), (1, 4), (3, 10)]]
    check(f, *calls, shapes=["b=1..3,4,h=4..10/2,5", "b=1..3,24,h=4..10/2,6"], float32=TF32)


def test_deformable_convolution_counts_pixels_past_what_a_half_can():
    x, offset, weight = (part.half() for part in (sample(1, 2, 1, 3000), sample(1, 2, 1, 3000), sample(2, 2, 1, 1)))
    fast = stretto.compile(Fn(lambda x, offset: deform_conv2d(x, offset, weight)), (x, offset), fallback=False)
    assert_same(fast(x, offset), deform_conv2d(x.float(), offset.float(), weight.float()).half())
