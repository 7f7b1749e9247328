import pytest
import torch
from torch import nn

import stretto
from tests.harness import TF32, check


class Together(nn.ModuleList):
    def forward(self, x):
        return [network(x) for network in self]


@pytest.mark.oldest
def test_every_kind_at_dynamic_batch_and_length_in_one_engine():
    model = Together([
        nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.5),
        nn.LSTM(4, 5, bias=False, proj_size=3, batch_first=True),
        nn.GRU(4, 3, 2, bidirectional=True, batch_first=True),
        nn.RNN(4, 3, bias=False),
        nn.RNN(4, 2, nonlinearity="relu", bidirectional=True),
    ]).eval()  # fmt: skip
    calls = [torch.randn(a, b, 4) for a, b in [(3, 2), (1, 1), (9, 6), (1, 6)]]
    fast = check(model, *calls, shapes=["1..9,1..6,4"], float32=TF32)
    assert len(fast.report.engines) == 1


def test_given_states_without_a_batch():
    calls = [(torch.randn(n, 4), (torch.randn(2, 3), torch.randn(2, 3))) for n in (5, 1, 40)]
    fast = check(nn.LSTM(4, 3, 2).eval(), *calls, shapes={"input": "1..40,4"}, float32=TF32)
    assert len(fast.report.engines) == 1


@pytest.mark.parametrize("shapes", [None, {"input": "1..9,b=1..3,4", "hx[0]": "1,b,3", "hx[1]": "1,b,3"}])
def test_given_states(shapes):
    sizes = [(5, 1), (9, 3), (1, 2)] if shapes else [(5, 1)]
    calls = [(torch.randn(n, b, 4), (torch.randn(1, b, 3), torch.randn(1, b, 3))) for n, b in sizes]
    check(nn.LSTM(4, 3).eval(), *calls, shapes=shapes, float32=TF32)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_tiny_network_on_one_sequence_makes_no_giant_kernel(kind):
    fast = check(kind(4, 5).eval(), torch.randn(5, 1, 4), float32=TF32)
    assert fast.report.engines[0].plan_bytes < 3 << 20  # As elementwise work, the products made over 12 MiB of source.


def test_cells():
    model = Together([nn.LSTMCell(4, 3), nn.GRUCell(4, 3), nn.RNNCell(4, 3), nn.RNNCell(4, 3, False, "relu")])
    check(model.eval(), torch.randn(2, 4), torch.randn(1, 4), shapes=["1..3,4"], float32=TF32)


def test_half_weights():
    check(Together([nn.LSTM(4, 8), nn.GRU(4, 8)]).eval().half(), torch.randn(6, 2, 4).half())


def test_left_to_pytorch_at_any_length():
    calls = torch.randn(3, 2, 4), torch.randn(7, 2, 4)
    fast = check(nn.LSTM(4, 3).eval(), *calls, shapes=["2..7,2,4"], in_pytorch="aten.lstm", fallback=True, float32=TF32)
    assert [fallback.op for fallback in fast.report.fallbacks] == ["aten.lstm.input"]


@pytest.mark.gpu
def test_model_on_the_gpu():
    model, x = Together([nn.LSTM(4, 8), nn.GRUCell(4, 8)]).eval().cuda(), torch.randn(6, 4, device="cuda")
    fast = stretto.compile(model, (x,), shapes=["2..9,4"], fallback=False)
    torch.testing.assert_close(fast(x[:4]), model(x[:4]), atol=TF32, rtol=TF32)
