"""What an earlier release wrote still opens, and code that was written for it still runs. See `keep_release`."""

import io
import json
import pickle
import runpy
import sys
import tarfile
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import stretto
from stretto import StrettoError
from stretto.archive import format as saved_file
from stretto.archive.container import FORMAT
from stretto.cli import app
from stretto.cli.files import traced_graphs
from stretto.program.stand_in import Record, Row
from stretto.targets.tensorrt import library
from tests.archive.editing import members_of
from tests.archive.keep import KEPT
from tests.archive.keep_release import public_api
from tests.archive.models import Everything, Scorer, call, flat
from tests.harness import GPU, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:The model's engines were built by")
RELEASES = ["1e42abd"]


@pytest.fixture(scope="module", params=RELEASES)
def kept(request, tmp_path_factory):
    """The folder of a release's files."""
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(KEPT / f"{request.param}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_follows(fast, model):
    for batch in (1, 3, 4, 8):
        x, more = call(batch)
        assert_same(flat(fast(x, more)), flat(model(x, more)))


def saved_again(fast):
    fast.save(file := io.BytesIO())
    assert json.loads(members_of(file.getvalue())["manifest.json"])["format"] == FORMAT
    return stretto.load(file)


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["anywhere", pytest.param("on the GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["portable.stretto", "specialized.stretto", "model.pickle"])
def test_a_model_runs_saves_again_and_swaps_weights(kept, name, where):
    fast = pickle.loads((kept / name).read_bytes()) if name.endswith("pickle") else stretto.load(kept / name)
    model = Everything()
    assert_follows(fast, model)
    again = saved_again(fast)  # Before any swap, so that its trace has not been decoded.
    assert_follows(again, model)
    for candidate in (fast, again):
        tuned = Everything()
        tuned.linear.weight.data.neg_()
        candidate.swap_weights(tuned)
        assert_follows(candidate, tuned)
    assert_follows(saved_again(again), tuned)


def test_a_model_with_a_branch_in_half_precision_swaps_weights(kept):
    fast, model, x = stretto.load(kept / "scorer.stretto"), Scorer(), call(5)[0]
    assert_same(fast(x), model(x))
    model.weight.data.mul_(2)
    model.sign.neg_()
    fast.swap_weights(model)
    assert_same(fast(x), model(x))
    assert fast.report.precision == "fp16"


def test_the_command_reads_a_file_and_its_trace(kept):
    assert len(traced_graphs(saved_file.read(kept / "specialized.stretto"), ())) == 3
    for name in ("specialized.stretto", "non-portable.stretto"):
        assert CliRunner().invoke(app, ["inspect", str(kept / name)]).exit_code == 0


def test_the_weights_that_a_file_repeats_are_saved_once(kept):
    saved_file.write(file := io.BytesIO(), saved_file.read(kept / "specialized.stretto"))
    weight = Everything().linear.weight.detach().numpy().tobytes()
    assert (kept / "specialized.stretto").read_bytes().count(weight) > 1
    assert [data for name, data in members_of(file.getvalue()).items() if name.startswith("weights/")].count(
        weight
    ) == 1


def test_a_non_portable_file_opens_and_keeps_its_plans(kept):
    before = saved_file.read(kept / "non-portable.stretto")
    saved_file.write(file := io.BytesIO(), before)
    after = saved_file.read(file)
    plans = [[bytes(step.plan) for step in saved.program.variants[0].engines()] for saved in (before, after)]
    assert plans[0] == plans[1] and all(plans[0]) and not after.portable and after.trace is None
    if not GPU:
        with pytest.raises(StrettoError, match="portable=False"):
            stretto.load(file)


@pytest.mark.gpu
def test_a_non_portable_file_runs_on_the_tensorrt_that_built_it(kept):
    path = kept / "non-portable.stretto"
    if library.load(library.RTX).name != (built_by := saved_file.read(path).program.report.tensorrt):
        pytest.skip(f"it needs {built_by}")
    fast, model = stretto.load(path), Everything()
    assert_follows(fast, model)
    assert_follows(saved_again(fast), model)


def test_pickles_of_a_report_and_of_a_result_open(kept):
    report = pickle.loads((kept / "report.pickle").read_bytes())
    assert report == saved_file.read(kept / "portable.stretto").program.report
    assert "aten.nonzero" in repr(report)
    result = pickle.loads((kept / "result.pickle").read_bytes())
    assert (type(result), type(result.extremes)) == (Record, Row)
    assert_same(flat(result), flat(Everything()(torch.ones(2, 4), {"shift": torch.ones(2, 1)})))


def test_an_exported_triton_repository_serves(kept, monkeypatch):
    """Triton's own module exists only inside the server, so these few functions stand in for it."""
    server = SimpleNamespace(
        get_input_tensor_by_name=lambda request, name: SimpleNamespace(to_dlpack=request[name].__dlpack__),
        Tensor=SimpleNamespace(from_dlpack=lambda name, capsule: (name, torch.from_dlpack(capsule))),
        TritonError=str,
        InferenceResponse=lambda output_tensors, error=None: error or dict(output_tensors),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    folder = kept / "triton" / "scorer"
    served = runpy.run_path(str(folder / "1" / "model.py"))["TritonPythonModel"]()
    place = {"model_repository": str(folder), "model_version": "1", "model_instance_kind": "CPU"}
    served.initialize({"model_config": '{"max_batch_size": 8}', **place})
    requests = [{"x": call(batch)[0]} for batch in (1, 3)]
    assert_same(served.execute(requests), [Scorer()(**request) for request in requests])
    assert all(f'name: "{name}"' in (folder / "config.pbtxt").read_text() for name in ("x", "scores"))


def breaks(before, now):
    """Why a call that fitted the parameters `before` may fail, or mean something else, with those `now`."""

    def positional(parameters):
        return [p for p in parameters if p[1].startswith("POSITIONAL")]

    kept_in_place = positional(now)[: len(positional(before))]
    problems = [] if kept_in_place == positional(before) else ["its positional parameters have changed"]
    by_name = [[name, "KEYWORD_ONLY", default] for name, kind, default in now if kind == "POSITIONAL_OR_KEYWORD"]
    problems += [f"{p[0]} is gone or has changed" for p in before if p not in now and p not in by_name]
    required = [p for p in now if p[2] is None and not p[1].startswith("VAR")]
    return problems + [f"{p[0]} is new and required" for p in required if p[0] not in {old[0] for old in before}]


@pytest.mark.parametrize("release", RELEASES)
def test_the_public_interface_has_only_grown(release):
    pinned, now = json.loads((KEPT / f"{release}-api.json").read_text()), public_api()
    assert not pinned.keys() - now.keys()
    problems = {name: breaks(parameters, now[name] or []) for name, parameters in pinned.items() if parameters}
    assert not {name: found for name, found in problems.items() if found}


def test_additions_pass_that_check_and_other_changes_fail_it():
    a, b, c = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"], ["c", "KEYWORD_ONLY", "2"]
    new = ["d", "POSITIONAL_OR_KEYWORD", "3"]
    assert not breaks([a, b, c], [a, b, new, ["e", "KEYWORD_ONLY", "4"], c])
    for now in ([a, b], [a, c], [b, a, c], [a, new, b, c], [a, b, [*c[:2], "5"]], [a, b, c, ["e", c[1], None]]):
        assert breaks([a, b, c], now)
