"""PyTorch's `scan`, `associative_scan` and `map`."""

import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows

from tests.harness import TF32, check


class Recurrence(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)

    def forward(self, gate, drive, offset):
        def step(states, pair):
            state = self.mix(states[0]) * pair[0].sigmoid() + pair[1] + offset
            return (state, states[1] + 1), (state.tanh(), state.argmax(-1))

        first = torch.zeros_like(offset), torch.zeros((), dtype=torch.int64, device=gate.device)
        return scan(step, first, (gate, drive), reverse=True)


def test_scan_with_several_states_and_outputs():
    calls = [(torch.randn(t, b, 4), torch.randn(t, b, 4), torch.randn(b, 4)) for t, b in [(6, 2), (1, 3), (9, 2)]]
    check(Recurrence().eval(), *calls, shapes=["t=1..9,b=2..3,4", "t=1..9,b=2..3,4", "b=2..3,4"], float32=TF32)


def test_scan_with_a_step_that_pytorch_runs():
    def model(x):
        return scan(lambda state, row: ((state + row).sin(), state * 2), x[0] * 0, x)

    check(model, torch.randn(4, 3), torch.randn(7, 3), shapes=["2..9,3"], in_pytorch="aten.sin", fallback=True)


def test_map():
    check(lambda x, y: map_rows(lambda row, y: row.cumsum(0) + y, x, y), (torch.randn(4, 3), torch.randn(3)))


def test_associative_scan():
    def model(a, b):
        return associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), 1, True, "generic")

    check(model, *[(torch.rand(2, n), torch.randn(2, n)) for n in (5, 9)], shapes=["2,n=2..9"] * 2)


def test_scan_along_another_axis():
    def model(x):
        return scan(lambda state, row: (state * 0.5 + row, state - row), x[:, 0].clone(), x, dim=1)

    check(model, torch.randn(2, 5, 3), torch.randn(2, 8, 3), shapes=["2,2..9,3"])
