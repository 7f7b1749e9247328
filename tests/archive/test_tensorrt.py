"""Choosing a TensorRT, and holding Stretto to the API of classic TensorRT's type stubs.

The stubs say that a call exists and takes such arguments, and nothing of what it does.
"""

import ast
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import stretto.targets.tensorrt
from stretto.archive import format as saved_file
from stretto.compiler import variants
from stretto.targets.tensorrt import library
from tests.harness import TF32, check, sample

TARGET = Path(stretto.targets.tensorrt.__file__).parent
CALLERS = [*TARGET.glob("build/**/*.py"), *(TARGET / name for name in ("library.py", "execution.py", "profile.py"))]
SOURCES = {path: ast.parse(path.read_text()) for path in CALLERS}


def nodes(kind, skip=""):
    return [
        node for path, tree in SOURCES.items() if path.name != skip for node in ast.walk(tree) if type(node) is kind
    ]


@pytest.fixture(scope="module")
def classic():
    """The members of each class: for a method its overloads, and for anything else an empty list."""
    try:
        files = importlib.metadata.files("tensorrt-stubs")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("run `pip install --no-deps tensorrt-stubs`")
    text = next(file for file in files if file.name == "tensorrt.pyi").read_text()
    # A few of the generated signatures are not Python.
    tree = ast.parse(re.sub(r"(= None, \w+: \w+)\)", r"\1 = None)", text).replace(", in: ", ", in_: "))
    classes = {node.name: {} for node in tree.body if isinstance(node, ast.ClassDef)}
    for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        for member in node.body:
            if isinstance(member, ast.FunctionDef):
                classes[node.name].setdefault(member.name, []).append(member.args)
            elif isinstance(member, ast.AnnAssign):
                classes[node.name].setdefault(member.target.id, [])
    return classes


@pytest.fixture(scope="module")
def installed():
    api = library.load(library.choose(False)).api
    return {name: set(dir(cls)) - set(dir(object)) for name, cls in vars(api).items() if inspect.isclass(cls)}


def test_outside_the_library_module_only_names_that_classic_has_are_used(classic, installed):
    used = {node.attr for node in nodes(ast.Attribute, skip="library.py")}
    used |= {node.value for node in nodes(ast.Constant, skip="library.py") if node.value in installed}
    ours = {node.name for node in nodes(ast.FunctionDef)} | {"function"}  # Also a field of our layers.
    ours.add("deserialize")  # Called on the kernel cache, which is None in classic.
    tensorrts = used & {*installed, *(name for members in installed.values() for name in members)}
    assert len(tensorrts) > 60
    assert tensorrts - {*classic, *(name for members in classic.values() for name in members)} <= ours


def test_each_call_fits_an_overload_in_classic(classic):
    methods = {}
    for cls in ("INetworkDefinition", "IExecutionContext", "ICudaEngine", "Builder", "ILoop", "IIfConditional"):
        for name, overloads in classic[cls].items():
            methods.setdefault(name, []).extend(overloads)
    ours = {node.name for node in nodes(ast.FunctionDef)}
    calls = [
        call for call in nodes(ast.Call) if methods.get(name := getattr(call.func, "attr", "")) and name not in ours
    ]
    assert len(calls) > 30
    for call in calls:
        count = 1 + len(call.args) + len(call.keywords)
        if not any(isinstance(argument, ast.Starred) for argument in call.args):
            fits = (len(o.args) - len(o.defaults) <= count <= len(o.args) for o in methods[call.func.attr])
            assert any(fits), ast.unparse(call)


def test_classic_has_each_enum_member_that_can_be_asked_for(classic, installed):
    lookups = [call for call in nodes(ast.Call, skip="library.py") if getattr(call.func, "attr", "") == "member"]
    enums = {call.args[0].value for call in lookups}
    assert len(enums) > 8
    for enum in enums:
        assert {name for name in installed[enum] if name.isupper()} <= {*classic[enum], "NONE"}, enum


@pytest.mark.oldest
def test_an_engine_can_be_built_for_turing():
    script = """
import io
from stretto.errors import BuildError
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs

rtx = library.load(library.RTX)
library.capability = lambda: (7, 5)
builder = rtx.api.Builder(rtx.logger)
assert rtx.new_config(builder).get_compute_capability(0) == rtx.api.ComputeCapability.SM75
layer = Layer.of(layers.Unary("exp"), [Tensor(DType.FLOAT32, (4,))], "exp")
jobs.write_plan(bench := jobs.Bench(rtx, builder, io.BytesIO()), Graph(layer.inputs, (layer,), layer.outputs))
assert bench.file.tell()

# As when a model from another GPU is built again on this one.
jobs.capability = library.capability
layer = Layer.of(layers.MatMul(), [Tensor(DType.FLOAT32, (4, 4)), Tensor(DType.FLOAT32, (4, 4))], "mm")
try:
    jobs.write_plan(bench, Graph(layer.inputs, (layer,), layer.outputs))
except BuildError as error:
    assert "no float32 matrix product" in str(error)
else:
    raise AssertionError
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.gpu
def test_the_capability_is_the_gpus():
    assert library.capability() == torch.cuda.get_device_capability(0)


@pytest.mark.parametrize(
    ("file", "version", "chosen"),
    [("__init__.py", "10.14.1.48", library.CLASSIC), ("__init__.py", "11.0.0", library.CLASSIC),
     ("__init__.py", "10.9.0.34", library.RTX), ("__init__.pyi", "10.14.0", library.RTX)],
)  # fmt: skip
def test_classic_is_chosen_if_it_is_really_there_and_new_enough(tmp_path, monkeypatch, file, version, chosen):
    if library.installed(library.CLASSIC):
        pytest.skip("classic TensorRT is installed")
    # Only the traces of an installation: listing them imports nothing.
    (tmp_path / "tensorrt").mkdir()
    (tmp_path / "tensorrt" / file).write_text("raise AssertionError")
    (tmp_path / f"tensorrt-{version}.dist-info").mkdir()
    (tmp_path / f"tensorrt-{version}.dist-info" / "METADATA").write_text(f"Name: tensorrt\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (library.candidates(True)[0], library.choose(False)) == (chosen, library.RTX)


@pytest.mark.parametrize(("value", "message"), [("trt", "Set it to 'rtx' or 'classic'"), ("classic", "pip install")])
def test_the_flavour_can_be_named(monkeypatch, value, message):
    monkeypatch.setenv("STRETTO_TENSORRT", " RTX")
    assert library.candidates(True) == [library.RTX]
    monkeypatch.setenv("STRETTO_TENSORRT", value)
    with pytest.raises(stretto.StrettoError, match=message):
        library.choose(False)


def test_a_broken_installation_of_classic_gives_way(tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open shared object file')")
    script = "from stretto.targets.tensorrt import library; print(library.choose(True))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == library.RTX and "libnvinfer" in done.stderr


def test_a_skipped_tactic_fails_no_build_of_classic():
    skipped = "Error Code: 9: Skipping tactic 0xaa15e43058248292 due to exception canImplement1"
    full = "[virtualMemoryBuffer.cpp::resizePhysical::145] Error Code 2: OutOfMemory (no further information)"
    for rtx, messages, built, counted in [
        (False, [skipped, full], True, None),
        (False, [skipped, "other"], True, "other"),
        (False, [full], False, full),
        (True, [skipped], True, skipped),
    ]:
        (errors := library.Errors()).messages.extend(messages)
        assert library.Library(None, None, errors, rtx).build_error(built) == counted and not errors.messages


def test_classic_has_the_calls_that_limit_a_build(classic):
    calls = {"set_memory_pool_limit", "get_memory_pool_limit", "create_timing_cache", "set_timing_cache"}
    assert calls <= set(classic["IBuilderConfig"]) and "WORKSPACE" in classic["MemoryPoolType"]


def test_plans_for_another_model_of_gpu_are_built_again(tmp_path):
    model, x, file = torch.nn.Tanh().eval(), sample(3), tmp_path / "model.stretto"
    stretto.compile(model, x).save(file)
    saved_file.write(file, replace(saved_file.read(file), gpu="Tesla T4"))
    with pytest.warns(stretto.StrettoWarning, match="built for the Tesla T4.*Building the engines again"):
        torch.testing.assert_close(stretto.load(file)(x), model(x))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.volume = torch.nn.Conv3d(2, 2, 1)
        self.chain = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(variants.MAX_ATTEMPTS + 1)))
        self.q, self.k, self.v = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.chain(self.volume(x).flatten(2).tanh())
        return ((self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)).relu()


def test_what_turing_cannot_run_is_left_to_pytorch(monkeypatch):
    monkeypatch.setenv("STRETTO_TENSORRT", "rtx")
    monkeypatch.setattr(variants, "gpu_capability", lambda: library.TURING)
    model, x = Mixed().eval(), sample(2, 2, 2, 2, 2)

    def left(fast):
        assert all("Turing" in fallback.reason for fallback in fast.report.fallbacks)
        return {fallback.op.split(".")[1] for fallback in fast.report.fallbacks}

    assert left(check(model, x, fallback=True, float32=TF32)) >= {"conv3d", "linear"}
    assert left(stretto.compile(model, x, precision="fp16")) == {"conv3d", "_to_copy"}  # With its operand's cast.
    assert left(check(lambda x: x.bfloat16().neg().float().exp(), x, fallback=True)) >= {"neg"}
