"""Reductions, scans and contractions over dynamic axes, with ties, NaN and nothing to reduce."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import FLOATS, TF32, check, sample

SHAPES = [(3, 5), (1, 1), (4, 37), (2, 32)]
RANGES = ["1..4,1..37"]


def spoiled(*shape):
    """Few distinct values, some of them not finite."""
    return torch.tensor([0, 1, 1, 2, 2, -1, -1, math.inf, -math.inf, math.nan])[torch.randint(0, 10, shape)]


def test_extremes_name_the_first_of_equals_and_keep_nan():
    def model(x):
        return x.argmax(), x.argmin(0, True), *x.max(1), *x.min(0), *x.cummax(1), *x.cummin(0), *x.aminmax(dim=0)

    check(lambda x: [list(model(x)), list(model(x.nan_to_num()))], *(spoiled(*s) for s in SHAPES), shapes=RANGES)


def test_reductions_of_values_that_are_not_finite():
    def model(x):
        logs = x.logsumexp(0), x.logcumsumexp(0), torch.ops.aten._safe_softmax(x.nan_to_num(0, 1, -math.inf), 0)
        return x.nansum(0), x.nanmean(0), x.any(0), x.all(0), x.count_nonzero(0), x.norm(0, 0), x.prod(0), *logs

    check(model, *(spoiled(*shape) for shape in SHAPES), shapes=RANGES)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_statistics_over_dynamic_axes():
    def model(x):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (1, 2, 3, -1.5, math.inf, -math.inf)]
        spreads = (x + 100).var(1), x.std(), *torch.var_mean(x, 0, correction=0), x.var(1, correction=2.5)
        return *norms, *spreads, x.cumprod(1), x.logcumsumexp(1), x.tril(1), x.triu(-1), x.trace(), F.pdist(x.T)

    check(model, *(sample(*shape) for shape in SHAPES), shapes=RANGES)


def test_reductions_of_nothing():
    def model(x):
        return x.sum(1), x.prod(1), x.any(1), x.all(), x.mean(1), x.logsumexp(1), x.norm(dim=1), x.count_nonzero()

    check(model, sample(2, 3), sample(2, 0), shapes=["2,0..3"])


def test_einsum():
    def model(x, square, weight):
        return [
            torch.einsum(equation, *operands)
            for equation, *operands in [
                ("bij,bkj->bik", x, x), ("...j,jk", x, weight), ("bii->bi", square), ("...ii", square),
                ("bij,bik,jl->lkb", x, square, weight), ("bij,bij->", x, x), ("bij,jK", x, weight),
                ("bij,bij->bi", x, x[:, :, :1]), ("b...,b...->...", x, x[:1]), ("i,j->ji", weight[0], x[0, :, 0]),
                (" b i j -> j b ", x), ("bij,->ib", x, weight[0, 0]),
            ]
        ]  # fmt: skip

    calls = [(sample(b, n, 4), sample(b, n, n), sample(4, 2)) for b, n in [(2, 3), (1, 1), (3, 6)]]
    check(model, *calls, shapes=["b=1..3,n=1..6,4", "b,n,n", "4,2"], float32=TF32 * 4)


def test_classification_losses_over_a_dynamic_batch():
    def model(logits, target, weight):
        return [
            F.cross_entropy(logits, given, weights, reduction=reduction, label_smoothing=smoothing)
            for given in (target, logits.softmax(1))
            for weights, smoothing in ((None, 0.0), (weight, 0.2))
            for reduction in ("none", "mean", "sum")
        ]

    calls = [(sample(n, 5, 3), torch.randint(0, 5, (n, 3)), torch.rand(5)) for n in (4, 1, 7)]
    for _, target, _ in calls:
        target[0, 1] = -100
    check(model, *calls, shapes=["n=1..7,5,3", "n,3", "5"])


def test_new_tensors_of_dynamic_size():
    def model(x):
        n, device = x.shape[0], x.device
        steps = torch.linspace(-1, 1, n, device=device), torch.linspace(x[0], x[-1], 4, device=device)
        return *steps, torch.eye(n, n + 1, device=device), F.one_hot(x.argmax(), 9), x[0] * torch.hann_window(5000)

    check(model, sample(4), sample(1), sample(7), shapes=["1..7"])


def test_attention_kernel_of_a_decomposed_graph():
    def model(q, k):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, 0.0, True, scale=0.3)[0]

    calls = [(sample(1, 2, n, 8), sample(1, 2, n, 8)) for n in (3, 6)]
    check(model, *calls, shapes=["1,2,n=2..6,8", "1,2,n,8"], float32=TF32)


WEIGHTED = {
    "mean": lambda x, target, w: (x * w[:, None]).mean(1),
    "mean_of_scores": lambda x, target, w: (x.log_softmax(1) * w[:, None]).mean(1),
    "sum_of_scores": lambda x, target, w: (x.log_softmax(1) * w[:, None]).sum(1),
    "loss": lambda x, target, w: F.cross_entropy(x, target, w, reduction="none"),
    "smoothed_loss": lambda x, target, w: F.cross_entropy(x, target, w, reduction="none", label_smoothing=0.2),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_weighted_reductions_over_a_middle_axis(name):
    calls = [(sample(n, 5, 3), torch.randint(0, 5, (n, 3)), torch.rand(5)) for n in (4, 7)]
    check(WEIGHTED[name], calls[1])
    check(WEIGHTED[name], *calls, shapes=["n=2..7,5,3", "n,3", "5"])


def test_differences_down_to_nothing():
    def model(x):
        return x.diff(), x.diff(3), x.diff(0), x.diff(2, 0, x, x[:1]), (x > 0).diff(2)

    check(model, *(sample(*shape) for shape in [*SHAPES, (2, 3)]), shapes=RANGES)


def test_many_differences_fall_back_rather_than_stall_the_build():
    fast = check(lambda x: x.diff(17), sample(20), sample(30), shapes=["18..30"], fallback=True)
    assert "differences in a row" in fast.report.fallbacks[0].reason


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("length", [2, 4, 300])
def test_the_place_of_an_extreme_that_is_computed_in_the_same_kernel(length, dtype):
    def model(a, b, c):
        x = a * b.sigmoid() + c
        return x.gather(1, x.argmax(1, keepdim=True)), x.gather(1, x.argmin(1, keepdim=True))

    a, b, c = (sample(200, length, dtype=dtype) for _ in range(3))
    check(model, (a, b, c))
    check(model, (a, b, c), shapes=[f"n=1..256,{length}"] * 3)
