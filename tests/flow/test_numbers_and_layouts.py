"""Complex numbers, regions that switch a mode, and ops that read memory."""

import pytest
import torch
from torch import nn

import stretto
from tests.harness import DEVICE, TF32, Fn, assert_same, check


def z(*shape):
    return torch.randn(shape, dtype=torch.complex64)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(16.0), torch.rand(4))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))
        self.eval()

    def forward(self, x, positions):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        tables = self.turns[: x.shape[1]], self.turns[positions]
        return [torch.view_as_real(pairs * t.view(1, -1, 1, 4)).flatten(3).type_as(x) for t in tables]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rotary_embedding(dtype):
    calls = [(torch.randn(b, n, 2, 8).to(dtype), torch.randperm(16)[:n]) for b, n in [(2, 5), (1, 1), (3, 16)]]
    assert len(check(Rotary(), *calls, shapes=["1..3,n=1..16,2,8", "n"]).report.engines) == 1


def test_complex_inputs_outputs_and_arithmetic():
    def f(a, b, x):
        return (
            a * b + 2, a - b.conj() * 1j, torch.add(a, x, alpha=2), x * a, a / b, a / x, 3 / (b * 1e25),
            -a.T, a.abs(), b.angle(),
            (a * 0.1).exp(), a.real - a.imag, torch.complex(x, x[0]), torch.polar(x.abs(), x), torch.cat([a, x]),
            torch.stack([a, a * a], -1), a.sum(0), a.mean(), torch.where(x > 0, a, x), x.to(torch.complex64),
            a[1:, ::2], torch.zeros_like(a), a, a.flip(0).unsqueeze(1).expand(-1, 2, -1),
        )  # fmt: skip

    calls = [(z(n, 3), z(3).conj(), torch.randn(n, 3)) for n in (4, 2)]
    check(f, *calls, shapes=["n=2..4,3", "3", "n,3"], float32=1e-4)
    check(lambda a, b: a @ b, (z(2, 3), z(3, 4)), float32=2 * TF32)


def test_complex_values_cross_to_pytorch_and_back():
    def f(x, total):
        spectrum = torch.fft.rfft(x * 2)
        total += spectrum[0]
        return torch.fft.irfft(spectrum * spectrum.conj()) + 1

    fast = check(
        f, (torch.randn(2, 8), z(5)), fallback=True, in_pytorch=["aten.fft_rfft", "aten.fft_irfft"], float32=1e-4
    )
    assert [fallback.op for fallback in fast.report.fallbacks] == ["aten.fft_rfft.default", "aten.fft_irfft.default"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.eval()

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = self.first(x).relu()
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                wide = (x * 1001).sin()
            narrow = self.second(narrow + wide)
        with torch.enable_grad():
            return narrow, wide + 1


def test_regions_inside_a_model():
    check(Mixed(), torch.randn(2, 4), torch.randn(1, 4), shapes=["1..3,4"], float32=1e-3)


def test_autocast_around_a_compile():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).eval(), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        fast, expected = stretto.compile(model, (x,), fallback=False), model(x)
    assert expected.dtype == torch.bfloat16
    assert_same(fast(x.to(DEVICE)), expected)


def test_as_strided_reads_the_memory_behind_a_view():
    def f(x):
        y = x.t() * 2  # Laid out by columns.
        part = (x + 1)[1:, 1:]
        windows = x.as_strided((x.shape[0], 2, 3), (x.stride(0), x.stride(1), x.stride(1)))
        return (
            y.as_strided((2, 2), (1, 3)),
            part.as_strided((3,), (1,)),
            part.as_strided((3,), (2,), 0),
            windows,
            y.stride(1),
        )

    check(f, torch.randn(3, 4), torch.randn(5, 4), shapes=["2..5,4"])


def test_writing_through_strides():
    def f(x):
        y = x.t() * 2
        y.as_strided((3,), (5,)).add_(10)
        return y, x.clone().fill_diagonal_(3)

    check(f, torch.randn(3, 4))


def test_fixed_strides_on_an_input_follow_the_callers_layout():
    def f(x):
        return x.as_strided((2, 2), (1, 2)) + 1

    fast = stretto.compile(Fn(f), (torch.randn(3, 4),))
    for x in (torch.randn(4, 3, device=DEVICE).t(), torch.randn(5, 4, device=DEVICE)[2:]):
        assert_same(fast(x), f(x))


def test_viewing_bits_as_another_dtype():
    def f(x):
        y = x.t().contiguous() * 2
        return y.view(torch.int32) + 1, y.view(torch.uint8).sum(), y[1:].view(torch.int16), x.view(torch.int64)

    fast = check(f, torch.randn(3, 4), fallback=True)
    x = torch.randn(4, 3, device=DEVICE).t()
    assert_same(fast(x), f(x.contiguous()))


def test_kron_keeps_sizes_dynamic():
    calls = [(torch.randn(n, 3), torch.randn(m)) for n, m in [(2, 4), (30, 1)]]
    assert len(check(lambda a, b: torch.kron(a, b), *calls, shapes=["1..30,3", "1..30"]).report.engines) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.view_as_complex(x),
        lambda x: torch.view_as_real(torch.view_as_complex(x * 2)),
        lambda x: torch.complex(x[:, 0], x[:, 1]),
        lambda x: torch.stack(x.unbind(1), 1),
        lambda x: torch.cat(x.split(1, 1), 1),
        lambda x: torch.cat(x.split(3)),
        lambda x: torch.stack((x * 2).unbind(1), 1),
        lambda x: torch.stack(x.unbind(1), 1) * 2,
        lambda x: torch.stack(x.unbind(1)[::-1], 1),
    ],
)
def test_parts_that_are_joined_again(f):
    check(f, torch.randn(5, 2), torch.randn(5, 2))


def test_views_between_real_and_complex_reach_pytorch():
    def f(a, x):
        return torch.view_as_real(a), torch.fft.fft(torch.view_as_complex(x)), torch.fft.rfft(torch.view_as_real(a))

    check(f, (z(3), torch.randn(4, 2)), fallback=True, in_pytorch=["aten.fft_fft", "aten.fft_rfft"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float32_residual_between_half_products(dtype):
    first, second = (nn.Linear(16, 16).to(dtype) for _ in range(2))

    class Block(nn.ModuleList):
        def forward(self, x):
            return self[1]((self[0](x.to(dtype)).relu() + x.sin()).to(dtype))

    check(Block([first, second]).eval(), torch.randn(2, 16), shapes=["1..3,16"])
