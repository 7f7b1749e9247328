"""Branches and loops: inside an engine where they fit, and run by the host where they do not."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop

import stretto
from tests.harness import DEVICE, TF32, Fn, assert_same, check, sample

# These take their operands as they are, where `torch.cond` first spends a second finding them.
cond, loop = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop


def ops_left(fast):
    return [fallback.op for fallback in fast.report.fallbacks]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv1d(2, 2, 3, padding=1), nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.conv(x).relu_(), lambda x: self.linear(x) * x.shape[0], (x,))


GATE_CALLS = [torch.rand(3, 2, 4), -torch.rand(5, 2, 4), torch.rand(1, 2, 4), -torch.rand(1, 2, 4)]


@pytest.mark.oldest
def test_cond_with_weights_is_one_engine():
    fast = check(Gate(), *GATE_CALLS, shapes=["1..5,2,4"], float32=TF32)
    assert len(fast.report.engines) == 1


def test_options_reach_into_branches():
    fast = check(
        Gate(), *GATE_CALLS[::2][:1], -GATE_CALLS[0], in_pytorch="conv", fallback=True, precision="fp16", float32=1e-2
    )
    assert sorted(ops_left(fast)) == ["aten.conv1d.default", "cond"]


def test_cond_on_sizes_nested_and_with_constant_results():
    def f(x, flag):
        def inner(x, flag):
            return cond(flag, lambda x: (x.cos(), torch.ones(2)), lambda x: (x.clone(), torch.zeros(2)), (x,))

        return cond(x.shape[0] > 3, inner, lambda x, _: (x + 1, x[0] * 2), (x, flag))

    calls = [(torch.randn(n, 2), torch.tensor([flag])) for n, flag in [(4, True), (6, False), (2, True)]]
    assert len(check(f, *calls, shapes=["2..6,2", "1"]).report.engines) == 1


def test_branches_of_different_shapes_keep_their_engines(tmp_path):
    def f(x):
        (y,) = cond(x.sum() > 0, lambda x: (x.sin().repeat(2, 1),), lambda x: (x * 2,), (x,))
        return y.exp()

    calls = [torch.rand(3, 2), -torch.rand(4, 2), torch.rand(4, 2)]
    fast = check(f, *calls, shapes=["2..4,2"], fallback=True)
    assert ops_left(fast) == ["cond"]
    fast.save(tmp_path / "model")
    loaded = stretto.load(tmp_path / "model")
    for x in calls:
        assert_same(loaded(x.to(DEVICE)), f(x))


@pytest.mark.oldest
def test_while_loop_runs_as_often_as_the_data_says():
    def f(x, limit):
        def step(count, y):
            return count + 1, y * 2 + x.mean(0)

        return while_loop(lambda count, y: y.amax() < limit, step, (torch.tensor(0), x.clone()))

    calls = [(torch.rand(n, 3) + 0.1, torch.tensor(limit)) for n, limit in [(2, 50.0), (4, 0.0), (3, 900.0)]]
    assert len(check(f, *calls, shapes=["2..4,3", ""]).report.engines) == 1


def test_loop_counter_indexes_inside_the_engine():
    def f(x):
        def step(i, total, sums, x):
            total = total + x.select(0, i)
            return i + 1, total, sums.select_scatter(total, 0, i)

        return loop(lambda i, *rest: i < rest[2].shape[0], step, (0, torch.zeros(3), torch.zeros_like(x)), (x,))[1:]

    check(f, torch.randn(4, 3), torch.randn(7, 3), torch.randn(2, 3), shapes=["2..7,3"])


def test_loop_whose_body_needs_pytorch():
    def f(x):
        def step(i, y):
            return i + 1, y + y[y > i].cumsum(0).sum() * 0.25

        return loop(lambda i, y: i < y[0], step, (torch.zeros(()), x.clone()), ())

    calls = [torch.tensor([1.5, -9.0, 0.2]) * scale for scale in (0.3, -1, 0.5)]
    assert sorted(ops_left(check(f, *calls, fallback=True))) == ["aten.index.Tensor", "while_loop"]
    with pytest.raises(stretto.StrettoError, match="its body holds aten.index"):
        stretto.compile(Fn(f), calls[:1], fallback=False)


def test_branch_inside_a_loop_inside_a_branch():
    def halve_or_grow(i, y):
        return i + 1, *cond(i % 2 == 0, lambda y: (y / 2,), lambda y: (y * 3 + 1,), (y,))

    def repeated(x):
        return loop(lambda i, y: i < 5, halve_or_grow, (x.new_zeros((), dtype=torch.int64), x), ())[1:]

    def f(x):
        return repeated(x), cond(x.sum() > 0, repeated, lambda x: (-x,), (x,))

    check(f, torch.rand(3), -torch.rand(3))
    calls = torch.rand(3), -torch.rand(4), torch.rand(4), -torch.rand(2)
    assert ops_left(check(f, *calls, shapes=["2..4"], fallback=True)) == ["cond"]


def test_cond_with_weights_at_fixed_sizes():
    check(Gate(), torch.rand(3, 2, 4), -torch.rand(3, 2, 4), torch.rand(3, 2, 4), float32=TF32)


def test_loop_over_convolutions_follows_the_sizes():
    def f(x, kernel):
        def step(i, y, kernel):
            return i + 1, nn.functional.conv1d(y, kernel, padding=1).tanh()

        return loop(lambda i, *_: i < 3, step, (x.new_zeros((), dtype=torch.int64), x), (kernel,))[1]

    kernel = torch.randn(2, 2, 3) / 3
    check(f, *[(torch.randn(n, 2, 4), kernel) for n in (3, 5, 2)], shapes=["2..5,2,4"], float32=TF32)


def test_a_loop_on_the_host_may_carry_a_size_that_the_data_decided():
    def model(x):
        kept = x[x > 0]
        return loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.cumsum(0) + 1), (x.new_zeros(()), kept), ())[1]

    check(model, sample(9), sample(2), -torch.ones(5), shapes=["2..9"], fallback=True, in_pytorch="aten.cumsum")
