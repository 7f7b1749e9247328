"""Fourier transforms inside the engine. None of these tests allows for TF32."""

import pytest
import torch
from torch import fft

import stretto
from stretto.compiled import runner_of
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.reference import evaluate
from tests.harness import Fn, check, sample


def complex_sample(*shape):
    return torch.complex(sample(*shape), sample(*shape))


@pytest.mark.oldest
def test_each_kind_of_transform_at_a_dynamic_batch():
    def f(x, z):
        return (
            [fft.fft(x), fft.ifft(z, 7, 1), fft.rfft(x, 9, norm="ortho"), fft.irfft(z), fft.irfft(z, 5, 1)],
            [fft.hfft(z, norm="forward"), fft.ihfft(x), fft.rfft2(x), fft.irfft2(z, (4, 13)), fft.fftn(z, (3, -1))],
            [fft.ihfft2(x), fft.hfftn(z, dim=(2, 1)), fft.rfft((x * 3).long()), fft.rfft(x).angle()[..., ::3]],
        )

    check(f, *[(sample(b, 5, 6), complex_sample(b, 5, 6)) for b in (2, 1, 4)], shapes=["b=1..4,5,6"] * 2)


def test_lengths_that_vary():
    def f(x):
        spectrum = fft.rfft2(x, norm="ortho")
        return (
            fft.irfft2(spectrum * spectrum.abs(), x.shape[1:], norm="ortho"),
            fft.fft(x, 8),
            fft.fftshift(fft.ifft(x)),
        )

    check(f, sample(2, 5, 8), sample(2, 2, 3), sample(2, 12, 41), shapes=["2,2..12,3..41"])


def test_long_transforms_take_several_stages():
    def f(x):
        spectrum = fft.rfft(x, norm="ortho")
        return spectrum, fft.irfft(spectrum, 1030, norm="ortho"), fft.ifft(x, 1042, norm="ortho")

    fast = check(f, sample(2, 16000), sample(3, 16000), shapes=["1..3,16000"])
    assert sum(engine.plan_bytes for engine in fast.report.engines) < 40e6


@pytest.mark.parametrize("shape", ["4,400", "4,1024", "4,2..500"])
def test_precision_survives_products_that_truncate_to_tf32(shape):
    def truncate(layer, operands):
        if isinstance(layer.op, layers.MatMul):
            operands[:] = [
                (operand.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32) for operand in operands
            ]

    x = sample(4, 1024 if "1024" in shape else 400)
    fast = stretto.compile(Fn(lambda x: torch.view_as_real(fft.rfft(x, norm="ortho"))), (x,), shapes=[shape])
    (engine,) = runner_of(fast).program.variants[0].engines()
    (got,) = evaluate(engine.graph, [x], {"x[1]": 400}, truncate)
    torch.testing.assert_close(got, torch.view_as_real(fft.rfft(x.double(), norm="ortho")).float(), rtol=0, atol=5e-6)


@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:stft with return_complex=False")
def test_short_time_transforms_and_their_inverses():
    window = torch.hann_window(12)

    def f(x):
        spectrum = torch.stft(x, 16, 4, 12, window, return_complex=True)
        both = torch.stft(x[0] * 1j, 9, normalized=True, return_complex=True)
        return (
            [spectrum, both, torch.stft(x, 8, center=False, onesided=False, return_complex=False)],
            [torch.istft(spectrum * 2, 16, 4, 12, window), torch.istft(both, 9, normalized=True, return_complex=True)],
            torch.istft(spectrum, 16, 4, center=False, length=30),
        )

    check(f, sample(2, 50), sample(3, 20), sample(2, 99), shapes=["2..3,20..99"])


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch 2.11 cannot trace it, so Stretto refuses it there")
@pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal is shorter")
def test_an_inverse_short_time_transform_is_padded_to_a_longer_length():
    check(lambda x: torch.istft(x * 1j + x, 16, 4, center=False, length=40), sample(2, 9, 6))


@pytest.mark.parametrize(
    ("shape", "reason"), [("2053", "a prime factor of its length"), ("2..4000", "varies up to 4000")]
)
def test_a_length_that_needs_too_large_a_matrix_is_left_to_pytorch(shape, reason):
    (fallback,) = check(lambda x: fft.rfft(x), sample(2053), shapes=[shape], fallback=True).report.fallbacks
    assert reason in fallback.reason
