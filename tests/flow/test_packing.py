"""Packed sequences."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import stretto
from tests.harness import TF32, Fn, assert_same, check

SHAPES = ["b=1..4,2..9,4", "b=1..4"]


def batches(*lengths):
    return [(torch.randn(len(rows), steps, 4), torch.tensor(rows)) for steps, rows in lengths]


class Packed(nn.Module):
    def __init__(self, network, whole=True, between=lambda packed: packed):
        super().__init__()
        self.network, self.whole, self.between = network, whole, between
        self.eval()

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, last = self.network(self.between(packed))
        return pad_packed_sequence(output, True, -1.0, x.shape[1] if self.whole else None), last


CALLS = batches((6, [3, 5, 1]), (2, [2]), (9, [4, 9, 9, 2]))


def test_each_row_stops_at_its_own_length():
    model = Packed(nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3))
    check(model, *CALLS, shapes=SHAPES, float32=TF32)


def test_padding_may_hold_anything_and_a_fixed_batch_may_have_any_length():
    calls = batches((6, [3, 5]), (9, [9, 1]))
    calls[0][0][0, 3:] = torch.nan
    check(Packed(nn.GRU(4, 3, bidirectional=True)), *calls, shapes=["2,2..9,4", "2"], float32=TF32)


def test_the_longest_row_decides_the_length():
    fast = check(Packed(nn.RNN(4, 3, bias=False), whole=False), *CALLS, shapes=SHAPES, fallback=True, float32=TF32)
    assert [fallback.op for fallback in fast.report.fallbacks] == ["aten.item.default"]


@pytest.mark.parametrize("between", [lambda p: p._replace(data=p.data.flip(0)), lambda p: (p.data.mul_(2), p)[1]])
def test_the_model_may_work_on_the_packed_data(between):
    check(Packed(nn.GRU(4, 3), between=between), *CALLS, shapes=SHAPES, fallback=True, float32=TF32)


def test_first_states_and_a_packed_result():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 3)

        def forward(self, short, long, state):
            return self.lstm(pack_sequence([short, long], enforce_sorted=False), (state, -state))

    check(Model().eval(), (torch.randn(2, 4), torch.randn(5, 4), torch.randn(1, 2, 3)), fallback=True, float32=TF32)


def test_left_to_pytorch_and_saved():
    model, file = Packed(nn.LSTM(4, 3, bidirectional=True)), io.BytesIO()
    check(model, *CALLS, shapes=SHAPES, in_pytorch="network", fallback=True, float32=TF32).save(file)
    with torch.no_grad():
        assert_same(stretto.load(io.BytesIO(file.getvalue()))(*CALLS[2]), model(*CALLS[2]), TF32)


def test_too_short_a_total_length_is_refused():
    model = Fn(lambda x, n: pad_packed_sequence(pack_padded_sequence(x, n), total_length=3)[0])
    fast = check(model, (torch.randn(5, 2), torch.tensor([3, 1])), fallback=True)
    with pytest.raises(stretto.StrettoError):
        fast(torch.randn(5, 2), torch.tensor([4, 1]))


def test_a_packed_input_is_refused():
    with pytest.raises(stretto.StrettoError, match="did not pack itself"):
        stretto.compile(nn.GRU(4, 3).eval(), (pack_sequence([torch.randn(3, 4)]),), {})
