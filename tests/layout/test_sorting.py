import math

import pytest
import torch

from tests.harness import check, sample

TOP = torch.finfo(torch.float32).max
EDGES = torch.tensor([1, math.nan, -math.inf, 0.0, TOP, math.inf, -0.0, -TOP, math.nan, 1, -math.inf, 0.0, math.inf])


def both_ways(x):
    return [x.sort(stable=True, descending=descending) for descending in (False, True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_sorts_are_stable_on_any_axis(dtype):
    def f(x):
        return both_ways(x), x.argsort(dim=0, stable=True), x.sort(1).values, x[0, 0, 0].sort()

    calls = [sample(*shape, dtype=dtype) for shape in [(3, 4, 30), (1, 4, 1), (5, 4, 300)]]
    check(f, *calls, shapes=["1..5,4,1..300"])


def test_nan_sorts_last_and_infinities_keep_their_places():
    def f(x):
        return both_ways(x), both_ways(x.half()), x.topk(4).values, x.topk(3, largest=False).values

    check(f, EDGES, EDGES.flip(0), torch.full_like(EDGES, -math.inf))


def test_int64_sorts_exactly():
    x = torch.tensor([2**55 + 1, 2**55, -(2**63), 2**63 - 1, 2**32, 1, -(2**55) - 1, -(2**55), 2**63 - 1])
    check(lambda x: (both_ways(x), x.median(), torch.searchsorted(x.sort().values, x)), x)


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_rows_longer_than_tensorrt_sorts(dtype):
    def make(n):
        return EDGES[torch.randint(0, len(EDGES), (2, n))] if dtype.is_floating_point else sample(2, n, dtype=dtype)

    check(both_ways, *map(make, (5000, 1, 3840, 3841, 12000)), shapes=["2,1..12000"])


def test_a_row_too_long_to_merge_falls_back():
    fast = check(lambda x: x.sort().values, sample(9), shapes=["2..1000000"], fallback=True)
    assert "sorts up to 1000000" in fast.report.fallbacks[0].reason


def test_order_statistics():
    def f(x):
        return (
            x.topk(2), x.topk(x.shape[1] // 2, largest=False), x.topk(1, 0), x.kthvalue(2), x.kthvalue(1, 0, True),
            x.median(), x.median(1), x.nanmedian(0, True), x.msort(), x.round().mode(1).values,
        )  # fmt: skip

    check(f, sample(3, 8), sample(1, 2), sample(4, 21), shapes=["1..4,2..21"])


def test_medians_with_nan():
    x = sample(3, 6)
    x[0, 2] = x[2] = math.nan
    check(lambda x: (x.median(), x.nanmedian(), x[:2].median(1), x[:2].nanmedian(1), x.nanmedian(1).values), x)


def test_searches():
    def f(rows, x):
        ordered, order = rows.sort(stable=True)
        return (
            torch.searchsorted(ordered, x), torch.searchsorted(rows, x, side="right", sorter=order),
            torch.searchsorted(ordered[0], 0.5, out_int32=True), torch.bucketize(x, ordered[1], right=True),
            torch.bucketize(x / 2, ordered[0].long()), torch.isin(x, rows), torch.isin(x, 1.0, invert=True),
        )  # fmt: skip

    def make(n):
        x = (sample(2, 9) * 2).round()
        x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        return (sample(2, n) * 2).round(), x

    check(f, make(5), make(1), make(16), shapes=["2,1..16", "2,9"])


def test_isin_of_many():
    check(lambda x, among: torch.isin(x, among), (torch.randint(0, 9000, (3000,)), torch.randint(0, 9000, (2000,))))


def test_sorting_and_summing_what_may_be_nothing():
    def f(x):
        kept = x[x > 0]
        return kept.sort(), torch.zeros_like(x).index_add(0, kept.long(), kept), torch.bucketize(x, kept.sort().values)

    x = torch.tensor([2.5, -1, 0.5, 2.25, -3])
    check(f, x, -x.abs(), x.abs(), fallback=True)
