"""One trace follows one path. The compiled model must be right on all of them."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.source import prepare
from tests.harness import Fn, check, sample


@pytest.mark.parametrize("example", [1, 2])
def test_a_branch_on_size_one_is_followed(example):
    calls = [sample(n, 3) for n in (example, 1, 2, 8)]
    fast = check(lambda x: x * 2 if x.shape[0] == 1 else x + 1, *calls, shapes=["1..8,3"])
    assert len(fast.report.engines) == 2


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.squeeze() + 1,
        lambda x: x[:, :3] * 2,
        lambda x: x.T.contiguous() * (3 if x.shape[0] > 1 else 5),
        lambda x: x.sum(1) if x.shape[1] % 2 else x.mean(1),
        lambda x: sum(row * index for index, row in enumerate(x)),
    ],
)
def test_whatever_tracing_assumed_the_answer_is_right_at_every_size(model):
    sizes = [(2, 4), *((b, n) for b in (1, 2, 3) for n in (1, 2, 3, 5))]
    check(model, *(sample(*size) for size in sizes), shapes=["1..3,1..5"])


def measured_before_a_write(x):
    rows, y = len(x[:3]), x.clone()
    y[0] = 1
    return y * rows


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * x[:3].shape[0],
        lambda x: torch.zeros(x[2:].shape),
        lambda x: x * x.squeeze().ndim,
        lambda x: x * x.clone().squeeze_().ndim,
        lambda x: x + 2 if x.is_same_size(x.T) else x + 1,
        measured_before_a_write,
    ],
)
def test_the_shape_of_a_result_that_is_otherwise_unused_is_right_at_every_size(model):
    check(model, *(sample(n, 2) for n in (4, 1, 2, 3)), shapes=["1..4,2"])


def test_an_unused_result_costs_no_engine():
    fast = check(lambda x: (x[:3].squeeze(), x + 1)[1], *(sample(n, 2) for n in (4, 1, 2)), shapes=["1..4,2"])
    assert len(fast.report.engines) == 1


@pytest.mark.parametrize(
    ("at_one", "elsewhere", "engines"),
    [
        (lambda table, n: table[:n], lambda table, n: table[:n], 1),
        (lambda table, n: table[8 - n :], lambda table, n: table[8 - n :], 1),
        (lambda table, n: table[7:], lambda table, n: table[:n], 2),
    ],
)
def test_paths_share_an_engine_only_if_they_take_the_same_slice(at_one, elsewhere, engines):
    table = sample(8)
    model = Fn(lambda x: x + (at_one if x.shape[0] == 1 else elsewhere)(table, x.shape[0]))
    assert len(check(model, sample(3), sample(1), sample(8), shapes=["1..8"]).report.engines) == engines


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * int(x.shape[0] // 40),
        lambda x: x * len(x) if x.shape[0] < 4 else x + 1,
        lambda x: x * len(x[:3]),
        lambda x: x * 2 if x.shape[0] == 2 else x + 1,
    ],
)
def test_a_wide_range_with_few_paths_is_not_refused(model):
    check(model, *(sample(n) for n in (2, 1, 3, 4, 40, 100)), shapes=["1..100"])


@pytest.mark.parametrize(
    ("example", "model"),
    [
        pytest.param((1, 5), lambda x: x[:-3] + 1, id="a path that agrees with another at one size"),
        pytest.param((3, 1), lambda x: x.chunk(3, -1)[-1] + 1, id="a count of results that varies"),
        pytest.param((3, 1), lambda x: torch.outer(x.flatten(), x.flatten())[:4, :5], id="inputs of equal count"),
        pytest.param((2, 2), lambda x: torch.arange(x.shape[0], x.shape[1] + 4)[1::2][3:], id="a clamp in a corner"),
        pytest.param((4, 2), lambda x: x.T[: x.shape[0]][:, : x.shape[1] // 2] + 1, id="a clamp inside the range"),
        pytest.param(
            (3, 2),
            lambda x: x + 1 if x.shape[0] > 1 and x.shape[1] % (x.shape[0] - 1) == 0 else x + 2,
            id="a test that would divide by zero",
        ),
    ],
)
def test_every_size_in_range(example, model):
    sizes = [example, *itertools.product(range(1, 5), range(1, 6))]
    check(model, *(sample(*size) for size in sizes), shapes=["1..4,1..5"])


def halved_thrice(x):
    """Padding as TensorFlow's "same" does makes tests on sizes that are too long to leave to PyTorch."""
    for _ in range(3):
        extra = max((-(-x.shape[-1] // 2) - 1) * 2 + 3 - x.shape[-1], 0)
        x = F.avg_pool1d(F.pad(x, (extra // 2, extra - extra // 2)), 3, 2)
    return x


def test_sizes_that_nest_deeply():
    def model(x):
        y = halved_thrice(x)
        return y.chunk(3, -1)[-1] * (2 if y.shape[-1] > 5 else 3)

    check(model, *(sample(1, 2, n) for n in (50, 1, 8, 9, 16, 17, 24, 25, 40, 41, 64)), shapes=["1,2,1..64"])


def test_what_an_op_needs_of_a_nested_size_is_checked():
    with pytest.warns(stretto.StrettoWarning, match="fails at some sizes"):
        fast = check(lambda x: halved_thrice(x) + torch.ones(7), sample(1, 2, 50), shapes=["1,2,n=41..64"])
    with pytest.raises(stretto.StrettoError, match="cannot run at n=60"):
        fast(sample(1, 2, 60))


def through_windows(x):
    for window in (7, 3):
        batch, length, _ = x.shape
        padded = F.pad(x, (0, 0, 0, (window - length % window) % window))
        windows = padded.view(-1, window, 2).softmax(1)
        x = windows.view(-1, padded.shape[1], 2)[:, :length].contiguous().view(batch, length * 2).view(-1, length, 2)
    return x[:, : x.shape[1] - x.shape[1] % 3].reshape(batch, -1, 6)


def test_padding_to_whole_windows_and_cropping_is_one_path():
    calls, shapes = [sample(2, n, 2) for n in (42, 3, 15, 28, 100, 43)], ["2,3..100,2"]
    assert len(capture(prepare(Fn(through_windows), calls[0], None, None, shapes), max_traces=2).paths) == 1
    check(through_windows, *calls, shapes=shapes)


@pytest.mark.parametrize("example", [2, 4])
def test_whether_contiguous_copies_shows_in_a_write(example):
    def model(x):
        y = x + 1
        y[:, :3].contiguous().mul_(2)
        return y

    check(model, *(sample(2, n) for n in (example, 2, 3, 4, 5)), shapes=["2,2..5"])
