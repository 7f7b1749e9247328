import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto.compiled import runner_of
from stretto.frontends.torch.capture import capture
from stretto.frontends.torch.source import prepare
from stretto.graph.passes.schedule import optimize
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.quirks.confused_kernels import confused_kernels
from tests.core.test_rewrites import layers_of
from tests.harness import TOLERANCE, Fn, check, sample

HALF = TOLERANCE[torch.float16]


def product_types(fast):
    return [layer.outputs[0].dtype for layer in layers_of(fast, layers.MatMul)]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_products_narrow_and_the_interface_does_not(precision, dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.ReLU(), nn.Linear(16, 4), nn.Softmax(-1)).eval()
    fast = check(model, sample(3, 8), precision=precision, float32=TOLERANCE[getattr(torch, dtype)])
    assert product_types(fast) == [dtype, dtype]


@pytest.mark.parametrize("shapes", [None, ["1..4,3,8..16,8"]])
@pytest.mark.parametrize(
    ("classes", "precision", "types"),
    [(10, "fp16", ["float32"] * 2), (70_000, "fp16", ["float16"] * 2), (10, "bf16", ["bfloat16"] * 2)],
)
def test_a_small_head_on_pooled_rows_sums_in_float32(classes, precision, types, shapes):
    body = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(16, 64), nn.Hardswish(), nn.Linear(64, classes)).eval()
    fast = check(model, sample(2, 3, 8, 8), shapes=shapes, precision=precision, float32=TOLERANCE[torch.bfloat16])
    assert product_types(fast) == types
    assert [layer.outputs[0].dtype != "float32" for layer in layers_of(fast, layers.Conv)] == [True]


def test_a_gate_on_pooled_rows_is_no_head():
    gate, project = nn.Linear(8, 8), nn.Linear(8, 8)
    model = Fn(lambda x: project(x * gate(x.mean(1)).sigmoid()[:, None]))
    model.layers = nn.ModuleList([gate, project]).eval()
    assert product_types(check(model, sample(2, 9, 8), precision="fp16", float32=HALF)) == ["float16"] * 2


def test_what_would_overflow_float16_stays_wide():
    def model(x, w):
        h = F.linear(x, w)  # About 3000.
        rms = h * (h.pow(2).mean(-1, keepdim=True) + 1e-12).rsqrt()
        hidden = h.masked_fill(x > 0, torch.finfo(torch.float32).min)
        return rms, (h * h).sum(), h.abs().sum(), F.layer_norm(h, (64,)), hidden, h * 1e5, (h / 200).exp().log()

    check(model, (sample(2, 64).sign() * 3000, torch.eye(64)), precision="fp16", float32=HALF)


@pytest.mark.parametrize("updates", [False, True])
def test_the_models_own_casts_are_respected(updates):
    def model(x, w, count):
        if updates:  # The graph is then functionalised, which must not lose the casts.
            count.add_(1)
        h = F.linear(x, w)
        return h.float() @ h.float().T, h.float() * 100

    fast = check(model, (sample(2, 8).sign() * 1000, torch.eye(8), torch.ones(1)), precision="fp16", float32=HALF)
    assert product_types(fast) == ["float16", "float32"]


def test_an_additive_mask_of_the_lowest_float_still_hides_nothing_from_a_fully_masked_row():
    def model(q, mask):
        return F.scaled_dot_product_attention(q * 0, q, q, mask)

    mask = torch.zeros(4, 4).masked_fill(torch.ones(4, 4).triu().bool(), torch.finfo(torch.float32).min)
    check(model, (sample(1, 2, 4, 16), mask), precision="fp16", float32=HALF)


def decoders():
    """Ways to turn offsets [1, 6400, 4] into positions in a picture of 640 by 640."""
    cells = torch.cartesian_prod(torch.arange(80), torch.arange(80))
    grid, strides, priors = cells + 0.5, torch.full((6400, 1), 8.0), torch.rand(6400, 2)
    ramp, mix = torch.arange(640.0).expand(1, 1, 2, 640) % 2, torch.eye(1)

    def looked_up(t):  # The positions reach the result only through another layer.
        places = (t[None, ..., :2] + grid) / 41 - 1
        return F.linear(F.grid_sample(ramp, places, padding_mode="border", align_corners=False)[..., None], mix)

    return {
        "distances": lambda t: torch.cat([grid - t[..., :2], grid + t[..., 2:]], -1) * strides,
        "cells": lambda t: (t[..., :2] * 2 - 0.5 + cells) * 8,
        "priors": lambda t: (priors + t[..., :2] * 0.125) * 640,
        "shares": lambda t: t.sigmoid() * 637 + 3,
        "sampling": looked_up,
    }


@pytest.mark.parametrize("name", decoders())
def test_coordinates_stay_in_float32(name):
    decode, weight = decoders()[name], torch.eye(4)
    x = torch.rand(1, 6400, 4).half().float()  # The product is then exact, so any error is the decoding's.
    fast = stretto.compile(Fn(lambda x: decode(F.linear(x, weight))), (x,), precision="fp16")
    assert set(product_types(fast)) == {"float16"}
    assert (fast(x) - decode(x)).abs().max() < 0.01


def test_the_tables_and_scales_of_ordinary_layers_do_not_widen_them():
    table, gain, kernel = torch.randn(6, 16) * 10, torch.rand(6, 1, 1), torch.randn(6, 6, 1, 1)
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True).eval()
    w = torch.randn(16, 16)

    def model(x):
        tokens = F.linear(x, w) * 16 + table
        maps = F.conv2d(block(tokens).unflatten(2, (4, 4)), kernel)
        return (
            tokens,
            maps * maps.sigmoid() + F.relu6(maps + 3) / 6 * gain,
            F.layer_norm(F.linear(x, w.T) + table, (16,)),
        )

    graph = capture(prepare(Fn(model), (sample(2, 6, 16),), None, None, None)).paths[0].graph
    narrowed = optimize(graph, torch.float16, lambda node: False)
    wide = [node for node in narrowed.nodes if any(var.dtype == torch.float32 for var in node.outputs)]
    assert [node.origin.name for node in wide] == ["output"] * 3


def round_trips(dtype):
    """Models in which work in float32 lies between half-typed products, and their input's shape."""
    w, b = torch.randn(16, 16).to(dtype) / 4, torch.randn(16).to(dtype)
    kernel = torch.randn(16, 16, 3, 3) / 12
    norm = nn.BatchNorm1d(16).eval()
    norm.running_mean.normal_()
    return {
        "residual": (lambda x: F.linear((F.linear(x.to(dtype), w, b).relu() + x.sin()).to(dtype), w.T), (16,)),
        "norm": (lambda x: F.linear(norm(F.linear(x.to(dtype), w, b)).relu(), w), (16,)),
        "scalars": (lambda x: F.linear(F.elu(F.linear(x.to(dtype), w, b)) + 0.1, w), (16,)),
        "convolution": (lambda x: F.conv2d(x.to(dtype).relu().float(), kernel).to(dtype), (16, 6, 6)),
        "affine": (lambda x: (F.conv2d(x.to(dtype), kernel.to(dtype)) * x[..., 2:, 2:]).to(dtype), (16, 6, 6)),
    }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", round_trips(torch.float16))
def test_float32_work_between_half_products(name, dtype):
    model, shape = round_trips(dtype)[name]
    check(model, sample(2, *shape), sample(1, *shape), shapes=[["1..3", *shape]])


class Gated(torch.nn.Module):
    """Two depthwise convolutions that TensorRT fuses alike, of which one feeds a gate."""

    def __init__(self):
        super().__init__()
        conv = torch.nn.Conv2d
        self.down, self.widen, self.mix = conv(32, 32, 5, 2, 2, groups=32), conv(32, 64, 1), conv(64, 64, 1)
        self.first, self.second = (conv(64, 64, 5, padding=2, groups=64) for _ in range(2))
        self.gates, self.last = torch.nn.ModuleList(conv(n, n, 1) for n in (32, 64)), conv(64, 8, 3)
        self.gains = torch.nn.Parameter(torch.rand(4, 1) + 2)

    def forward(self, x):
        def gated(x, index):
            return x * self.gates[index](x.mean((2, 3), keepdim=True)).sigmoid()

        def active(x, index):
            return torch.nn.functional.hardswish(x) * self.gains[index] + self.gains[index] / 10

        x = gated(active(self.first(active(self.widen(gated(self.down(x), 0)), 0)), 1), 1)
        return self.last(active(self.second(active(self.mix(x), 2)), 3))


@pytest.mark.oldest
def test_fused_kernels_that_tensorrt_would_confuse_are_kept_apart():
    calls = [sample(b, 32, h, w).half() for b, h, w in [(2, 8, 12), (1, 32, 32)]]
    fast = check(Gated().half().eval(), *calls, shapes=["1..4,32,8..32/2,8..32/2"])
    (engine,) = runner_of(fast).program.variants[0].engines()
    assert confused_kernels(processes._build(engine.graph, runner_of(fast).program.tensorrt)) == {(5, 5, 64)}
    assert not confused_kernels(engine.plan)


@pytest.mark.gpu
def test_a_fault_that_is_not_known_is_found_by_trying_the_engine(monkeypatch):
    monkeypatch.setattr(processes, "confused_kernels", lambda plan: set())
    calls = [sample(b, 32, h, w).half() for b, h, w in [(2, 8, 12), (1, 32, 32)]]
    fast = check(Gated().half().eval(), *calls, shapes=["1..4,32,8..32/2,8..32/2"], cache=False)
    assert len(fast.report.engines) > 1 and "gave wrong results" in fast.report.notes[0]
