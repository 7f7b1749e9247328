"""Users' own ops, and the options that name ops and submodules."""

import pytest
import torch
from torch import Tensor, nn

import stretto
from stretto import extend
from tests.harness import DEVICE, TF32, Fn, assert_same, check


def define(name, mutates=(), **options):
    return torch.library.custom_op(f"flow::{name}", mutates_args=mutates, **options)


@define("on_cpu", device_types="cpu")
def on_cpu(x: Tensor, *, shift: int = 1) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(x.numpy() + shift), x[x > 0]


@on_cpu.register_fake
def _(x, *, shift=1):
    return torch.empty_like(x), x.new_empty(torch.library.get_ctx().new_dynamic_size(max=100))


@define("accumulate", ["total"])
def accumulate(x: Tensor, total: Tensor) -> Tensor:
    total += x
    return total * 2


accumulate.register_fake(lambda x, total: torch.empty_like(total))


@define("halve", ["parts"])
def halve(parts: list[Tensor]) -> None:
    for part in parts:
        part.div_(2)


@define("centre", ["x"])
def centre(x: Tensor, dim: int) -> None:
    x -= x.mean(dim, keepdim=True)


@extend.converts(centre)
def convert_centre(x, dim):
    if dim == 1:
        raise extend.Unsupported("it is shy of axis 1")
    return x - extend.reduce("sum", x, dim, keep=True) / x.shape[dim]


def ops_left(fast):
    return [fallback.op for fallback in fast.report.fallbacks]


def test_op_falls_back_between_engines():
    def forward(x):
        shifted, positive = on_cpu(x * 2, shift=3)
        return shifted.exp(), positive + 1

    fast = check(forward, torch.randn(4, 2), -torch.rand(1, 2), shapes=["1..4,2"], fallback=True)
    assert (len(fast.report.engines), ops_left(fast)) == (2, ["flow.on_cpu.default"])
    assert "on_cpu(x * 2" in fast.report.fallbacks[0].source


def test_ops_that_write_to_inputs_views_and_intermediates():
    def f(x, totals):
        before = totals + 0
        doubled = accumulate(x, totals[1])
        halve([doubled, x])
        return before, doubled, totals.sum()

    calls = [(torch.randn(n), torch.randn(3, n)) for n in (4, 2)]
    fast = check(f, *calls, shapes=["n=2..4", "3,n"], fallback=True)
    assert ops_left(fast) == ["flow.accumulate.default", "flow.halve.default"]


def test_converter_takes_an_op_or_declines_it():
    def f(x, dim):
        centre(x, dim)
        return x * 2

    check(f, (torch.randn(3, 4), 0), (torch.randn(5, 4), 0), shapes=["2..5,4"])
    fast = check(f, (torch.randn(3, 4), 1), fallback=True)
    assert [fallback.reason for fallback in fast.report.fallbacks] == ["it is shy of axis 1"]


def test_mistakes_in_converters_are_named():
    with pytest.raises(stretto.StrettoError, match="already has a converter"):
        extend.converts(torch.ops.flow.centre)(convert_centre)
    with pytest.raises(stretto.StrettoError, match="not an op overload"):
        extend.converts(torch.ops.aten.add)(convert_centre)

    @define("wrong")
    def wrong(x: Tensor) -> Tensor:
        return x + 1

    with pytest.raises(stretto.StrettoError, match="register_fake"):
        stretto.compile(Fn(lambda x: wrong(x)), (torch.ones(3),))
    wrong.register_fake(torch.empty_like)
    extend.converts(wrong)(lambda x: extend.narrow(x, 0, 0, 2))
    with pytest.raises(
        stretto.StrettoError, match=r"converter for flow.wrong.default failed .*shape \(2,\), not \(3,\)"
    ):
        stretto.compile(Fn(lambda x: wrong(x)), (torch.ones(3),))


def stack():
    return nn.Sequential(
        nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()), *[nn.ReLU() for _ in range(9)], nn.Softmax(-1)
    ).eval()


@pytest.mark.parametrize(
    ("pick", "left"),
    [
        (lambda model: "1", ["linear", "tanh"]),
        (lambda model: model[1], ["linear", "tanh"]),
        (lambda model: [nn.Linear, "aten::softmax"], ["linear", "linear", "softmax"]),
        (lambda model: {torch.ops.aten.tanh, torch.ops.aten.softmax.int}, ["tanh", "softmax"]),
    ],
)
def test_in_pytorch(pick, left):
    model = stack()
    fast = check(model, torch.randn(2, 4), in_pytorch=pick(model), fallback=True, float32=TF32)
    assert [op.split(".")[1] for op in ops_left(fast)] == left


def test_in_fp32_keeps_what_fp16_overflows():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).eval()
    nn.init.constant_(model[0].weight, 300)
    x = torch.full((1, 4), 300.0)
    assert not stretto.compile(model, (x,), precision="fp16")(x.to(DEVICE)).isfinite().all()
    check(model, x, precision="fp16", in_fp32=[model[0], "1"], float32=1e-2)


@pytest.mark.parametrize("wrong", ["1.7", "aten.conv2d", "", nn.Linear(4, 4), nn.Conv2d, 3])
def test_names_that_match_nothing(wrong):
    with pytest.raises(stretto.StrettoError, match="submodule"):
        stretto.compile(nn.Sequential(nn.Linear(4, 4)).eval(), (torch.randn(2, 4),), in_fp32=wrong)


def test_writing_op_in_a_program_that_is_already_functional():
    def f(x, totals):
        return accumulate(x, totals[1]) + totals

    x, totals = torch.randn(4), torch.randn(3, 4)
    fast = stretto.compile(torch.export.export(Fn(f), (x, totals.clone())).run_decompositions())
    ours = totals.to(DEVICE, copy=True)
    assert_same((fast(x.to(DEVICE), ours), ours), (f(x, totals), totals))
