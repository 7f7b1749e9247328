import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import check, sample

SIZES = [(8, 7), (4, 12), (11, 4), (9, 9)]
STATIC_AND_DYNAMIC = pytest.mark.parametrize("shapes", [None, ["2,2,4..11,4..12"]], ids=["static", "dynamic"])


def images(shapes, dtype=torch.float32):
    return [sample(2, 2, *size, dtype=dtype) for size in (SIZES if shapes else SIZES[:1])]


@STATIC_AND_DYNAMIC
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_average_with_every_divisor_rule(shapes, dtype):
    def f(x):
        rules = itertools.product([False, True], [(True, None), (False, None), (True, 5)])
        results = [F.avg_pool2d(x, (3, 2), 2, 1, ceil, *rule) for ceil, rule in rules]
        return results, F.avg_pool2d(x[0], 3), F.avg_pool1d(x[0], 3, 2, 0, True)

    check(f, *images(shapes, dtype), shapes=shapes)


def test_volumes():
    def f(x):
        return (
            F.avg_pool3d(x, (2, 3, 2), 2, 1, True, False), F.max_pool3d(x, 2, (1, 2, 3), 1, 2, True, True),
            F.adaptive_avg_pool3d(x, (2, 3, 7)), F.adaptive_max_pool3d(x[0], (3, None, 2), True),
        )  # fmt: skip

    check(f, sample(1, 2, 4, 5, 6), sample(1, 2, 7, 5, 6), shapes=["1,2,4..7,5,6"])


@STATIC_AND_DYNAMIC
def test_maxima_and_the_first_of_their_places(shapes):
    def f(x):
        values, places = F.max_pool2d(x, 2, return_indices=True)
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool2d(x, 2, 1, 1, (2, 3), return_indices=True),
            F.max_pool1d(x[0], 3, 2, 1, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
            F.adaptive_max_pool1d(x[0], 3, return_indices=True),
            torch.ops.aten.max_unpool2d(values, places, x.shape[2:]),
        )

    tied = [x.round() for x in images(shapes)]
    check(f, *tied, torch.full_like(tied[0], -math.inf), shapes=shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_maxima_of_nan_and_of_minus_infinity(dtype):
    def f(x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, 4, 2, 1),
            F.max_pool2d(x, 2, dilation=2, return_indices=True),
            F.adaptive_max_pool2d(x, 3, True),
        )

    x = sample(2, 2, 8, 7, dtype=dtype)
    check(
        f, x.masked_fill(x > 1, math.nan), x.masked_fill(x < 1, -math.inf), x.masked_fill(x < 1, torch.finfo(dtype).min)
    )


@STATIC_AND_DYNAMIC
def test_adaptive_averages_with_uneven_windows(shapes):
    def f(x):
        return [F.adaptive_avg_pool2d(x, size) for size in (1, (4, 7), (3, 5), (13, None), (1, 2))]

    check(f, *images(shapes), shapes=shapes)


def test_a_window_larger_than_tensorrt_takes():
    check(lambda x: (F.avg_pool2d(x, 320), F.max_pool2d(x, 320)), sample(1, 1, 320, 640))
