"""Files written today must load for good."""

import dataclasses
import json
import warnings

import pytest
import torch

import stretto
from stretto.archive.codec import decode, encode, kinds
from stretto.archive.format import read
from stretto.program.signature import Input
from stretto.targets.tensorrt import library
from tests.archive import keep
from tests.archive.models import Everything, call, flat
from tests.harness import GPU, assert_same


def test_no_name_in_the_format_has_changed():
    pinned, now = json.loads(keep.NAMES.read_text()), keep.names()
    for name, fields in pinned.items():
        lost = {field.removeprefix("+") for field in fields} - set(now.get(name, ()))
        assert name in now and not lost, f"Saved files hold {name} {lost}. Keep the name, or begin a new format."
        if dataclasses.is_dataclass(cls := kinds().get(name)):
            required = {
                f.name for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING
            }
            assert required <= set(fields), f"Older files lack a new field of {name}. Give it a default."
    unpinned = [name for name, fields in now.items() if name not in pinned or len(fields) > len(pinned[name])]
    assert not unpinned, f"Run `python -m tests.archive.keep names` to pin {unpinned}."


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["anywhere", pytest.param("on the GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("release", ["1.4", "1.7"])
def test_a_kept_file_made_with_no_gpu_runs(release, where):
    path = keep.KEPT / f"format1-rtx{release}.stretto"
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
