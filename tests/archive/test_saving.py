import collections
import copy
import errno
import io
import os
import pickle
import stat
import subprocess
import sys
import warnings
import zipfile

import pytest
import torch
from torch.utils import _pytree as pytree

import stretto
from stretto import StrettoError, StrettoWarning
from stretto.archive import format as saved_file
from stretto.archive.rebuild import start
from stretto.program.stand_in import Record, Row, StandIn, find_class
from stretto.targets.tensorrt.step import Outline
from tests.archive.editing import members_of, reworded, zipped
from tests.archive.models import Everything, Pair, Result, call, flat
from tests.harness import GPU, Fn, assert_same


@torch.library.custom_op("archive_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def assert_follows(fast, model, batches=(1, 3, 8)):
    for batch in batches:
        x, more = call(batch)
        assert_same(flat(fast(x, more=more)), flat(model(x, more)))


@pytest.mark.oldest
def test_shapes_fallbacks_and_the_signature_survive(saved):
    with warnings.catch_warnings(action="error", category=StrettoWarning):
        fast = stretto.load(saved)
    assert_follows(fast, Everything())
    result = fast(*call(2), gain=2.0)
    assert (type(result), type(result.extremes)) == (Result, Pair)
    assert fast.report.engines and "aten.nonzero.default" in [f.op for f in fast.report.fallbacks]
    for args, kwargs, problem in [(call(9), {}, "1..8"), (call(2), {"gain": 3.0}, "gain"), (call(2)[:1], {}, "more")]:
        with pytest.raises(StrettoError, match=problem):
            fast(*args, **kwargs)


def test_saving_what_was_loaded_gives_the_same_bytes(saved, content):
    stretto.load(saved).save(saved)
    assert saved.read_bytes() == content
    assert {name.rpartition(".")[2] for name in members_of(content)} == {"json", "bin"}


def test_a_new_process_needs_neither_the_source_nor_the_compiler(saved, tmp_path):
    torch.save(arguments := call(3), tmp_path / "call.pt")
    script = """
import pickle, sys, torch, stretto
fast = stretto.load("model.stretto")
result = fast(*torch.load("call.pt"))
fast.save("again.stretto")
banned = ("tests", "stretto.api", "stretto.compiler", "stretto.frontends", "stretto.graph.passes")
banned += ("stretto.targets.tensorrt.converters", "stretto.targets.tensorrt.builder")
assert not [name for name in sys.modules if name.startswith(banned)]
pickle.dump(result, open("result.pickle", "wb"))
"""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": search_path}, check=True
    )
    result = pickle.loads((tmp_path / "result.pickle").read_bytes())
    assert (type(result), type(result.extremes)) == (Record, Row)
    assert_same(flat(result), flat(Everything()(*arguments)))
    assert result[0] is result["scores"] is result.scores and result.extremes[1] is result.extremes.high
    assert_same(flat(pytree.tree_map_only(torch.Tensor, torch.clone, result)), flat(result))
    assert type(stretto.load(tmp_path / "again.stretto")(*arguments)) is Result


def test_a_class_is_used_only_as_the_container_that_it_is():
    for module, name in [("subprocess", "Popen"), ("os", "system"), ("builtins", "type"), ("this", "s")]:
        for kind in ("sequence", "named", "mapping", "fields", "registered"):
            assert isinstance(find_class(StandIn(module, name, ()), kind, ()), StandIn)
    assert "this" not in sys.modules
    assert isinstance(find_class(StandIn(Result.__module__, "Result", ()), "fields", ["renamed"]), StandIn)


def test_other_containers_and_several_paths_survive():
    Local = collections.namedtuple("Local", "first second")

    def function(x):
        y = x * 2 if x.shape[0] == 1 else x + 1
        return collections.OrderedDict(a=y, b=y.max(1), c=Local(y, 1.5), d=collections.defaultdict(list, k=[x]))

    file = io.BytesIO()
    stretto.compile(Fn(function), torch.ones(2, 3), shapes=["1..4,3"]).save(file)
    fast = stretto.load(file)
    for x in (torch.randn(1, 3), torch.randn(4, 3)):
        got, want = fast(x), function(x)
        assert [type(v) for v in (got, got["b"], got["d"])] == [type(v) for v in (want, want["b"], want["d"])]
        assert_same(pytree.tree_leaves(got), pytree.tree_leaves(want))
        assert got["c"].second == 1.5


class Memory:
    """An argument that the model refills, as it does a transformers cache."""

    def __init__(self, total):
        self.total, self.kind = total, Pair


def test_an_argument_is_refilled_even_if_its_class_is_unknown_or_comes_late(monkeypatch):
    def function(x, memory):
        memory.total = memory.total + x
        return memory

    stretto.compile(Fn(function), (x := torch.ones(2), Memory(torch.zeros(2)))).save(file := io.BytesIO())
    memory = Memory(x)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, __name__)
        patch.delitem(sys.modules, Pair.__module__)
        fast = stretto.load(file)
        assert_same(fast(x, memory).total, x * 2)
        assert_same(memory.total, x * 2)
    result = fast(x, memory)
    assert type(result) is Memory and result.kind is memory.kind is Pair
    assert_same(memory.total, x * 3)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3))
        self.eval()

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: x * self.weight, lambda x: x - self.weight, (x,))
        return torch.cond(x[0] > 0, lambda x: x.sin() + self.weight, lambda x: x * 2, (x + 1,))


def test_branches_in_an_engine_and_on_the_host_are_rebuilt_and_take_new_weights():
    model, inputs = Branching(), [torch.full((3,), value) for value in (-9.0, -0.1, 0.1, 9.0)]
    stretto.compile(model, inputs[0], in_pytorch="aten.sin").save(file := io.BytesIO())
    with pytest.warns(StrettoWarning, match="Building the engines again"):
        fast = stretto.load(from_another_release(file.getvalue()))
    assert_same([fast(x) for x in inputs], [model(x).detach() for x in inputs])
    fast.swap_weights(model := Branching())
    assert_same([fast(x) for x in inputs], [model(x).detach() for x in inputs])


def through_a_file(fast):
    fast.save(file := io.BytesIO())
    return stretto.load(file)


def through_torch_save(fast):
    torch.save(torch.nn.ModuleList([fast]), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_a_file, through_torch_save]
)
def test_a_copy_goes_on_from_the_current_buffers_by_itself(saved, duplicate):
    fast, model = stretto.load(saved), Everything()
    assert_follows(fast, model, [2, 2])
    assert_follows(duplicate(fast), copy.deepcopy(model))
    assert_follows(fast, model)


def test_own_ops_load_only_when_allowed(tmp_path):
    fast = stretto.compile(Fn(lambda x: halve(x) + 1), x := torch.randn(3))
    fast.save(path := tmp_path / "own.stretto")
    for allowed in ((), "archive", "archive_tests.hal"):
        with pytest.raises(StrettoError, match=r"allow-list.*allow_ops=\['archive_tests.halve'\]"):
            stretto.load(path, allow_ops=allowed)
    for allowed in ("archive_tests", ["archive_tests::halve"], torch.ops.archive_tests.halve.default):
        assert_same(stretto.load(path, allow_ops=allowed)(x), x / 2 + 1)
    assert_same(pickle.loads(pickle.dumps(fast))(x), x / 2 + 1)
    with pytest.raises(StrettoError, match="Import the package"):
        stretto.load(
            io.BytesIO(reworded(path.read_bytes(), "halve.default", "gone.default")), allow_ops="archive_tests"
        )


def test_an_argument_that_cannot_be_saved_is_named(tmp_path):
    fast = stretto.compile(Fn(lambda x, steps: x + len(steps)), (torch.ones(2), range(3)))
    with pytest.raises(StrettoError, match="holds a range"):
        fast.save(tmp_path / "model.stretto")
    assert not list(tmp_path.iterdir())


def from_another_release(content):
    return io.BytesIO(reworded(content, saved_file.read(io.BytesIO(content)).program.report.tensorrt, "TensorRT 0.1"))


def test_plans_from_another_release_are_built_again_with_a_notice(content):
    with pytest.warns(StrettoWarning, match="built by TensorRT 0.1.*Building the engines again"):
        fast = stretto.load(from_another_release(content), cache=False)
    with warnings.catch_warnings(action="error", category=StrettoWarning):
        fast = through_a_file(fast)
    assert_follows(fast, Everything())


def test_a_plan_that_the_gpu_refuses_is_built_again(saved):
    tried = []

    def run(program):
        tried.append(program)
        if len(tried) == 1:
            raise StrettoError("Wrong GPU.")
        return program

    with pytest.warns(StrettoWarning, match="Wrong GPU. Building the engines again"):
        assert start(saved_file.read(saved), None, run) is tried[1]
    assert tried[1].variants[0].steps != tried[0].variants[0].steps


@pytest.fixture(scope="module")
def lean():
    model = torch.nn.Linear(512, 512).eval()
    fast = stretto.compile(model, torch.ones(2, 512))
    fast.save(whole := io.BytesIO())
    fast.save(half := io.BytesIO(), portable=False)
    return model, whole.getvalue(), half.getvalue()


def test_the_second_copy_of_the_weights_can_be_left_out(lean):
    _, whole, half = lean
    assert len(whole) - len(half) > 512 * 512 * 4
    assert [saved_file.read(io.BytesIO(content)).portable for content in (whole, half)] == [True, False]
    with pytest.raises(StrettoError, match="portable=False"):
        stretto.load(from_another_release(half) if GPU else io.BytesIO(half))


@pytest.mark.gpu
def test_a_file_without_the_second_copy_runs(lean):
    model, _, half = lean
    fast, x = stretto.load(io.BytesIO(half), device="cuda:0"), torch.randn(2, 512)
    for candidate in (fast, pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_same(candidate(x), model(x).detach(), 4e-3)
    with pytest.raises(StrettoError, match="portable=False"):
        fast.swap_weights(model)


def either_way(x, weight):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x @ weight,))


def test_a_file_without_layers_still_knows_of_its_branches_and_products():
    """A CUDA graph would replay one branch for every input."""
    x, weight = torch.rand(4, 8), torch.eye(8)
    stretto.compile(Fn(either_way), (x, weight), fallback=False).save(file := io.BytesIO(), portable=False)
    saved = saved_file.read(io.BytesIO(file.getvalue()))
    for again in (saved, saved.without_layers()):
        (step,) = again.program.variants[0].engines()
        assert (step.graph.layers, step.outline) == ((), Outline(products=1, has_control_flow=True))


@pytest.mark.gpu
def test_a_file_without_layers_takes_both_branches():
    x, weight = torch.rand(4, 8, device="cuda"), torch.eye(8, device="cuda")
    stretto.compile(Fn(either_way), (x, weight), fallback=False).save(file := io.BytesIO(), portable=False)
    fast = stretto.load(io.BytesIO(file.getvalue()))
    for _ in range(8):
        assert_same(fast(x.neg_(), weight), either_way(x, weight), 4e-3)


def test_a_file_that_was_unpacked_and_zipped_again_loads(content):
    members = {"weights/": b""} | dict(sorted(members_of(content).items()))
    assert_follows(stretto.load(io.BytesIO(zipped(members, zipfile.ZIP_DEFLATED))), Everything())


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["zipfile.ZipFile.writestr", "os.fsync", "os.replace"])
def test_a_failed_save_leaves_the_previous_file_whole(saved, content, monkeypatch, step, fault):
    def fail(*args, **kwargs):
        raise fault

    fast = stretto.load(saved)
    fast(*call(1))
    monkeypatch.setattr(step, fail)
    with pytest.raises(StrettoError, match="No space") if isinstance(fault, OSError) else pytest.raises(type(fault)):
        fast.save(saved)
    assert saved.read_bytes() == content and list(saved.parent.iterdir()) == [saved]


def test_a_write_that_the_system_cuts_short_leaves_the_previous_file_whole(saved, content):
    import resource

    fast, limits = stretto.load(saved), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(StrettoError, match="File too large"):
            fast.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == content and list(saved.parent.iterdir()) == [saved]


def test_paths_as_people_give_them(saved, content, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fast = stretto.load("~/model.stretto")
    for name in ("~/a b é", "~/" + "n" * 255):
        fast.save(name)
        assert stretto.load(name).report == fast.report
    saved.write_bytes(b"old")
    saved.chmod(0o640)
    (link := tmp_path / "link").symlink_to(saved)
    fast.save(link)
    assert link.is_symlink() and saved.read_bytes() == content and stat.S_IMODE(saved.stat().st_mode) == 0o640
    os.mkfifo(pipe := tmp_path / "pipe")
    for wrong in (tmp_path, pipe, tmp_path / "no" / "folder", "", None, io.StringIO(), "a\0b"):
        for act in (fast.save, stretto.load):
            with pytest.raises(StrettoError):
                act(wrong)
    for device in ("cuda:99", "gpu", 99, 1.5):
        with pytest.raises(StrettoError, match="`device`"):
            stretto.load(saved, device=device)
