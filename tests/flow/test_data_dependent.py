"""Sizes and numbers that only the data decides."""

import pytest
import torch
import torchvision

import stretto
from tests.harness import Fn, check


def counts(fast):
    return len(fast.report.engines), len(fast.report.fallbacks)


def some_none_all(*shape):
    one = -torch.ones(shape)
    one.view(-1)[-1] = 2
    return torch.randn(shape), -torch.rand(shape), torch.rand(shape) + 0.1, one


def test_independent_selections_share_one_break():
    def f(x):
        y = (x * 2).round()
        rows, columns = torch.where(y > 0)
        picked = y.masked_select(y[:, :1] > 0)
        values, places, repeats = y.unique(return_inverse=True, return_counts=True)
        return y.nonzero() + 1, y[rows, columns].cumsum(0), picked.flip(0), values * repeats, places, rows.shape[0]

    fast = check(f, *some_none_all(4, 3), *some_none_all(1, 3), *some_none_all(9, 3), shapes=["1..9,3"], fallback=True)
    assert counts(fast) == (2, 4)


def test_shapes_that_pytorch_traces_wrongly():
    def f(x):
        y = x.round()
        return (
            x[0].masked_select(y > 0) * 2,
            [part + 1 for part in torch.unique(y, dim=0, return_inverse=True, return_counts=True)],
            [part + 1 for part in y.unique_consecutive(return_counts=True)],
            y.unique() * 2,
            *(y[0].abs().long().bincount(weights) for weights in (None, x[0], y[0].long())),
            torch.unique_consecutive(y, dim=-1),
        )

    check(f, *some_none_all(4, 3), fallback=True)


def test_a_split_takes_its_indices_from_a_tensor():
    """PyTorch wants them on the CPU, wherever the rest is."""

    def f(x, indices):
        given, fixed = x.tensor_split(indices, 1), (x * 2).tensor_split(torch.tensor([1, 3]))
        return [part + 1 for part in (*given, *fixed)]

    calls = [(torch.randn(4, 6), torch.tensor(indices)) for indices in ([1, 4], [0, 6], [2, 2])]
    check(f, *calls, fallback=True)


def test_layers_after_an_empty_selection():
    weight = torch.randn(3, 5)

    def f(x):
        rows = x[x[:, 0] > 0]
        return (rows @ weight).softmax(-1), rows.sum(0), rows.mean(0), torch.cat([rows, x]), rows[:2], rows[-3::2] * 2

    fast = check(f, *some_none_all(6, 3), fallback=True, float32=4e-3)
    assert counts(fast) == (2, 1)


def test_pointwise_work_moves_before_the_selection():
    def f(x):
        mask = x[:, 0] > 0
        return (x[mask].log() + x.exp()[mask] * x[0]).tanh()

    assert counts(check(f, *some_none_all(5, 3), shapes=["2..8,3"], fallback=True)) == (1, 1)


def test_totals_of_a_selection_need_no_break():
    def f(x):
        return x[x > 0].sum(), x[x > 0].log().mean(), x[x[:, 0] > 0].mean(), x.long().masked_select(x > 0).sum()

    assert counts(check(f, *some_none_all(5, 3), shapes=["2..8,3"])) == (1, 0)


def test_updating_a_selection_needs_no_break():
    def f(x):
        y, positive = x.clone(), x > 0
        y[positive] = x[positive].log()
        y[x[:, 0] < 0] *= 2
        return y

    assert counts(check(f, *some_none_all(5, 3), shapes=["2..8,3"])) == (1, 0)


def test_slice_up_to_a_number_from_the_data():
    def f(x, k):
        return x[: k.item()] * 2, x[k.item() :].sum()

    assert counts(check(f, *[(torch.randn(5), torch.tensor(k)) for k in (1, 9, 0, -2, -9)], fallback=True)) == (1, 1)


def test_numbers_stay_in_the_engine():
    def f(x, k):
        n, top = k.item(), x.max().item()
        return x / (top + 1), x + n // 2 + n % 3, x[n], torch.full((2,), n)

    check(f, *[(torch.rand(5, 2), torch.tensor(k)) for k in (1, 4, -2)])


def test_numbers_compare_in_double_precision():
    def f(x):
        return torch.ops.higher_order.cond(x[0].item() > 0.1, lambda x: (x + 1,), lambda x: (x - 1,), (x,))

    check(f, torch.tensor([0.1]), torch.tensor([0.09]), fallback=True)


def test_number_as_a_size_gets_its_bound():
    def f(x, k):
        n = k.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x.narrow(0, 0, n) * 2, torch.arange((x > 0).sum().item()) + 1, n + 1

    fast = check(
        f, *[(torch.randn(m), torch.tensor(k)) for m, k in [(5, 2), (8, 8), (3, 0)]], shapes=["2..8", ""], fallback=True
    )
    assert {fallback.op for fallback in fast.report.fallbacks} == {"aten.item.default"}
    for wrong in (4, -1):
        with pytest.raises(stretto.StrettoError, match="the model needs"):
            fast(torch.randn(3), torch.tensor(wrong))


def test_size_without_a_bound_is_left_to_pytorch():
    def f(x, repeats):
        return x.repeat_interleave(repeats).cumsum(0)

    calls = [(torch.randn(3), torch.tensor(r)) for r in ([1, 0, 2], [0, 0, 0], [900, 1, 1])]
    assert "upper bound" in check(f, *calls, fallback=True, float32=1e-3).report.fallbacks[-1].reason


def test_squeeze_refuses_the_size_at_which_its_rank_changes():
    fast = check(lambda x: x.nonzero().squeeze() * 2, torch.tensor([1, 0, 1]), torch.zeros(3).long(), fallback=True)
    with pytest.raises(stretto.StrettoError, match="the model needs"):
        fast(torch.tensor([0, 1, 0]))


def boxes(count, size=12):
    corners = torch.rand(count, 2) * size
    return torch.cat([corners, corners + torch.rand(count, 2) * size + 0.2], 1)


def test_nms_may_keep_one_box_or_none():
    def f(b, scores):
        good = scores > 0.3
        b, scores = b[good], scores[good]
        keep = torchvision.ops.nms(b, scores, 0.4)
        return b[keep] / 2, scores[keep]

    same = boxes(1).repeat(5, 1)
    calls = [(boxes(9), torch.rand(9)), (same, torch.rand(5) + 1), (boxes(4), torch.zeros(4))]
    fast = check(f, *calls, shapes=["n=1..30,4", "n"], fallback=True)
    assert {fallback.op for fallback in fast.report.fallbacks} == {"aten.index.Tensor", "torchvision.nms.default"}


def test_roi_align_is_in_the_engine():
    def f(features, rois):
        align = torchvision.ops.roi_align
        return (
            align(features, rois, (3, 2), 0.5, 2),
            align(features, rois, 2, 1.0, -1, aligned=True),
            align(features, rois, (1, 3), 0.7, 0),
        )

    def call(count, height):
        rois = torch.cat([torch.randint(2, (count, 1)), boxes(count) - 3], 1)
        return torch.randn(2, 3, height, 9), rois

    calls = call(6, 8), call(1, 5), call(12, 11), call(0, 7)
    check(f, *calls, shapes=["2,3,5..11,9", "0..12,5"], float32=1e-4)


def test_python_branch_on_data_names_the_way_out():
    with pytest.raises(stretto.StrettoError, match="torch.cond"):
        stretto.compile(Fn(lambda x: x + 1 if x.sum() > 0 else x), (torch.ones(2),))
