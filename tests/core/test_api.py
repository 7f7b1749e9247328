import copy
import dataclasses
import inspect
import warnings
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim

import stretto
from tests.harness import GPU, TF32, Fn, assert_same, check, sample


def small():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True)).eval().requires_grad_(False)


@pytest.mark.parametrize("form", ["module", "fx", "exported", "pt2", "path"])
def test_every_form_of_model(form, tmp_path):
    model, x = small(), sample(3, 4)
    dynamic = ({0: Dim("batch", min=1, max=8)},)
    program = torch.export.export(model, (x,), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "a model.pt2")
    fast = {
        "module": lambda: stretto.compile(model, (x[:1],), dynamic_shapes=dynamic),
        "fx": lambda: stretto.compile(torch.fx.symbolic_trace(model), shapes=["1..8,4"]),
        "exported": lambda: stretto.compile(program, (x,)),
        "pt2": lambda: stretto.compile(str(tmp_path / "a model.pt2")),
        "path": lambda: stretto.compile(tmp_path / "a model.pt2", shapes={"input": "1..8@2,4"}),
    }[form]()
    assert (len(fast.report.engines), fast.report.fallbacks) == (1, [])
    for batch in (1, 8):
        assert_same(fast(x := sample(batch, 4)), model(x), TF32)


def test_an_exported_programs_ranges_cannot_be_widened():
    program = torch.export.export(Fn(lambda x: x / x.shape[0]), (sample(3),))
    with pytest.raises(stretto.StrettoError, match="exported for 3, not 1..8"):
        stretto.compile(program, shapes=["1..8"])


Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    note: str


def test_nested_keyword_and_plain_arguments():
    def model(pair, extras, scale=2.0, *, act="relu", mask=None):
        a, (b, c) = pair
        total = getattr(torch, act)(a + b) * scale + extras["p"].x
        return {"z": [total, (c * extras["k"],)], "p": Point(a, None), "r": Result(total, act), "n": a.shape[0]}

    def call(n):
        return (sample(n, 2), [sample(n, 2), sample(n, 2)]), {"k": sample(2), "p": Point(sample(2), 3)}

    n = {0: Dim("n", min=1, max=5)}
    fast = stretto.compile(Fn(model), call(3), {"act": "tanh"}, dynamic_shapes={"pair": (n, [n, n])})
    for pair, extras in (call(1), call(5)):
        got = fast(extras=dict(reversed(extras.items())), act="tanh", mask=None, pair=pair, scale=2.0)
        want = model(pair, extras, act="tanh")
        assert type(got["r"]) is Result
        assert_same(got | {"r": vars(got["r"])}, want | {"r": vars(want["r"])})


def test_the_model_is_not_changed_and_later_changes_do_not_reach_the_engine():
    model, x = small().train(), sample(3, 4)
    before = copy.deepcopy(model)
    with pytest.warns(stretto.StrettoWarning, match="training mode"):
        stretto.compile(model, (x,), precision="fp16")(x)
    assert model.training
    assert_same(model.state_dict(), before.state_dict())
    fast = stretto.compile(model.eval(), (x,))
    model[0].weight.zero_()
    assert_same(fast(x), before.eval()(x), TF32)


def test_forms_of_dynamic_shapes():
    def model(x, y):
        return x.sum() + y[::2]

    n = Dim("n", min=1, max=6)
    calls = [(sample(k, 2), sample(2 * k + 1)) for k in (3, 1, 6)]
    check(model, *calls, dynamic_shapes={"x": (n, None), "y": {0: 2 * n + 1}})
    collection = torch.export.ShapesCollection()
    collection[calls[0][0]], collection[calls[0][1]] = {0: n}, {0: Dim.DYNAMIC(max=13)}
    check(model, *calls, dynamic_shapes=collection)
    with pytest.warns(stretto.StrettoWarning, match="no maximum, so 64 is assumed"):
        check(model, *calls, dynamic_shapes=[{0: Dim("b")}, [Dim.AUTO]])


def test_fallbacks_are_reported_and_engines_are_as_few_as_can_be():
    def model(x):
        a = torch.linalg.svdvals(x + 1).abs()
        line = inspect.currentframe().f_lineno - 1
        return a * 2, torch.linalg.svdvals(x * 3).abs() - a, line

    fast = check(model, sample(2, 8), fallback=True)
    first = fast.report.fallbacks[0]
    assert (len(fast.report.engines), first.op) == (2, "aten.linalg_svdvals.default")
    assert first.source == f"tests/core/test_api.py:{model(sample(2, 8))[2]}: a = torch.linalg.svdvals(x + 1).abs()"
    assert first.reason
    assert "aten.linalg_svdvals.default" in str(fast.report)
    with pytest.raises(stretto.StrettoError, match=r"(?s)fallback=False.*linalg_svdvals.*test_api.py"):
        stretto.compile(Fn(model), (sample(2, 8),), fallback=False)


def test_listed_sizes_get_static_engines():
    calls = [sample(b, n) for b, n in [(2, 64), (1, 32), (1, 64), (4, 96)]]
    listed = [{"b": 1, "n": 32}, {"b": 4}]
    fast = check(lambda x: x.tanh() - x.mean(0), *calls, shapes=["b=1..4,n=32..96/32"], specialize=listed)
    assert sorted(engine.condition for engine in fast.report.engines) == ["", "b=1, n=32", "b=4, n=32..96/32"]
    assert {"b=1, n=32", "b=4, n=32..96/32"} <= {bucket.sizes for bucket in fast.report.buckets}
    with pytest.raises(stretto.StrettoError, match="n=33, which is not in 32..96/32"):
        stretto.compile(Fn(lambda x: x + 1), shapes=["n=32..96/32"], specialize=[{"n": 33}])


def test_the_reference_evaluator_warns_once():
    fast = stretto.compile(small(), (x := sample(2, 4),))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast(x), fast(x)
    assert ["reference evaluator" in str(warning.message) for warning in caught] == ([] if GPU else [True])
