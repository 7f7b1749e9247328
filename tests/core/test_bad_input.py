import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import stretto
from stretto import StrettoError
from stretto.compiled import runner_of
from stretto.frontends.shapes import by_name, parse
from stretto.graph import sizes
from stretto.graph.conditions import in_words
from stretto.graph.sizes import Symbol, all_of, apply
from stretto.program.signature import describe
from tests.harness import Fn, assert_same, check, sample


def scaled_sum(x, y, scale=2):
    return (x.sum(1) + y) * scale


@pytest.fixture(scope="module")
def fast():
    shapes = {"x": "batch=1..8,32..128/32", "y": "batch"}
    return stretto.compile(Fn(scaled_sum), (sample(2, 64), sample(2), 3), shapes=shapes)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((sample(2), sample(2), 3), {}, r"'x' is of rank 1.*float32\[1..8, 32..128/32\].*Give it rank 2"),
        ((sample(2, 64).double(), sample(2), 3), {}, r"'x' is float64.*\.to\(torch.float32\)"),
        ((sample(9, 64), sample(9), 3), {}, "'x' dimension 0 is 9, but must be in the range 1..8"),
        ((sample(0, 64), sample(0), 3), {}, "'x' dimension 0 is 0"),
        ((sample(2, 65), sample(2), 3), {}, "'x' dimension 1 is 65.*a multiple of 32"),
        ((sample(2, 64), sample(1), 3), {}, "'y' dimension 0 is 1, but must be 2.*tied by 'batch' to 'x' dimension 0"),
        ((sample(2, 64), sample(2), 4), {}, "'scale' is 4.*scale: 3"),
        ((sample(2, 64), sample(2), 3.0), {}, "'scale' is 3.0"),
        ((sample(2, 64), sample(2)), {}, "'scale' is 2"),
        ((sample(2, 64), [1.0, 2.0], 3), {}, "'y' is a list"),
        ((sample(2, 64), None, 3), {}, "'y' is a NoneType"),
        ((sample(2, 64).to_sparse(), sample(2), 3), {}, "'x' is a Tensor without dense data"),
        ((sample(2, 64),), {"scale": 3}, "'y' is missing"),
        ((sample(2, 64), sample(2), 3), {"z": 1}, "'z' was not among the examples"),
        ((sample(2, 64), sample(2), 3), {"x": 1}, "'x' is given twice"),
        ((sample(2, 64), sample(2), 3, 4), {}, "4 positional arguments"),
    ],
)
def test_a_refused_call_says_why_and_does_no_harm(fast, args, kwargs, message):
    with pytest.raises(StrettoError, match=message):
        fast(*args, **kwargs)
    x, y = sample(8, 32), sample(8)
    assert_same(fast(x, y, 3), scaled_sum(x, y, 3))


@pytest.mark.parametrize(
    "text",
    [
        "b=1..8,3,64..96/32@64",
        " b = 1 .. 8 , 3,\t50..100 / 32 @ 64\n",
        "[b=1..8, 3, 64..96/32]",
        ["b=1..8", 3, "64..96/32"],
        "b=1..8 3\t64..96/32",
        "( 1 .. 8  3 64..96/32 ) : float32",
        "1..8x3x64..96/32",
        "1..8 X 3 \N{MULTIPLICATION SIGN} 64..96/32",
    ],
)
def test_shapes_as_people_type_them(text):
    assert [describe(size) for size in parse({"x": text}, {})["x"].shape] == ["1..8", "3", "64..96/32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": ["1-8,4"]}, "input 'input', dimension 0: '1-8' is not a size or a range"),
        ({"shapes": ["1..,4"]}, "'1..' is not a size"),
        ({"shapes": ["-1,4"]}, "'-1' is not a size"),
        ({"shapes": ["1..1 000,4"]}, "a space may part two sizes"),
        ({"shapes": ["1..2,048"]}, "'048' begins with a zero"),
        ({"shapes": "inptu:2x4"}, "names 'inptu'"),
        ({"shapes": "input:2x4,input:3x4"}, "names an input twice"),
        ({"shapes": ["8..1,4"]}, "minimum above its maximum"),
        ({"shapes": ["1..8@9,4"]}, "tuned for 9"),
        ({"shapes": ["1..8/0,4"]}, "no multiple of 0"),
        ({"shapes": ["1..8/16,4"]}, "no multiple of 16"),
        ({"shapes": ["1..99999999999,4"]}, "past the largest size"),
        ({"shapes": ["batch,4"]}, "'batch' has no range"),
        ({"shapes": ["n=1..8,n=2..8"]}, "differs from an earlier 'n='"),
        ({"shapes": ["1..8"]}, r"1 dimensions, but its example has shape \[2, 4\]"),
        ({"shapes": ["3..8,4"]}, "example does not fit.*dimension 0 is 2"),
        ({"shapes": ["1..8,4:long int"]}, "not a dtype"),
        ({"shapes": {"x": "1..8,4"}}, r"names 'x', but the tensor inputs are \['input'\]"),
        ({"shapes": ["2,4", "2,4"]}, "2 entries"),
        ({"shapes": 8}, "`shapes` is a int"),
        ({"shapes": ["2,1..8"]}, r"works only at input\[1\]=4"),
        ({"shapes": ["2,4"], "dynamic_shapes": (None,)}, "keep one"),
        ({"dynamic_shapes": {"x": None}}, r"names \['x'\]"),
        ({"dynamic_shapes": ({2: Dim("n", max=4)},)}, "has rank 2"),
        ({"dynamic_shapes": ({0: "n"},)}, "Use a `torch.export.Dim`"),
        ({"precision": "fp61"}, "`precision` is 'fp61'.*fp16"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(StrettoError, match=message):
        stretto.compile(nn.Linear(4, 3).eval(), (sample(2, 4),), **options)


@pytest.mark.parametrize("shapes", ["a:1x3x8, b.0:1..4x2", ["a:[1,3,8]", "b.0:1..4,2"]])
def test_shapes_as_trtexec_takes_them(shapes):
    declared = parse(by_name(shapes, ["b.0", "a"]), {})
    assert {name: list(map(describe, d.shape)) for name, d in declared.items()} == {
        "a": ["1", "3", "8"],
        "b.0": ["1..4", "2"],
    }


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(nn.Linear(4, 3), "float64"), (nn.Linear(4, 3), "float16"), (nn.Linear(4, 3).double(), "float32"),
     (nn.LayerNorm(4), "float64")],
)  # fmt: skip
def test_an_example_of_another_float_type_than_the_weights(model, dtype):
    with pytest.raises(StrettoError, match=rf"cannot run on \(input: {dtype}\[2, 4\]\).*dtype of the model's weights"):
        stretto.compile(model.eval(), (sample(2, 4, dtype=getattr(torch, dtype)),))


def test_float_types_may_mix_where_pytorch_lets_them():
    check(lambda x: x.float() + x, sample(2, 4, dtype=torch.float64), fallback=True)


@pytest.mark.parametrize("top", [30, 64, 100])
def test_a_power_of_a_size(top):
    fast = check(lambda x: x * 2**20 / 2 ** x.shape[0], sample(20), sample(30), shapes=[f"n=1..{top}"], fallback=True)
    assert bool(fast.report.fallbacks) == (top > 30)
    if top > 30:
        with pytest.raises(StrettoError, match=f"arithmetic on sizes fails at .*{top}"):
            fast(sample(top))


def test_a_size_past_64_bits_in_a_branch_or_a_limit():
    def model(x):
        return x[: torch.sym_min(x.shape[0] ** 12, 5)] + (1 if 2 ** x.shape[0] > 100 else 2)

    fast = check(model, sample(9), sample(1), sample(3), sample(100), shapes=["n=1..100"])
    assert {engine.condition for engine in fast.report.engines} >= {"n >= 7"}
    assert sizes.bounds(next(runner_of(fast).program.variants[0].engines()).graph.inputs[0].shape[0]) == (7, 100)


def test_conditions_are_put_in_few_words():
    n, m, h = Symbol("n", 1, 64, 8), Symbol("m", 1, 9, 2), Symbol("h/32", 1, 8, 2)
    no, equal = partial(apply, "not"), partial(apply, "eq")
    for condition, words in [
        (no(all_of([equal(n, 1), no(n > 4)])), "n >= 2"),
        (no(all_of([no(equal(n, 1)), no(all_of([n >= 8, n <= 16]))])), "n == 1 or 8 <= n <= 16"),
        (all_of([n > 1, no(equal(m, 3)), n < 9, no(n < m)]), "2 <= n <= 8 and (m <= 2 or m >= 4) and n >= m"),
        (no(all_of([n > 1, equal((n - 1) % (2 * m), 0)])), "n == 1 or (n - 1) % (2 * m) != 0"),
        (all_of([no(equal(n % 2, 0)), n > 4]), "n % 2 != 0 and n >= 5"),
        (32 * h > 100, "h >= 128"),
    ]:
        assert in_words(condition) == words
    for size in (
        no(all_of([n > 2, no(equal(m, n))])),
        (m - n) // (2 * m) * n,
        apply("pow", -2, m) - n % m,
        3 - n,
        (n / m) ** 2,
    ):
        for point in ({"n": 7, "m": 3}, {"n": 2, "m": 2}):
            assert eval(str(size), dict(point)) == sizes.evaluate(size, point)


def test_a_saved_file_names_no_folder_of_this_machine(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x.view(-1, 8).cumsum(0))).eval()
    with pytest.warns(stretto.StrettoWarning, match="fails at some sizes"):
        fast = stretto.compile(model, (sample(4, 4),), shapes=["n=2..9,4"], in_pytorch="aten.cumsum")
    assert fast.report.fallbacks[0].source.startswith("tests/core/test_bad_input.py:")
    fast.save(tmp_path / "model.stretto")
    content = (tmp_path / "model.stretto").read_bytes()
    assert b"torch/nn/modules/linear.py:" in content
    assert not any(str(Path(file).parents[1]).encode() in content for file in (__file__, torch.__file__))


def test_what_is_not_a_model(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"not a zip")
    for model, message in [
        (torch.relu, "is a builtin"),
        (tmp_path / "no.pt2", "no file"),
        (tmp_path / "model.pt2", "does not load"),
    ]:
        with pytest.raises(StrettoError, match=message):
            stretto.compile(model, (sample(2),))
    with pytest.raises(StrettoError, match="do not fit the model's `forward`.*'input'"):
        stretto.compile(nn.ReLU().eval())


def test_a_model_that_will_not_export_is_named_by_its_line():
    def model(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(StrettoError, match=r"does not export.*test_bad_input.py:\d+: return x if x.sum.*torch.cond"):
        stretto.compile(Fn(model), (sample(2),))


@pytest.mark.parametrize("function", [lambda x: x * range(20)[x.shape[0]], sum])
def test_a_size_that_takes_too_many_paths_is_named_after_one_trace(function):
    traces = itertools.count()

    def model(x):
        next(traces)
        return function(x)

    with pytest.raises(StrettoError, match=r"different paths.*n == .*test_bad_input.py"):
        stretto.compile(Fn(model), shapes=["n=1..17"])
    assert next(traces) == 1


def test_sizes_at_which_the_model_itself_fails_are_refused():
    with pytest.warns(stretto.StrettoWarning, match="fails at some sizes"):
        fast = stretto.compile(Fn(lambda x: x.view(-1, 2) + 1), (sample(4),), shapes=["n=2..9"])
    assert fast(sample(8)).shape == (4, 2)
    with pytest.raises(StrettoError, match="cannot run at n=7"):
        fast(sample(7))


def test_a_missing_tensorrt_says_what_to_install():
    script = """
import sys
sys.modules["tensorrt_rtx"] = sys.modules["tensorrt"] = None  # As if not installed.
import stretto, torch
try:
    stretto.compile(torch.nn.ReLU().eval(), (torch.ones(1),))
except stretto.StrettoError as error:
    print(error)
"""
    assert "pip install tensorrt-rtx" in subprocess.check_output([sys.executable, "-c", script], text=True)
