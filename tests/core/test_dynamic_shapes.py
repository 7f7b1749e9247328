"""The forms of `dynamic_shapes` that `torch.export` takes."""

import pytest
import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection

from stretto import StrettoError
from stretto.frontends.torch.source import prepare
from stretto.graph import sizes
from tests.harness import Fn, check, sample

N = {0: Dim("n", min=1, max=8)}
X, Y = sample(3, 4), sample(3, 4)


def ranges(function, args, kwargs, dynamic_shapes):
    inputs = prepare(Fn(function), args, kwargs, dynamic_shapes, None).signature.inputs
    return [sizes.bounds(spec.shape[0] if spec.dtype else spec.value) for spec in inputs]


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "spec", "dynamic"),
    [
        (lambda *xs: 0, (X,), {}, ((N,),), [True]),
        (lambda *xs: 0, (X,), {}, (N,), [True]),
        (lambda *xs: 0, (X,), {}, ((N[0], None),), [True]),
        (lambda *xs: 0, (X[:, 0],), {}, ((N[0],),), [True]),
        (lambda *xs: 0, (X[:, 0],), {}, (((N[0],),),), [True]),
        (lambda *xs: 0, (X,), {}, {"xs": (N,)}, [True]),
        (lambda *xs: 0, ([X, Y],), {}, (([None, N],),), [False, True]),
        (lambda *xs: 0, ([X],), {}, (([N],),), [True]),
        (lambda *xs: 0, ([X],), {}, ([N],), [True]),
        (lambda *xs: 0, (X, Y), {}, ((None, N),), [False, True]),
        (lambda *xs: 0, (X, Y), {}, (None, N), [False, True]),
        (lambda a, *xs: 0, (X, Y), {}, (None, (N,)), [False, True]),
        (lambda a, *xs: 0, (X, Y, Y), {}, (N, (None, N)), [True, False, True]),
        (lambda a, *xs: 0, (X, Y, Y), {}, (N, None), [True, False, False]),
        (lambda a, **more: 0, (X,), {"b": Y}, (None, {"b": N}), [False, True]),
        (lambda a, **more: 0, (X,), {"b": Y}, (None, N), [False, True]),
        (lambda a, **more: 0, (X,), {"b": Y, "c": Y}, (N, {"b": None, "c": N}), [True, False, True]),
        (lambda a, **more: 0, (X,), {"b": Y}, {"a": None, "more": {"b": N}}, [False, True]),
    ],
)
def test_star_arguments(function, args, kwargs, spec, dynamic):
    assert ranges(function, args, kwargs, spec) == [(1, 8) if flag else (3, 3) for flag in dynamic]


def test_a_collection_of_shapes():
    shapes = ShapesCollection()
    shapes[Y] = N
    assert ranges(lambda a, *xs: 0, (X, Y), {}, shapes) == [(3, 3), (1, 8)]


def test_additional_inputs_give_the_ranges():
    more = AdditionalInputs()
    calls = [(sample(n, 4), sample(n, 4), k) for n, k in ((3, 2), (1, 5), (300, 2))]
    for call in calls[1:]:
        more.add(call)
    assert ranges(lambda a, b, k: 0, calls[0], {}, more) == [(1, 300), (1, 300), (2, 5)]
    check(lambda a, b, k: a + b * k + a.data.mean(0), *calls, (sample(77, 4), sample(77, 4), 3), dynamic_shapes=more)


def test_additional_inputs_differ_only_in_sizes():
    more = AdditionalInputs()
    more.add((torch.ones(3),))
    with pytest.raises(StrettoError, match="'a' differs among the `AdditionalInputs`"):
        ranges(lambda a: 0, (X,), {}, more)


def test_a_shapes_spec():
    spec = pytest.importorskip("torch.fx.experimental.dynamic_spec", reason="PyTorch 2.11 has no such form")
    n, k = spec.ShapeVar("n", min=1, max=8), spec.IntVar("n", min=2, max=5)
    rows = spec.TensorSpec([n, 4])
    parts = {
        "a": spec.DictSpec({"x": spec.SeqSpec([rows])}),
        "k": k,
        "*args": [spec.TensorSpec([2 * n + 1, None])],
        "**kwargs": {"b": spec.TensorSpec([n * k, 4])},
    }
    call = ({"x": [X, Y]}, 2, sample(7, 4)), {"b": sample(6, 4)}
    for form in (spec.ParamsSpec(parts), spec.ShapesSpec(parts, assumptions=[n > 0])):
        assert ranges(lambda a, k, *xs, **more: 0, *call, form) == [(1, 8), (3, 3), (2, 5), (3, 17), (2, 40)]
    assert ranges(spec.dynamic_spec({"a": rows})(lambda a: 0), (X,), {}, None) == [(1, 8)]
