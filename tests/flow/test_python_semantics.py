"""Where a plain export would differ from Python, and Stretto's trace does not."""

import dataclasses
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto.frontends.torch.source import prepare
from stretto.frontends.torch.trace import trace
from tests.harness import DEVICE, TF32, Fn, assert_same, check, sample


class Weighted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.tensor([-3.0, 0.5, 2.0]))
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def assigns(self, x):
    earlier = self.w[:2]
    self.w.data = self.w.clamp(-1, 1) * 0.5
    return x * self.w, earlier + 0


def swaps_and_restores(self, x):
    exact, self.w.data = self.w.data, self.w.data.sign()
    y = x * self.w
    self.w.data = exact
    return y + self.w


def writes(self, x):
    self.w.data.mul_(0.5)
    self.w.data[0] = 1
    return x * self.w


def rebinds_an_input_and_a_result(self, x):
    x.data = x + 1
    y = x * 2
    y.data = y[:2].round().long()
    return y


@pytest.mark.parametrize("function", [assigns, swaps_and_restores, writes, rebinds_an_input_and_a_result])
def test_data(function):
    check(Weighted(function), *sample(2, 3))


def grows(self, x):
    self.w.data = self.w.repeat(2)
    return x + self.w.sum()


def assigns_to_no_buffer(self, x):
    self.plain.data = self.plain * 2
    return x + self.plain


def writes_to_no_buffer(self, x):
    self.plain.data.mul_(2)
    return x + self.plain


@pytest.mark.parametrize("function", [grows, assigns_to_no_buffer, writes_to_no_buffer])
def test_data_that_cannot_be_kept_is_refused(function):
    model = Weighted(function)
    model.plain = torch.ones(3)
    with pytest.raises(stretto.StrettoError, match=r"py:\d+: self.\w+.data"):
        stretto.compile(model, sample(3))
    assert model.plain.tolist() == [1, 1, 1]


def test_writes_through_views_that_no_schema_declares():
    def f(x):
        a, b, c, d, e, g = (x + n for n in range(6))
        torch.einsum("ii->i", a).zero_()
        torch.atleast_3d(b).mul_(2)
        torch.broadcast_tensors(c, x)[0].neg_()
        F.dropout(d, 0.5, training=False).add_(1)
        e.type_as(x).sum_to_size(3, 3).sub_(1)
        transposed = torch.einsum("ij->ji", g)
        g[0] = 7
        return a, b, c, d, e, transposed

    def through_dropout(x):
        y = x + 1
        return F.dropout(y, 0.5, training=False).relu_() + y

    check(f, sample(3, 3))
    check(through_dropout, sample(9))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_transformer_encoder_zeroes_padded_rows(mask_check):
    layer, norm = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    model = nn.TransformerEncoder(layer, 1, norm, mask_check=mask_check).eval()
    padded, holed = torch.tensor([[[0, 0, 0, 0], [0, 0, 1, 1]], [[0, 1, 0, 0], [0, 0, 0, 1]]]).bool()
    check(model, *((sample(2, 4, 8), None, mask) for mask in (padded, holed)), float32=TF32)


@functools.lru_cache(4)
def cached_table(width):
    return torch.arange(float(width))


TABLES = {}
TABLE = None


class Caching(nn.Module):
    tables = {}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.holder, self.made = types.SimpleNamespace(table=None), functools.cache(lambda: torch.ones(4))
        self.eval()

    def forward(self, x):
        global TABLE
        if TABLE is None:
            TABLE = torch.full((4,), 2.0)
        if self.holder.table is None:
            self.holder.table = torch.full((4,), 3.0)
        x = x + TABLES.setdefault(4, torch.full((4,), 4.0)) + self.tables.setdefault(4, torch.full((4,), 5.0))
        return x + cached_table(4) + self.made() + TABLE + self.holder.table


def test_no_cache_keeps_a_fake_tensor():
    model, x = Caching(), torch.zeros(2, 4)
    fast = stretto.compile(model, x, shapes=["1..3,4"])
    assert type(model(x)) is torch.Tensor
    assert model(x)[0].tolist() == fast(x[:1])[0].tolist() == [15, 16, 17, 18]


def test_global_hooks_run_once():
    model, x = nn.Sequential(nn.Tanh(), Fn(lambda x: torch.special.entr(x.abs()))), sample(3)
    before, after = (
        nn.modules.module.register_module_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    )
    with before(lambda module, args: args[0] * 0.5), after(lambda module, args, result: result + 1):
        fast = check(model.eval(), x)
        with fast.register_forward_hook(lambda module, args, result: -result):
            assert_same(fast(x), -model(x))


def test_numbers_wrap_to_a_narrow_tensors_type():
    def f(x, small, wide):
        tests = x == -1, x < -2, x >= 257, x != wide, small > 128, x == -1.0, x == x.shape[0] - 5, torch.isin(x, -1)
        return tests, x.clamp(max=-2), x // -2, x % -2, x.maximum(wide), x / -1, x == wide[None]

    check(f, (torch.tensor([0, 1, 254, 255]).byte(), torch.tensor([-128, 127]).char(), torch.tensor(-1)))


def test_nearest_exact_rounds_as_the_kernel_does():
    def f(x):
        def resized(x, *size, **options):
            return F.interpolate(x, *size, **options, mode="nearest-exact")

        return resized(x[0], 41), resized(x, (3, 41)), resized(x, (83, 47)), resized(x[0], scale_factor=20.5)

    x = torch.arange(16.0).view(1, 1, 4, 4)
    check(f, x[..., :2, :2])
    check(f, x[..., :2, :3], x[..., :2, :2], x[..., :2, :], shapes=["1,1,2,2..4"])


def results_on_two_devices(x):
    return x + 1, {"zeros": torch.zeros_like(x, device="cpu")}


def test_a_result_made_on_the_cpu_is_marked(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)  # It does not know the meta device.
    source = prepare(Fn(results_on_two_devices), sample(2), None, None, None)
    tree = trace(dataclasses.replace(source, device=torch.device("meta")), {}).tree
    assert (tree.children[0].context, tree.children[1].children[0].context) == (None, "cpu")


@pytest.mark.gpu
def test_a_result_made_on_the_cpu_stays_there():
    x = sample(2).to(DEVICE)
    fast = stretto.compile(Fn(results_on_two_devices), x)
    for _ in range(8):  # Later calls replay a CUDA graph.
        moved, made = fast(x)
        assert moved.is_cuda and made["zeros"].is_cpu
