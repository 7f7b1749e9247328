import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.sizes import Symbol
from tests.harness import TF32, check, sample

A, B = Symbol("a", 1, 9, 2), Symbol("b", 0, 5, 3)


def random_formula(rng, depth):
    """A function that works on numbers and on size expressions alike."""
    if depth == 0:
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b, n=rng.randint(-4, 8): n])  # noqa: B008
    f, g, k = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth)), rng.choice([-3, 2, 3, 4, 8])
    return rng.choice(
        [
            lambda a, b: f(a, b) + g(a, b),
            lambda a, b: f(a, b) - g(a, b),
            lambda a, b: f(a, b) * g(a, b),
            lambda a, b: f(a, b) // k,
            lambda a, b: f(a, b) % k,
            lambda a, b: f(a, b) // a,
            lambda a, b: f(a, b) % (2 * a),
            lambda a, b: f(a, b) // (b + 1),
            lambda a, b: sizes.minimum(f(a, b), g(a, b)),
            lambda a, b: sizes.maximum(f(a, b), g(a, b)),
            lambda a, b: sizes.apply("where", f(a, b) <= g(a, b), a, b),
            lambda a, b: sizes.apply("trunc", f(a, b) * 1.5),
            lambda a, b: sizes.apply("ceil", f(a, b) / k),
            lambda a, b: sizes.apply("floor", f(a, b) * 0.7),
        ]
    )


def test_simplifying_keeps_values_and_bounds_hold():
    rng = random.Random(0)
    for _ in range(1500):
        formula = random_formula(rng, 4)
        size = formula(A, B)
        low, high = sizes.bounds(size)
        for a, b in itertools.product((1, 2, 5, 9), (0, 1, 4, 5)):
            assert low <= sizes.evaluate(size, {"a": a, "b": b}) == formula(a, b) <= high, size


def test_equal_sizes_are_spelled_alike():
    assert (A + 1) * (B + 2) - 2 == A * B + B + 2 * A
    assert (32 * A - 1) // 2 + 1 == 16 * A
    assert (A * B * 6) // (A * 3) == 2 * B


def test_branching_on_an_undecided_size_refuses():
    assert (A > 0) is True
    with pytest.raises(Unsupported, match="only at run time"):
        bool(A > 3)


@pytest.mark.oldest
def test_size_arithmetic_feeds_views_pads_and_creation():
    def model(x):
        b, n = x.size(-3), torch.ops.aten.sym_size.int(x, -2)
        count, corner = torch.ops.aten.sym_numel.default(x), x[:1, 0, :1]
        return (
            x.view(count),
            x.view(count // 3, -1),
            x.view(b, n * 2, count // (b * n * 2)),
            corner.expand(-(-n // 3), (3 - n) % 4 + 2) + count,
            F.pad(x, (0, 0, n % 3, b + 1)),
            torch.full((n - b + 2, 2), n // 2),
            torch.arange(b * n - 3),
            (count, n / 2, n > 6),
        )

    check(model, *(sample(b, n, 6) for b, n in [(2, 7), (1, 4), (3, 6), (4, 11)]), shapes=["1..4,4..11,6"])


def test_float_arithmetic_on_sizes_is_exact():
    def model(x):
        n = x.shape[0]
        return torch.zeros(math.floor(n * 0.7)), torch.ones(math.ceil(n / 3)), x * n**-0.5, x / n

    check(model, *(sample(n) for n in (20, 10, 90, 170, 180)), shapes=["10..200"])


def test_an_engine_gets_a_size_that_its_inputs_do_not_show():
    def model(x):
        return torch.special.i0e(x.flatten().double()).float().view(x.shape[1], x.shape[0]) + 1

    fast = check(model, sample(2, 3), sample(4, 5), sample(3, 2), shapes=["2..4,2..5"], fallback=True)
    assert len(fast.report.engines) == 2


def given_sizes(x):
    h, w = x.shape[2:]
    return (
        torch.linspace(-1, 1, w),
        torch.linspace(0.5 / w, 1 - 0.5 / w, steps=h, dtype=torch.float16),
        F.avg_pool2d(x, x.shape[2:]),
        F.avg_pool2d(x, (1, w)),
        torch.nn.AvgPool3d((3, h, w), stride=1)(x),
        F.max_pool1d(x[0], w),
        torch.nn.MaxPool2d((h, 1))(x),
        torch.max_pool2d(x, kernel_size=[h, w], stride=2),
        F.adaptive_avg_pool1d(x[0], h),
        F.one_hot(x.argmax(-1), num_classes=w),
        x.new_tensor([h, w]),
        torch.as_tensor(x.shape[2:]),
    )


@pytest.mark.oldest
def test_ops_that_take_plain_numbers_take_dynamic_sizes():
    calls = (sample(2, 3, h, w) for h, w in [(5, 8), (1, 1), (30, 2), (3, 30)])
    assert len(check(given_sizes, *calls, shapes=["2,3,1..30,1..30"]).report.engines) == 1


def test_attention_scaled_by_a_dynamic_size():
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, scale=x.shape[2] ** -0.5)

    check(model, *(sample(1, 2, n, 8) for n in (5, 1, 30)), shapes=["1,2,1..30,8"], float32=TF32)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.avg_pool1d(x, x.shape[2] - 1),
        lambda x: F.avg_pool1d(x, x.shape[2], 1, 1),
        lambda x: F.avg_pool2d(x, (2, x.shape[2]), divisor_override=1),
        lambda x: F.max_pool2d(x, (1, x.shape[2]), (2, 1)),
        lambda x: torch.linspace(0, 9, x.shape[2], dtype=torch.int64) + x,
    ],
)
def test_other_forms_of_those_ops_take_a_path_for_each_size(model):
    check(model, sample(1, 2, 3), sample(1, 2, 4), shapes=["1,2,3..4"])
