"""A CUDA graph holds a custom op only if leaving out its Python changes nothing."""

import itertools
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import stretto
from stretto import extend
from tests.harness import DEVICE, GPU, Fn, assert_same
from tests.kernels.graphs import is_one_graph, may_be_one_graph

SCALE, SETTINGS, scale, calls = 2.0, {"scale": 2.0}, 2.0, 0
_names = (f"op{number}" for number in itertools.count())


def op_of(function, **options):
    op = torch.library.custom_op(
        f"held::{next(_names)}", function, mutates_args=(), schema="(Tensor x) -> Tensor", **options
    )
    op.register_fake(lambda x: torch.empty_like(x))
    return op


def compiled(op):
    return stretto.compile(Fn(lambda x: op(x + 1) * 2), (x := torch.randn(4, 4, device=DEVICE),)), x


def _helper(x: Tensor, by: float = 3.0) -> Tensor:
    if x.ndim != 2:
        raise ValueError(f"{x.shape} is no matrix")
    return torch.stack([F.gelu(row) * by for row in x.unbind()]) / math.sqrt(len(x))


inner_plain, inner_setting = op_of(lambda x: x.sin()), op_of(lambda x: x * scale)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.tanh() * SCALE, lambda x: _helper(x), lambda x: inner_plain(x)[x[0].argsort()]],
    ids=["constant", "helper", "nested"],
)
def test_a_plain_op_is_recorded(function):
    fast, x = compiled(op_of(function))
    for _ in range(8):
        assert_same(fast(x.normal_()), function(x + 1) * 2)
    assert may_be_one_graph(fast) and is_one_graph(fast) == GPU


def _count_in_global(x):
    global calls
    calls += 1
    return x + calls


def _count_in_default(x, seen=[]):  # noqa: B006
    seen.append(1)
    return x + len(seen)


def _count_in_attribute(x):
    _count_in_attribute.calls = getattr(_count_in_attribute, "calls", 0) + 1
    return x + _count_in_attribute.calls


def _counter_in_closure():
    COUNT = 0

    def count(x):
        nonlocal COUNT
        COUNT += 1
        return x + COUNT

    return count


_ticks = itertools.count()


@pytest.mark.parametrize(
    "function",
    [
        _count_in_global,
        _count_in_default,
        _count_in_attribute,
        _counter_in_closure(),
        lambda x: _count_in_global(x),
        lambda x: x + _ticks.__next__(),
        lambda x: x + random.random(),
        lambda x: x + torch.rand_like(x),
        lambda x: x + torch.rand((), device="cpu"),
    ],
)
def test_an_op_that_differs_at_each_call_keeps_doing_so(function):
    fast, x = compiled(op_of(function))
    assert len({fast(x).sum().item() for _ in range(8)}) == 8
    assert not may_be_one_graph(fast)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x * float(x.max()),
        lambda x: x * 2 if x.sum() > 16 else x * 3,
        lambda x: x * len(x.relu().nonzero()),
        lambda x: x * scale,
        lambda x: x * SETTINGS["scale"],
        lambda x: inner_setting(x),
    ],
)
def test_an_op_that_reads_values_or_settings_sees_the_present_ones(function, monkeypatch):
    fast, x = compiled(op_of(function))
    for call in range(8):
        monkeypatch.setattr(sys.modules[__name__], "scale", call)
        monkeypatch.setitem(SETTINGS, "scale", call)
        assert_same(fast(x.normal_()), function(x + 1) * 2)
    assert not may_be_one_graph(fast)


def test_the_user_has_the_last_word():
    assert not may_be_one_graph(compiled(op_of(lambda x: x.sin(), tags=(torch.Tag.cudagraph_unsafe,)))[0])
    extend.recordable(op := op_of(lambda x: x * SETTINGS["scale"]))
    fast, x = compiled(op)
    for _ in range(8):
        assert_same(fast(x.normal_()), (x + 1) * 4)
    assert may_be_one_graph(fast) and is_one_graph(fast) == GPU
    with pytest.raises(stretto.StrettoError, match="not an op overload"):
        extend.recordable(_helper)
