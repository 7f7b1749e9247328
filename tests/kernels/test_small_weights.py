"""The kernels read weights that are stored in 8 or 4 bits, and widen them in registers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stretto.errors import StrettoError
from stretto.graph.passes import small_weights
from stretto.targets.kernels.blocks import bucket, tiles
from stretto.targets.kernels.blocks.linears import find_linears
from stretto.targets.kernels.blocks.values import Product
from stretto.targets.kernels.blocks.weights import Packed, laid_out
from stretto.targets.kernels.compiling import compile_kernel
from stretto.targets.kernels.kernel import Launch
from tests.kernels.on_kernels import RANGES, OnKernels, prefer_kernels
from tests.kernels.stacks import in_bucket
from tests.kernels.transformers_of import Block, Text, masked_mean, of_lengths
from tests.kernels.without_gpu import SHARED_BYTES

WIDER = {"hidden_size": 128, "intermediate_size": 256}


@pytest.fixture(autouse=True)
def _kernels_always_win(monkeypatch):
    prefer_kernels(monkeypatch)
    monkeypatch.setattr(bucket, "product_tiles", tiles.product_tiles)
    monkeypatch.setattr(small_weights, "MIN_ELEMENTS", 512)


def with_torchao(model, kind):
    """Also gives a copy whose weights are plain, with the same values."""
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": ao.Int8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
        "int2": ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(64)),
    }
    plain = copy.deepcopy(model)
    ao.quantize_(model.requires_grad_(False), configs[kind])
    for name, layer in plain.named_modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = model.get_submodule(name).weight.dequantize().half()
    return model, plain


def forms(fast):
    found = (matrix.weights.widened for matrix in fast.stacks[0].matrices if isinstance(matrix, Product))
    return {widened and (widened.bits, widened.group) for widened in found}


@pytest.mark.parametrize(
    ("kind", "head", "weights", "expected"),
    [
        ("bert", masked_mean, "int8", {(8, 128), (8, 256)}),
        ("llama", None, "int4", {(4, 32)}),
        ("qwen2", None, "int2", {(4, 64)}),
    ],
)
def test_torchaos_weights_are_right_at_any_size(kind, head, weights, expected):
    model, plain = with_torchao(Text(kind, head, **WIDER), weights)
    fast = OnKernels(model, of_lengths(9, 5), shapes=RANGES)
    assert forms(fast) == expected
    fast.model = plain
    for args in (of_lengths(40, 7, 33), of_lengths(3)):
        fast.check(*args, where=... if head else args[1].bool())


@pytest.mark.parametrize("choice", range(3))
@pytest.mark.parametrize("length", [9, 70])
def test_each_tile(choice, length, monkeypatch):
    monkeypatch.setattr(bucket, "product_tiles", lambda *args: [tiles.product_tiles(*args)[choice]])
    model, plain = with_torchao(Text("llama", hidden_size=128, intermediate_size=160), "int4")
    fast = OnKernels(model, args := of_lengths(length, length))
    fast.model = plain
    fast.check(*args)


class Stored(nn.Module):
    """A linear layer whose weight `widen` makes from the buffers."""

    def __init__(self, widen, **buffers):
        super().__init__()
        self.widen = widen
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return F.linear(x, self.widen(self).to(x.dtype))


def scales(*shape):
    return (torch.rand(shape) + 0.5).half() / 64


def nibbles(n, k):
    def widen(m):
        return (torch.stack([m.q & 15, m.q >> 4], -1).flatten(1).to(m.s.dtype) - 8) * m.s.repeat_interleave(16, 1)

    return Stored(widen, q=torch.randint(256, (n, k // 2), dtype=torch.uint8), s=scales(n, k // 16))


def words(n, k):
    """Eight steps to a word, with the summed axis first, and integer zeros for each group."""

    def widen(m):
        steps = (m.q[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=m.q.device)[:, None]) & 15
        return (m.s * (steps.view(-1, 32, n) - m.z)).view(k, n).T

    zeros = torch.randint(16, (k // 32, 1, n), dtype=torch.int32)
    return Stored(widen, q=torch.randint(-(2**31), 2**31, (k // 8, n)).int(), z=zeros, s=scales(k // 32, 1, n))


def squares(n, k):
    """One divisor for each square of 32 by 32, and a sign that flips."""

    def widen(m):
        return (0.01 - m.q.view(n // 32, 32, k // 32, 32) / m.s).view(n, k)

    return Stored(widen, q=torch.randint(-128, 128, (n, k), dtype=torch.int8), s=8 / scales(n // 32, 1, k // 32, 1))


def bytes_(n, k):
    return Stored(lambda m: m.q * m.s, q=torch.randint(-128, 128, (n, k), dtype=torch.int8), s=scales(1) / 8)


def blocks(first, second):
    model = nn.Sequential(Block(), Block())
    for block in model:
        block.qkv, block.out = first(192, 64), second(64, 64)
    return model.eval().half()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(nibbles, words, {(4, 16), (4, 32)}), (squares, bytes_, {(8, 32), (8, 64)}), (words, nn.Linear, {(4, 32), None})],
)
def test_formats_that_a_model_widens_itself(first, second, expected):
    fast = OnKernels(blocks(first, second), (x := torch.randn(2, 19, 64).half(),))
    assert forms(fast) == expected
    fast.check(x)


def linears_of(layer):
    fast = OnKernels(layer.eval().half(), (torch.randn(3, 128).half(),))
    return [found.weights for found in find_linears(fast.step.graph).values()]


@pytest.mark.parametrize(("make", "each"), [(words, 0.5 + 8 / 32), (bytes_, 1 + 8 / 128)])
def test_they_stay_small_on_the_device(make, each):
    (weights,) = linears_of(make(64, 128))
    assert laid_out(Packed(weights, "matrix"), torch.device("cpu")).nbytes == 64 * 128 * each


@pytest.mark.parametrize(
    "widen",
    [
        lambda m: m.s.flatten()[m.q.long()],
        lambda m: m.q * m.s[:1],
        lambda m: m.q * m.s[:, :16].repeat_interleave(8, 1),
        lambda m: m.q * m.s[:, :4].repeat(1, 32),
        lambda m: m.s[:, :1] / (m.q + 1.0),
        lambda m: (m.q * m.s[:, :1]).tanh(),
    ],
    ids=["a table of codes", "a scale for each term", "small groups", "scattered groups", "a divisor", "a curve"],
)
def test_tensorrt_keeps_weights_of_other_kinds(widen):
    assert not linears_of(Stored(widen, q=torch.randint(16, (64, 128), dtype=torch.uint8), s=scales(64, 128)))


def test_steps_that_outgrow_their_bits_are_refused():
    (weights,) = linears_of(Stored(lambda m: m.q * m.q * 0.01, q=torch.randint(12, (64, 128), dtype=torch.uint8)))
    with pytest.raises(StrettoError, match="stored in 4 bits"):
        laid_out(Packed(weights, "matrix"), torch.device("cpu"))


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(("weights", "length"), [("int4", 4), ("int8", 256)])
def test_the_first_choice_of_each_product_compiles_and_fits(weights, length, capability):
    model = Text("llama", hidden_size=256, intermediate_size=512)
    model, _ = with_torchao(model.bfloat16() if weights == "int4" else model, weights)
    fast = OnKernels(model, of_lengths(length, 3))
    placed = in_bucket(fast.stacks[0], fast.step.graph, capability)
    actions = placed.actions([choices[0] for choices in placed.choices])
    products = {x.kernel for x in actions if isinstance(x, Launch) and x.kernel.name == "product"}
    assert products and all(compile_kernel(x, capability).shared_bytes <= SHARED_BYTES[capability] for x in products)
