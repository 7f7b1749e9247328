"""A table that a model caches and regrows is a constant of one engine. Real state is still refused."""

import copy

import pytest
import torch
from torch import nn

import stretto
from stretto import StrettoError
from tests.harness import DEVICE, assert_same, sample


def waves(start, end, base=100.0):
    return (torch.arange(start, end)[:, None] * base ** -torch.linspace(0, 1, 4)).sin()


class Cached(nn.Module):
    def __init__(self, function, table, buffer=False):
        super().__init__()
        self.function, self.length = function, 8
        self.register_buffer("table", table, persistent=False) if buffer else setattr(self, "table", table)
        self.eval()

    def forward(self, x):
        return self.function(self, x, x.shape[0])


def remade(self, x, n):
    if n > self.length:
        self.length, self.table = n, waves(0, n)
    return x + self.table[:n]


def appended(self, x, n):
    if n > len(self.table):
        self.table = torch.cat([self.table, waves(len(self.table), n)])
    return x + self.table[:n]


def doubled(self, x, n):
    while len(self.table) < n:
        self.table = waves(0, 2 * len(self.table))
    return x + self.table[:n]


def relative(self, x, n):
    if len(self.table) < 2 * n - 1:
        self.table = waves(1 - n, n)
    middle = len(self.table) // 2
    return x.sum(0) + self.table[middle - n + 1 : middle + n]


def moved(self, x, n):
    self.table = self.table.to(x.device, x.dtype)
    return remade(self, x, n)


def pair(self, x, n):
    if n > self.length:
        self.length, self.table = n, (waves(0, n), -waves(0, n))
    return x * self.table[0][:n] + self.table[1][:n]


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("function", "table", "buffer"),
    [
        (remade, waves(0, 8), True),
        (appended, waves(0, 8), False),
        (appended, waves(0, 8), True),
        (doubled, waves(0, 8), False),
        (relative, waves(-7, 8), False),
        (moved, waves(0, 8), False),
        (pair, (waves(0, 8), -waves(0, 8)), False),
    ],
)
def test_a_table_that_grows_needs_one_engine(function, table, buffer):
    model = Cached(function, table, buffer)
    fast = stretto.compile(model, (sample(5, 4),), shapes=["1..40,4"], fallback=False)
    assert len(fast.report.engines) == 1
    assert model.table is table and model.length == 8
    for x in (sample(n, 4) for n in (5, 1, 9, 40, 8)):
        assert_same(fast(x.to(DEVICE)), copy.deepcopy(model)(x))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_table_whose_entries_depend_on_its_length_is_not_grown():
    def rescaled(self, x, n):
        if n > self.length:
            self.length, self.table = n, waves(0, n, 100.0 + n / 100)
        return x + self.table[:n]

    model = Cached(rescaled, waves(0, 8))
    fast = stretto.compile(model, (sample(5, 4),), shapes=["2..40,4"])
    for x in (sample(n, 4) for n in (5, 9, 40)):
        assert_same(fast(x.to(DEVICE)), copy.deepcopy(model)(x))


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("more", [lambda x: x, lambda x: torch.ones(1, 4), torch.rand_like])
def test_a_history_is_no_table(more):
    def remembers(self, x, n):
        self.table = torch.cat([self.table, more(x)])
        return x + self.table.sum(0)

    with pytest.raises(StrettoError, match="reads 'table' and then replaces it"):
        stretto.compile(Cached(remembers, waves(0, 8)), (sample(5, 4),), shapes=["2..40,4"])
