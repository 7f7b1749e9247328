"""Float64 that only makes a table stays out of the engine's way."""

import pytest
import torch

from tests.harness import check, sample

RATES = 1e4 ** -torch.linspace(0, 1, 4, dtype=torch.float64)
STORED = torch.randn(3000, 8, dtype=torch.float64)


def places(count):
    return torch.arange(count, dtype=torch.float64)


def halves(x):
    angles = torch.outer(places(x.shape[0]), RATES)
    return torch.cat([angles, angles], -1).cos().to(x.dtype)


def interleaved(x):
    table, angles = torch.zeros(x.shape[0], 8), torch.arange(x.shape[0])[:, None] * RATES
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return table


def turns(x):
    angles = torch.einsum("m,d->md", places(x.shape[0]) + 1, RATES)
    return torch.view_as_real(torch.polar(torch.ones_like(angles), angles).to(torch.complex64)).flatten(1)


def grid(x):
    rows = (places(x.shape[0])[:, None] * RATES).sin()
    return torch.stack([rows, -rows]).flatten().view(-1, 8).flip(0).type_as(x)


def fixed(x):
    return (torch.arange(5000).double()[:, None] * RATES).sin().repeat_interleave(2, 1)[-x.shape[0] :].float()


def looked_up(x):
    return STORED[x.argmax(1)].float() + STORED[: x.shape[0]].float() + (places(x.shape[0])[:, None] * 0.1 > 0.3)


@pytest.mark.parametrize("table", [halves, interleaved, turns, grid, fixed, looked_up])
def test_a_table_has_float64s_precision_inside_one_engine(table):
    check(lambda x: x + table(x), sample(5, 8), sample(2, 8), sample(3000, 8), shapes=["2..3000,8"])


def test_a_table_whose_entries_change_with_its_size_is_left_to_pytorch():
    def f(x):
        steps = places(n := x.shape[0])
        tables = (
            steps / n,
            steps.flip(0).sin(),
            steps - steps.mean(),
            torch.cat([steps, steps]).sin()[n:],
            steps[-2:] * 2,
        )
        return [table.float() for table in (*tables, torch.arange(n, 2 * n).double().sin(), steps[-1] + steps)]

    check(f, sample(5), sample(2), sample(9), shapes=["2..9"], fallback=True)
