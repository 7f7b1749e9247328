"""Models that ask about a tensor's values: tests in Python, and sizes that come out of tensors."""

import io
import threading

import pytest
import torch
from torch import nn
from torch.ao import quantization

import stretto
from stretto.frontends.torch.library import equivalents
from tests.harness import TF32, Fn, check


def left_to_pytorch(fast):
    return [fallback.op for fallback in fast.report.fallbacks]


def test_a_decoder_is_given_any_mask():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True), 1).eval()
    masks = nn.Transformer.generate_square_subsequent_mask(4), torch.randn(4, 4)
    check(model, *[(torch.randn(2, 4, 8), torch.randn(2, 3, 8), mask) for mask in masks], float32=TF32)


def test_other_threads_and_later_calls_get_the_library_as_it_is():
    is_causal, mask = nn.modules.transformer._detect_is_causal_mask, nn.Transformer.generate_square_subsequent_mask(3)
    answers = []
    with equivalents():
        thread = threading.Thread(target=lambda: answers.append(is_causal(mask)))
        thread.start()
        thread.join()
        answers.append(is_causal(mask))
    assert [*answers, is_causal(mask)] == [True, False, True]


def test_fake_quantize_modules():
    per_channel = quantization.default_per_channel_weight_fake_quant()
    model = nn.Sequential(quantization.default_fake_quant(), per_channel, quantization.default_fake_quant())
    model(torch.randn(3, 50))
    model.apply(quantization.disable_observer)
    model[2].disable_fake_quant()
    check(model.eval(), torch.randn(3, 4), torch.randn(3, 9), shapes=["3,1..9"], fallback=True)


class Initialized(nn.Module):
    """Takes its offset from the first batch that it sees."""

    def __init__(self, read):
        super().__init__()
        self.read = read
        self.register_buffer("ready", torch.tensor(0))
        self.register_buffer("offset", torch.zeros(3))
        self.eval()

    def forward(self, x):
        if not self.read(self.ready):
            self.offset.copy_(x.mean(0))
            self.ready.fill_(1)
        return x - self.offset


@pytest.mark.parametrize("read", [bool, int, lambda flag: flag.item() == 1])
def test_a_tested_buffer_must_not_change(read):
    model, x, file = Initialized(read), torch.randn(4, 3), io.BytesIO()
    with pytest.raises(stretto.StrettoError, match=r"tests 'ready' in Python \(.*test_values.py"):
        stretto.compile(model, (x,))
    model(x)
    check(model, x).save(file)
    fast = stretto.load(io.BytesIO(file.getvalue()))
    fast.swap_weights(model.state_dict() | {"offset": torch.ones(3)})
    torch.testing.assert_close(fast(x).cpu(), x - 1)
    with pytest.raises(stretto.StrettoError, match="tests 'ready'"):
        fast.swap_weights(Initialized(read))


def written_through_a_view(x):
    flags = torch.zeros(2)
    flags[0] += x.sum()
    return x if flags.sum() > 0 else -x


@pytest.mark.parametrize("model", [written_through_a_view, lambda x: x if torch.rand(()) > 0.5 else -x])
def test_tests_on_inputs_and_on_chance_are_refused(model):
    with pytest.raises(stretto.StrettoError, match="does not export"):
        stretto.compile(Fn(model), (torch.ones(3),))


def test_counts_that_are_clamped_bound_the_repeats():
    convolve = nn.Conv1d(4, 2, 3)

    def model(x, duration):
        return convolve(x.repeat_interleave(duration.exp().round().clamp(1, 4).long() + 1, dim=0).T)

    calls = [(torch.randn(n, 4), torch.randn(n) + shift) for n, shift in [(5, 0), (2, -9), (12, 9)]]
    fast = check(model, *calls, shapes=["n=2..12,4", "n=2..12"], fallback=True, float32=TF32)
    assert left_to_pytorch(fast) == ["aten.repeat_interleave.self_Tensor"]


@pytest.mark.parametrize(
    "count",
    [
        lambda x: (x.sigmoid() * 3).ceil().long().sum(),
        lambda x: (9 - x.abs().clamp(max=7.5).int()).max(),
        lambda x: torch.where(x > 0, 2, x.long() % 3).cumsum(0)[-1],
    ],
)
def test_a_number_that_is_read_keeps_its_bound(count):
    calls = torch.randn(3), torch.full((6,), 99.0), torch.full((2,), -99.0)
    fast = check(lambda x: torch.arange(count(x).item()) * x[0], *calls, shapes=["2..6"], fallback=True)
    assert left_to_pytorch(fast) == ["aten.item.default"]


def test_a_write_after_the_clamp_ends_its_bound():
    def model(x):
        counts = x.long().clamp(1, 2)
        counts[0] += 20
        return x.repeat_interleave(counts) * 2

    check(model, torch.randn(3), fallback=True)


def test_bins_of_clamped_labels():
    fast = check(lambda x: torch.bincount(x.clamp(0, 5)) * 2, torch.tensor([9, 1]), torch.tensor([0, 1]), fallback=True)
    assert left_to_pytorch(fast) == ["aten.bincount.default"]


def test_sizes_stored_in_a_tensor_come_out_as_sizes():
    def model(x):
        levels = [x, x[:, ::2, ::2]]
        shapes = torch.as_tensor([level.shape[1:] for level in levels], dtype=torch.long, device=x.device)
        starts = torch.cat([shapes.new_zeros(1), shapes.prod(1).cumsum(0)[:-1]]).tolist()
        flat = torch.cat([level.flatten(1) for level in levels], 1)
        parts = flat.split([height * width for height, width in shapes], 1)
        grids = [part.reshape(2, height, width).cumsum(1) for part, (height, width) in zip(parts, shapes, strict=True)]
        return grids, flat[:, starts[1] :], torch.arange(shapes[1, 0].item())

    check(model, torch.randn(2, 5, 6), torch.randn(2, 9, 4), shapes=["2,4..9,4..9"])
