"""Shapes, precisions and models as the users of other tools give them."""

import enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from stretto.compiler.options import precision_of
from stretto.errors import StrettoError
from stretto.frontends.torch.source import prepare
from stretto.program.ports import ranges
from tests.harness import TF32, Fn, assert_same, check, sample

LOW, BEST, HIGH = (1, 3, 8), (4, 3, 8), (8, 3, 32)
RANGES = {"min": [*LOW], "opt": [*BEST], "max": [*HIGH]}
KEYWORDS = {"min_shape": LOW, "opt_shape": BEST, "max_shape": HIGH}
Foreign = enum.Enum("dtype", "unknown f16 f32 i64 Half")

ONE_INPUT = {
    "a triple": [(LOW, BEST, HIGH)],
    "by name": {"x": [list(LOW), list(BEST), list(HIGH)]},
    "a bare triple": (LOW, BEST, HIGH),
    "sizes": {"x": tuple(map(torch.Size, (LOW, BEST, HIGH)))},
    "an array": {"x": np.array([LOW, BEST, HIGH])},
    "a dict": {"x": {"min": LOW, "opt": BEST, "max": HIGH}},
    "a bare dict": {"min": LOW, "best": BEST, "max": HIGH},
    "Torch-TensorRT's keywords": [KEYWORDS | {"dtype": torch.float32}],
    "the same, bare": KEYWORDS | {"dtype": torch.float32},
    "its Input": [SimpleNamespace(shape=KEYWORDS, dtype=Foreign.unknown, name="")],
    "Paddle's Input": SimpleNamespace(
        min_input_shape=LOW, max_input_shape=HIGH, optim_input_shape=BEST, input_data_type="float32"
    ),
    "Paddle's keywords": {
        "min_input_shape": {"x": LOW},
        "max_input_shape": {"x": HIGH},
        "optim_input_shape": {"x": BEST},
    },
    "Paddle's arguments": ({"x": LOW}, {"x": HIGH}, {"x": BEST}),
    "the same, in order": [{"x": LOW}, {"x": BEST}, {"x": HIGH}],
    "trtexec's line": "--minShapes=x:1x3x8 --optShapes=x:4x3x8  --maxShapes 'x':8x3x32",
    "its words": ["--minShapes=x:1x3x8", "--maxShapes=x:8x3x32", "--optShapes=x:4x3x8"],
    "its keys": {"minShapes": "x:1x3x8", "optShapes": "x:4x3x8", "maxShapes": "x:8x3x32"},
    "its shapes": {"x": ("1x3x8", "4x3x8", "8x3x32")},
}


def inputs(function, shapes, *args):
    return prepare(Fn(function), args, None, None, shapes).signature.inputs


@pytest.mark.parametrize("examples", [(), (sample(2, 3, 9),)], ids=["alone", "with an example"])
@pytest.mark.parametrize("form", ONE_INPUT)
def test_each_form_gives_the_same_ranges(form, examples):
    (spec,) = inputs(lambda x, scale=2: x, ONE_INPUT[form], *examples)
    assert (ranges(spec.shape), spec.dtype) == (RANGES, torch.float32)


def test_forms_mix_and_the_older_ones_mean_what_they_did():
    named = SimpleNamespace(shape=(2, 5), dtype=Foreign.i64, name="b"), {"min": (1,), "max": (4,), "name": "a"}
    assert list(map(str, inputs(lambda a, b: a, named))) == ["b: int64[2, 5]", "a: float32[1..4]"]
    assert [spec.shape for spec in inputs(lambda a, b, c: a, [LOW, BEST, HIGH])] == [LOW, BEST, HIGH]
    assert [spec.shape for spec in inputs(lambda min, max: min, {"min": LOW, "max": HIGH})] == [LOW, HIGH]  # noqa: A006
    first, second = inputs(lambda a, b: a, "--minShapes=a:1x2 --optShapes=a:2x2,b:7 --maxShapes=a:3x2")
    assert (ranges(first.shape)["max"], second.shape) == ([3, 2], (7,))
    assert inputs(lambda x: x, [("1", "3", "8")])[0].shape == LOW


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(LOW, HIGH, BEST)], r"opt \[8, 3, 32\], max \[4, 3, 8\].*min <= opt <= max"),
        ([(LOW, BEST, (8, 3))], "one rank"),
        ([(LOW, BEST, (-1, 3, 8))], r"\(-1, 3, 8\), which is no shape"),
        ([(LOW, BEST, (8.5, 3, 8))], "which is no shape"),
        ([(LOW, BEST, HIGH, HIGH)], "4 shapes. Give three"),
        ({"x": {"min": LOW, "opt": BEST}}, r"has \['min', 'opt'\]"),
        ({"x": {"min": LOW, "otp": BEST, "max": HIGH}}, "'otp'"),
        ("--minShapes=x:1 --maxShapes=x:2 --fp16", "has --fp16"),
        ("--minShapes=y:1 --maxShapes=y:2", "'x'"),
    ],
)
def test_a_wrong_profile_is_refused_with_the_cause(shapes, message):
    with pytest.raises(StrettoError, match=message):
        inputs(lambda x: x, shapes)


@pytest.mark.filterwarnings("error::stretto.StrettoWarning", "ignore:There is no usable GPU")
def test_sizes_with_one_profile_are_tied_only_where_the_model_needs_that():
    def model(x, y, other, mask):
        return (x + y) * mask[torch.arange(x.shape[0])].sum(1, keepdim=True) + other.sum()

    def call(rows, columns, *others):
        return sample(rows, columns), sample(rows, columns), sample(*others), sample(rows, others[0])

    profile = (1, 1), (3, 4), (4, 6)
    fast = check(model, call(3, 4, 3, 4), call(1, 6, 4, 2), call(4, 1, 1, 1), shapes=[profile] * 4, buckets=False)
    assert len(fast.report.engines) == 1
    with pytest.raises(StrettoError, match="mask"):
        fast(*call(3, 4, 3, 4)[:3], sample(2, 4))


def test_a_precision_may_be_a_dtype():
    halves = torch.float16, torch.half, np.float16, np.dtype("float16"), " FP16", "half", Foreign.Half, Foreign.f16
    assert {precision_of(given) for given in (*halves, {torch.float32, torch.float16})} == {"fp16"}
    others = torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float32, "fp32", None
    assert list(map(precision_of, others)) == ["bf16", "int8", "fp8", None, None, None]
    for given in (torch.float64, torch.float8_e5m2, "", set(), {torch.half, torch.int16}, 16):
        with pytest.raises(StrettoError, match="`precision` is .*fp16"):
            precision_of(given)
    model, x = nn.Linear(8, 4).eval(), sample(2, 3, 8)
    fast = stretto.compile(model, shapes=[(LOW, BEST, (8, 3, 8))], precision=torch.float16, buckets=False)
    assert fast.report.precision == "fp16"
    assert_same(fast(x), model(x).detach(), 4e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_refused_with_what_to_do(tmp_path):
    model, x = nn.Linear(8, 4).eval(), sample(2, 8)
    (scripted := torch.jit.script(model)).save(tmp_path / "model.pt")
    traced = torch.jit.trace(model, x)
    for given in (scripted, traced, torch.jit.freeze(traced), torch.jit.trace(torch.relu, x), tmp_path / "model.pt"):
        with pytest.raises(StrettoError, match="is TorchScript.*Compile the `nn.Module`.*torch.onnx.export"):
            stretto.compile(given, (x,))
    with pytest.raises(StrettoError, match="Submodule '1' is TorchScript"):
        stretto.compile(nn.Sequential(nn.ReLU(), scripted).eval(), (x,), shapes=["1..4,8"])
    spared = nn.Sequential(nn.ReLU(), scripted).eval()
    assert_same(stretto.compile(spared, (x,), in_pytorch="1")(x), spared(x).detach(), TF32)
