"""Each rewrite for speed happens where it should, and keeps the answer."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stretto.ir import layers
from tests.harness import TF32, check, sample


def layers_of(fast, kind):
    (engine,) = fast._program.variants[0].engines()
    return [layer for layer in engine.graph.layers if type(layer.op) is kind]


def functions(fast):
    return [layer.op.function for layer in layers_of(fast, layers.Activation)]


def test_a_written_out_gelu_becomes_one_op():
    def model(x):
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        reordered = 0.7978845608 * x * (1 + 0.044715 * x * x)
        return 0.5 * x * (1 + inner.tanh()), (reordered.tanh() + 1) * x / 2, x * 0.5 * (1 + (x / math.sqrt(2)).erf())

    assert functions(check(model, sample(50) * 3)) == ["gelu_tanh", "gelu_erf"]


def test_what_only_resembles_a_gelu_is_left_alone():
    def model(x, y):
        return 0.5 * x * (1 + (0.8 * (x + 0.044715 * x**3)).tanh()), y * 0.5 * (1 + (x / math.sqrt(2)).erf())

    assert functions(check(model, (sample(50), sample(50)))) == ["tanh"]


def test_an_exact_gelu_stays_exact_in_a_half_type():
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)).eval()
    assert functions(check(model, sample(4, 8), precision="fp16", float32=4e-3)) == ["gelu_erf"]


class Attention(nn.Module):
    def __init__(self, packed):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(32, 96 if packed else 32) for _ in range(1 if packed else 3))

    def forward(self, x, keep=None):
        parts = [projection(x) for projection in self.projections]
        parts = parts[0].split(32, -1) if len(parts) == 1 else parts
        q, k, v = (part.view(*x.shape[:2], 2, 16).transpose(1, 2) for part in parts)
        position = torch.arange(x.shape[1])
        mask = position <= position[:, None] if keep is None else (position >= 0)[:, None] & keep[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask.expand(x.shape[0], 1, -1, -1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("shapes", [None, ["1..3,2..9,32"]])
def test_projections_are_packed_and_a_causal_mask_becomes_the_flag(packed, shapes):
    calls = [sample(b, n, 32).half() for b, n in [(2, 5), (1, 2), (3, 9)][: 3 if shapes else 1]]
    fast = check(Attention(packed).half().eval(), *calls, shapes=shapes)
    assert len(layers_of(fast, layers.CausalAttention)) == 1
    assert len(layers_of(fast, layers.MatMul)) == len(layers_of(fast, layers.Transpose)) == 1


def test_a_padding_mask_is_not_expanded():
    calls = [(sample(b, n, 32), sample(b, n, dtype=torch.bool)) for b, n in [(2, 5), (1, 2), (3, 9)]]
    fast = check(Attention(False).eval(), *calls, shapes=["b=1..3,n=2..9,32", "b,n"], float32=TF32)
    assert layers_of(fast, layers.Select)[0].outputs[0].shape[1:3] == (1, 1)


@pytest.mark.parametrize(("kernel", "padding"), [(7, 3), (5, 2), (6, 2), ((5, 7), (0, 1))])
def test_a_strided_stem_is_folded(kernel, padding):
    calls = [sample(2, 3, h, w).half() for h, w in [(16, 16), (9, 12), (20, 15)]]
    fast = check(nn.Conv2d(3, 8, kernel, 2, padding).half().eval(), *calls, shapes=["2,3,9..20,9..20"])
    assert [(layer.op.stride, layer.inputs[0].shape[1]) for layer in layers_of(fast, layers.Conv)] == [((1, 1), 16)]


def test_windows_that_do_not_overlap_are_a_matrix_product():
    model = nn.Sequential(nn.Conv2d(3, 8, (4, 2), (4, 2)), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1, bias=False))
    calls = [sample(b, 3, h, w).half() for b, h, w in [(2, 16, 16), (1, 9, 11)]]
    fast = check(model.half().eval(), *calls, shapes=["1..2,3,8..16,8..16"])
    assert (len(layers_of(fast, layers.MatMul)), layers_of(fast, layers.Conv)) == (2, [])
