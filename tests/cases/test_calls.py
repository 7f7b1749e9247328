"""Calling conventions, updates in place and dynamic sizes that compilers tend to get wrong."""

import torch
from torch import nn
from torch.export import Dim

from tests.harness import TF32, check


def test_bool_mask_selects_rows():
    """A boolean index filters rows (some, none, all) and is not read as 0/1 positions."""

    def f(boxes, scores):
        return boxes[scores > 0.5] * 2

    scores = [torch.tensor([0.9, 0.1, 0.2, 0.7, 0.6, 0.3]), torch.zeros(6), torch.ones(6)]
    check(f, *[(torch.randn(6, 4), s) for s in scores], fallback=True)


def test_index_put_dynamic_untouched_axis():
    """Indexed assignment on a middle axis works when the batch axis before it is dynamic."""

    def f(grid, slots, fresh):
        out = grid.clone()
        out[:, slots] = fresh
        return out

    def make(b):
        return torch.randn(b, 7, 3), torch.randperm(7)[:2], torch.randn(b, 2, 3)

    b = Dim("b", min=1, max=6)
    check(f, make(4), make(1), make(6), dynamic_shapes=({0: b}, None, {0: b}))


def test_index_copy_updates_callers_cache():
    """index_copy_ of one step into a rank-4 input is visible to the caller and to later reads."""

    def f(cache, position, step):
        cache.index_copy_(2, position, step)
        return cache.sum(2)

    def make(p):
        return torch.randn(2, 3, 6, 4), torch.tensor([p]), torch.randn(2, 3, 1, 4)

    check(f, make(2), make(0), make(5))


def test_slice_assignment_two_dynamic_axes():
    """Plain and strided slice assignment work when batch and length are both dynamic."""

    def f(x):
        y = x.clone()
        y[:, :, 1::2] = x[:, :, ::2] * 3
        y[:, :, :2] = y[:, :, :2] - 1
        return y

    dims = {0: Dim("b", min=1, max=4), 1: Dim("t", min=1, max=9)}
    sizes = [(3, 5), (1, 1), (4, 9), (1, 9)]
    check(f, *[(torch.randn(b, t, 6),) for b, t in sizes], dynamic_shapes=(dims,))


def test_expand_keeps_dynamic_axis():
    """In expand, -1 keeps a dynamic axis while another axis grows to a dynamic size."""

    def f(summary, tokens):
        tiled = summary[:, None].expand(-1, tokens.shape[1], -1)
        return torch.cat([tokens, tiled], 2)

    b, t = Dim("b", min=1, max=5), Dim("t", min=1, max=7)
    sizes = [(2, 4), (1, 1), (5, 7), (5, 1)]
    inputs = [(torch.randn(n, 3), torch.randn(n, m, 2)) for n, m in sizes]
    check(f, *inputs, dynamic_shapes=({0: b}, {0: b, 1: t}))


def test_narrow_range_far_from_zero():
    """A range whose minimum is above half its maximum still gives a valid profile."""

    def f(x):
        return x.tanh() - x.mean(0)

    inputs = [(torch.randn(n, 2),) for n in (93, 90, 96)]
    check(f, *inputs, dynamic_shapes=({0: Dim("n", min=90, max=96)},))


def test_returns_size_and_rank0():
    """A returned dynamic size stays a Python int, and a full reduction stays rank 0."""

    def f(x):
        return x.shape[1] + 1, x.amax()

    inputs = [(torch.randn(2, n),) for n in (4, 1, 9)]
    check(f, *inputs, dynamic_shapes=({1: Dim("n", min=1, max=9)},))


def test_rank0_inputs():
    """Rank-0 inputs bind, keep rank 0, and do not widen a ranked tensor of their own kind."""

    def f(x, gain, step):
        return x * gain, step + 1, gain * step

    def make(gain, step):
        return torch.randn(3).half(), torch.tensor(gain), torch.tensor(step, dtype=torch.int32)

    check(f, make(0.5, 4), make(-2.0, 0))


def test_passthrough_repeated_and_unused():
    """An input returned as is, one result returned twice and an unused input all bind."""

    def f(a, ignored, b):
        total = a + b
        return total, b, total

    check(f, *[(torch.randn(2, 3), torch.randn(5), torch.randn(3)) for _ in range(2)])


def test_returns_mutated_buffer():
    """A buffer updated in place can be returned and carries its state to the next call."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(4))

        def forward(self, x):
            self.level.mul_(0.5).add_(x.mean(0))
            return x - self.level, self.level

    check(Smoother().eval(), *[(torch.randn(3, 4),) for _ in range(3)])


def test_nested_inputs_and_outputs():
    """Tuples, lists, dicts and None keep their structure going in and coming out."""

    def f(pair, extras):
        a, (b, c) = pair
        return {"z": [a + b, (c * extras["scale"],)], "a": {"diff": a - c, "absent": None}}

    def make(n):
        a, b, c = (torch.randn(n, 2) for _ in range(3))
        return (a, [b, c]), {"scale": torch.randn(2)}

    n = {0: Dim("n", min=1, max=5)}
    check(f, make(3), make(1), make(5), dynamic_shapes=((n, [n, n]), {"scale": None}))


def test_non_tensor_keyword_arguments():
    """Bool, float, str, None and tensor keywords are accepted in any order."""

    def f(x, *, offset, centre=False, gain=1.0, act="relu", mask=None):
        x = x - x.mean() if centre else x
        x = x if mask is None else x * mask
        return getattr(torch, act)(x * gain + offset)

    kwargs = {"act": "tanh", "mask": None, "gain": 0.25, "offset": torch.randn(4), "centre": True}
    check(f, *[(torch.randn(2, 4),) for _ in range(2)], kwargs=kwargs)


def test_float_compared_with_dynamic_size():
    """A float tensor is compared with a dynamic integer size without being truncated."""

    def f(x):
        return x > x.shape[0], x == x.shape[0]

    def make(n):
        return ((n + torch.tensor([-0.5, 0.0, 0.5])).repeat(n, 1),)

    check(f, make(4), make(1), make(8), dynamic_shapes=({0: Dim("n", min=1, max=8)},))


def test_strided_inputs_at_run_time():
    """A module compiled on a contiguous example reads channels-last and transposed inputs by stride."""
    inputs = [
        (torch.randn(2, 3, 5, 6),),
        (torch.randn(2, 5, 6, 3).permute(0, 3, 1, 2),),
        (torch.randn(2, 3, 6, 5).transpose(2, 3),),
    ]
    check(nn.Conv2d(3, 2, 3).eval(), *inputs, float32=TF32)


def test_size_arithmetic_feeds_view_and_expand():
    """numel, floor division and modulo of dynamic sizes, also when negative, shape view and expand."""

    def f(x):
        b, n, _ = x.shape
        corner = x[:1, 0, :1]
        return (
            x.view(x.numel()),
            x.view(x.numel() // 3, 3),
            x.view(b, n * 2, x.numel() // (b * n * 2)),
            corner.expand(n // 2, n % 3 + 2) * 2,
            corner.expand(-(-n // 3), (3 - n) % 4 + 2) + x.numel(),
        )

    dims = {0: Dim("b", min=1, max=4), 1: Dim("n", min=4, max=11)}
    sizes = [(2, 7), (1, 4), (3, 6), (4, 11)]
    check(f, *[(torch.randn(b, n, 6),) for b, n in sizes], dynamic_shapes=(dims,))
