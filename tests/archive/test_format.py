"""Files written today must load for good."""

import dataclasses
import enum
import importlib
import io
import json
import pkgutil
import warnings

import pytest
import torch

import stretto
from stretto.archive import tags
from stretto.archive.codec import decode, encode
from stretto.archive.format import read
from stretto.compiler.recipe import TRACE_KINDS
from stretto.program.signature import Input
from stretto.targets.tensorrt import layers, library
from stretto.targets.tensorrt.layers.graph import Op
from tests.archive import keep
from tests.archive.editing import members_of
from tests.archive.models import Everything, call, flat
from tests.harness import GPU, assert_same

KINDS = {kind.tag: kind for kind in tags.kinds(TRACE_KINDS)}


@pytest.mark.parametrize("number", [1, 2])
def test_no_name_in_a_format_has_changed(number):
    pinned, now = json.loads((keep.KEPT / f"format{number}.json").read_text()), keep.names()
    for name, fields in pinned.items():
        lost = {field.removeprefix("+") for field in fields} - set(now.get(name, ()))
        assert name in now and not lost, f"Saved files hold {name} {lost}. Keep the name, or begin a new format."
        if name in KINDS and dataclasses.is_dataclass(cls := KINDS[name].cls):
            required = {
                f.name for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING
            }
            always_saved = {KINDS[name].attributes.get(field) for field in fields}
            assert required <= always_saved, f"Older files lack a new field of {name}. Give it a default."


def test_every_name_is_pinned():
    pinned = json.loads(keep.NAMES.read_text())
    unpinned = [name for name, fields in keep.names().items() if name not in pinned or len(fields) > len(pinned[name])]
    assert not unpinned, f"Run `python -m tests.archive.keep names` to pin {unpinned}."


def test_every_field_and_every_layer_has_a_name_in_files():
    """A field that is not listed would be dropped without a word."""
    for kind in KINDS.values():
        if not issubclass(kind.cls, enum.Enum):
            fields = [field.name for field in dataclasses.fields(kind.cls) if field.init]
            assert sorted(kind.attributes.values()) == sorted(fields), f"Update {kind.tag} in archive/tags.py."
    modules = [importlib.import_module(f"{layers.__name__}.{m.name}") for m in pkgutil.iter_modules(layers.__path__)]
    ops = {v for m in (layers, *modules) for v in vars(m).values() if isinstance(v, type) and issubclass(v, Op)}
    assert ops | set(TRACE_KINDS) <= {kind.cls for kind in KINDS.values()}
    assert len({kind.cls for kind in KINDS.values()}) == len(KINDS)


def test_a_class_and_its_fields_can_be_renamed(monkeypatch):
    @dataclasses.dataclass
    class Argument:
        constant: object
        label: str
        dtype: object
        shape: tuple

    before = encode(Input("x", value=3))
    monkeypatch.setitem(tags._TAGS, "Input", (Argument, "name=label dtype shape value=constant"))
    renamed = decode(before)
    assert (type(renamed), renamed.label, renamed.constant) == (Argument, "x", 3)
    assert encode(renamed) == before


@pytest.mark.filterwarnings("ignore::stretto.StrettoWarning")
@pytest.mark.parametrize("path", sorted(keep.KEPT.glob("format[2-9]*.stretto")), ids=lambda path: path.stem)
def test_a_kept_file_has_its_buckets_and_its_trace(path):
    program = read(path).program
    assert program.listed == ({"n": 3},) and program.report.buckets
    assert any(step.buckets and step.padding for variant in program.variants for step in variant.engines())
    fast, tuned = stretto.load(path), Everything()
    tuned.linear.weight.data.neg_()
    fast.swap_weights(tuned)
    fast.save(file := io.BytesIO())
    assert "trace.json" in members_of(file.getvalue())
    arguments = call(3)
    assert_same(flat(fast(*arguments)), flat(tuned(*arguments)))


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["anywhere", pytest.param("on the GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", sorted(keep.KEPT.glob("format*.stretto")), ids=lambda path: path.stem)
def test_a_kept_file_made_with_no_gpu_runs(path, where):
    release = path.stem.partition("-rtx")[2]
    before = read(path).program
    assert before.report.tensorrt.startswith(f"TensorRT-RTX {release}.")
    with warnings.catch_warnings(record=True, action="always") as notices:
        fast = stretto.load(path)
    here = library.load(library.choose(GPU)).name
    print(f"built by {before.report.tensorrt}, run by {here}; notices: {[str(n.message) for n in notices]}")
    assert fast.report.tensorrt == here
    assert any("Building the engines again" in str(n.message) for n in notices) == (before.report.tensorrt != here)
    model = Everything()
    for batch in (2, 1, 8, 8, 8):
        x, more = call(batch)
        result = fast(x.cuda() if where == "on the GPU" else x, more)
        assert result.scores.is_cuda == (where == "on the GPU")
        assert_same(flat(result), flat(model(x, more)))


def test_plain_values_keep_their_types():
    import numpy as np

    values = [
        *(None, True, 1, 1.0, -0.0, 2**70, float("inf"), float("nan"), 1 - 2j, '"$\n é\udc80', np.float32(0.1)),
        *(b"", b"text"),
        *(torch.bfloat16, torch.device("cpu"), torch.channels_last, torch.strided, torch.ops.aten.add.Tensor),
        *((1, [2, (3,)], []), {"$": 1, 2: {}, (3, 4): None}),
    ]
    assert repr(decode(encode(Input("x", value=values))).value) == repr(values)


def test_tensors_of_any_kind_keep_their_values():
    dtypes = [torch.bfloat16, torch.float64, torch.complex128, torch.bool, torch.uint16, torch.float8_e4m3fn]
    tensors = [(torch.rand(2, 3) * 4).to(dtype).t() for dtype in dtypes]
    tensors += [torch.tensor(3), torch.empty(0, 2), torch.ones(1).expand(3), torch.eye(3).to_sparse()]
    tensors += [torch.randn(2, dtype=torch.complex64).conj()]
    torch.testing.assert_close(decode(encode(Input("x", value=tensors))).value, tensors, rtol=0, atol=0)
