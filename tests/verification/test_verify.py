import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from stretto import StrettoError
from stretto.compiled import runner_of
from stretto.targets.tensorrt.converters.registry import CONVERTERS
from stretto.verification.compare import error
from tests.harness import GPU, Fn

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.eval()

    def forward(self, x):
        hidden = self.first(self.stem(x).mean((2, 3)))
        hidden = torch.tanh(hidden)
        return {"scores": self.second(hidden) + hidden}


SHAPES = {"x": "1..4@2,3,8..32/8@16,8"}


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = Net()
    return stretto.compile(model, shapes=SHAPES), model


def mismatch(*args, **kwargs):
    with pytest.raises(StrettoError, match="differs from its source") as caught:
        stretto.verify(*args, **kwargs)
    assert not caught.value.result
    return caught.value.result


def test_three_shapes_by_default(pair):
    result = stretto.verify(*pair)
    assert result.ok and result.culprit is None
    assert [(call.label, call.inputs) for call in result.calls] == [
        ("smallest", "x: float32[1, 3, 8, 8]"),
        ("tuned", "x: float32[2, 3, 16, 8]"),
        ("largest", "x: float32[4, 3, 32, 8]"),
    ]


def test_calls_in_every_form(pair):
    x = torch.randn(3, 3, 24, 8)
    assert len(stretto.verify(*pair, [x, (x,), {"x": x}, ((x,), {}), ((), {"x": x}), x.numpy()]).calls) == 6
    assert len(stretto.verify(*pair, x).calls) == 1


@pytest.mark.parametrize(("layer", "op"), [("second", "aten.linear.default"), ("stem.0", "aten.conv2d.default")])
def test_a_loaded_file_against_other_weights(pair, tmp_path, layer, op):
    pair[0].save(tmp_path / "net.stretto")
    other = copy.deepcopy(pair[1])
    other.get_submodule(layer).weight.data.neg_()
    culprit = mismatch(stretto.load(tmp_path / "net.stretto"), other).culprit
    assert (culprit.op, culprit.module) == (op, layer)
    assert "weights" in culprit.problem and f"self.{layer.removesuffix('.0')}(" in culprit.source


def test_a_wrong_converter_is_named_with_its_line(pair, monkeypatch):
    monkeypatch.setitem(CONVERTERS, aten.tanh.default, CONVERTERS[aten.sigmoid.default])
    result = mismatch(stretto.compile(pair[1], shapes=SHAPES, precision="fp16", in_pytorch="first"), pair[1])
    assert result.culprit.op == "aten.tanh.default"
    assert result.culprit.source.startswith("tests/verification/test_verify.py:")
    assert result.culprit.source.endswith("torch.tanh(hidden)")
    assert "aten.tanh.default" in repr(result) and not result.culprit.in_fp32
    assert "in_pytorch=['first', 'aten.tanh']" in result.note


def test_a_fault_at_one_size_only():
    fast = stretto.compile(Fn(lambda x: x.sin() + 1), shapes=["1..8@4"])
    result = mismatch(fast, lambda x: x.sin() + (1 if x.shape[0] < 8 else 2))
    assert [bool(call.problem) for call in result.calls] == [False, False, True]
    assert result.culprit.op == "aten.add.Tensor"


def test_faults_around_a_branch_and_after_a_size_that_data_decides():
    def net(inner, last):
        def forward(x):
            y = torch.cond(x.abs().sum() > 0, lambda x: x * inner, lambda x: x + 1, (x,))
            return y[y > 0].cumsum(0) + last

        return Fn(forward)

    fast, calls = stretto.compile(net(2, 1), shapes=["16"]), [torch.randn(16)]
    assert mismatch(fast, net(3, 1), calls).culprit.op == "cond"
    assert mismatch(fast, net(2, 9), calls).culprit.op == "aten.add.Tensor"


def test_each_path_is_tried():
    model = Fn(lambda x: x * 2 if x.shape[0] % 4 == 3 else x + 1)
    result = stretto.verify(stretto.compile(model, shapes=["1..8@4"]), model)
    assert {"x: float32[3]", "x: float32[7]"} <= {call.inputs for call in result.calls}


def test_overflow_names_the_option_that_cures_it():
    class Loud(nn.Module):
        def __init__(self):
            super().__init__()
            self.calm, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
            self.calm.weight.data *= 100
            self.up.weight.data *= 2e4

        def forward(self, x):
            return self.down(self.up(self.calm(x)).relu()) / 1e5

    model = Loud().eval()
    culprit = mismatch(stretto.compile(model, shapes=["4,8"], precision="fp16"), model).culprit
    assert (culprit.module, culprit.in_fp32) == ("up", ("up", "down"))
    assert "overflows float16" in culprit.problem and "in_fp32=['up', 'down']" in str(culprit)
    assert stretto.verify(stretto.compile(model, shapes=["4,8"], precision="fp16", in_fp32=culprit.in_fp32), model)


def test_state_and_inputs_are_compared_and_left_alone():
    class Counter(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step = step
            self.register_buffer("total", torch.zeros(3))
            self.eval()

        def forward(self, x):
            self.total += self.step
            return x.add_(1) * 2

    model, x = Counter(1), torch.zeros(3)
    fast = stretto.compile(model, (x,))
    fast(x.clone())
    assert stretto.verify(fast, model, [x])
    assert "buffer 'total'" in mismatch(fast, Counter(2)).calls[0].problem
    assert (x.sum(), model.total.sum(), runner_of(fast).state["total"].sum()) == (0, 0, 3)


def test_exported_sources_and_functions(pair, tmp_path):
    fast, model = pair
    x = torch.randn(2, 3, 16, 8)
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "net.pt2")
    assert stretto.verify(fast, program, [x]) and stretto.verify(fast, tmp_path / "net.pt2", [x])
    assert stretto.verify(fast, lambda x: model(x)["scores"].numpy())
    untraceable = mismatch(fast, lambda x: np.tanh(model(x)["scores"].numpy()) + 1)
    assert untraceable.culprit is None and "No op can be named" in untraceable.note
    assert "float32[1, 8], not float32[1, 7]" in repr(mismatch(fast, lambda x: model(x)["scores"][:, 1:]))


@pytest.mark.slow
def test_a_live_paddle_layer_is_compared_with_paddle_itself():
    paddle = pytest.importorskip("paddle")
    layer = paddle.nn.Sequential(paddle.nn.Tanh(), paddle.nn.Linear(4, 4))
    layer.eval()
    fast = stretto.compile(layer, shapes=["1..4,4"])
    assert stretto.verify(fast, layer)
    layer[1].weight.set_value(-layer[1].weight)
    assert mismatch(fast, layer).culprit.op.startswith(("aten.matmul", "aten.linear"))


def test_mistakes(pair):
    fast, model = pair
    for args, message in [
        ((model, fast), "compiled model first"),
        ((fast, fast), "compiled model too"),
        ((fast, None), "source is a NoneType"),
        ((fast, model, []), "`calls` is empty"),
        ((fast, model, [torch.zeros(9, 3, 8, 8)]), "range 1..4"),
        ((fast, nn.Linear(5, 5)), "source itself fails"),
        ((fast, lambda x: model(x)["scores"] * math.nan), "only NaN"),
    ]:
        with pytest.raises(StrettoError, match=message):
            stretto.verify(*args)
    with pytest.raises(StrettoError, match="`tolerance` is nan"):
        stretto.verify(fast, model, tolerance=math.nan)


def test_the_measure_of_error():
    def of(actual, expected):
        return error(torch.tensor(actual), torch.tensor(expected))

    assert of([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0]) == 0
    assert of([math.nan], [1.0]) == of([-math.inf], [math.inf]) == of([2**60], [2**60 + 1]) == math.inf
    assert of([2e-9], [1e-9]) == pytest.approx(0.5), "small tensors are not excused"
    assert of([-1e9, 2.0], [-1e9, 1.0]) == pytest.approx(0.5), "a mask hides nothing"


class Steep(nn.Module):
    """Like a text detector, it ends in a sigmoid of large numbers, which magnifies any rounding before it."""

    def __init__(self, shift=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.shift = nn.Linear(32, 64), nn.Linear(64, 64), shift
        self.head.weight.data *= 1 if shift else 1000
        self.eval()

    def forward(self, x):
        return (self.head(self.body(x).tanh()) + self.shift).sigmoid()


@pytest.fixture(scope="module")
def steep():
    return stretto.compile(Steep(), shapes=["256,32"], precision="fp16")


def test_an_error_that_rounding_alone_gives_is_accepted(steep):
    result = stretto.verify(steep, Steep())
    (call,) = result.calls
    assert call.error > result.tolerance and call.error / 4 < call.rounding < call.error * 4
    assert "where rounding alone gives" in repr(result)


def test_that_allowance_hides_no_small_fault(steep):
    other = Steep()
    other.body.weight.data *= 1.01
    culprit = mismatch(steep, other).culprit
    assert "its weights or its code have changed" in culprit.problem and not culprit.in_fp32


def test_tiny_probabilities_are_right():
    model = Steep(shift=-20.0)
    assert stretto.verify(stretto.compile(model, shapes=["8,32"], precision="fp16"), model).calls[0].error < 0.05


def test_near_ties_may_fall_either_way_but_wrong_labels_may_not():
    weight, x = torch.randn(64, 16) / 100 + 1, torch.randn(2000, 16)
    fast = stretto.compile(Fn(lambda x: (x @ weight.T).argmax(1)), (x,), precision="fp16")
    (call,) = stretto.verify(fast, lambda x: (x @ weight.T).argmax(1), [x]).calls
    assert 0 < call.error < 0.2
    assert "differs in" in mismatch(fast, lambda x: (x @ weight.T).argmin(1), [x]).calls[0].problem


class Cancelling(nn.Module):
    """Only `offset` is sensitive: the model takes away the large bias that it adds."""

    def __init__(self):
        super().__init__()
        self.first, self.offset, self.last = (nn.Linear(16, 16) for _ in range(3))
        self.offset.bias.data += 4000
        self.eval()

    def forward(self, x):
        return self.last(torch.sin(self.offset(self.first(x))))


def test_a_precision_that_ruins_the_result_fails_and_the_sensitive_layer_is_found():
    model = Cancelling()
    culprit = mismatch(stretto.compile(model, shapes=["32,16"], precision="fp16"), model).culprit
    if not GPU:  # There, float32 products round their operands too.
        assert (culprit.module, culprit.in_fp32) == ("offset", ("offset",))
        assert stretto.verify(stretto.compile(model, shapes=["32,16"], precision="fp16", in_fp32="offset"), model)


def test_underflow_is_not_put_down_to_rounding():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).eval()
    model[0].weight.data *= 3e-7
    model[1].weight.data *= 1e4
    culprit = mismatch(stretto.compile(model, shapes=["4,8"], precision="fp16"), model).culprit
    assert "underflows float16" in culprit.problem and culprit.in_fp32 == ("0", "1")


def test_advice_that_would_not_help_is_not_given(steep):
    model = Steep()
    result = mismatch(steep, lambda x: model(x) * (1 if torch.compiler.is_exporting() else 2))
    assert result.culprit is None and "agrees" not in repr(result) and "tracing does not see" in result.note
