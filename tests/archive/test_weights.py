"""A file holds each weight once, and a loaded model's weights take memory only while they are read."""

import errno
import gc
import hashlib
import io
import os
import subprocess
import sys
import tracemalloc
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import stretto
from stretto import StrettoWarning, weights
from stretto.archive import format as saved_file
from stretto.archive.codec import decode, encode
from stretto.archive.walk import instances, rewritten
from stretto.program.signature import Input
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.step import Bucket, EngineStep, Padding, SharedWeight
from tests.archive.editing import members_of
from tests.archive.models import Everything, call, flat
from tests.harness import assert_same

MIB = 1 << 20


def constant(size):
    return Constant(DType.BOOL, (size,), np.random.default_rng(0).integers(2, size=size, dtype=np.uint8))


def with_buckets(content, weight, count):
    """The saved model, with `count` buckets for each engine that share `weight`. They are not meant to run."""
    saved, padding = saved_file.read(io.BytesIO(content)), Padding((), (SharedWeight(weight, (0,)),), ())
    buckets = tuple(Bucket((("n", i, i),), plan=bytes([i]) * 100, kernels=b"k" * i) for i in range(count))
    program = rewritten(saved.program, EngineStep, lambda step: replace(step, padding=padding, buckets=buckets))
    return replace(saved, program=program)


def through_a_file(saved):
    saved_file.write(file := io.BytesIO(), saved)
    return saved_file.read(file)


def first_engine(saved):
    return instances(saved.program, EngineStep)[0]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_equal_data_is_stored_once_whatever_holds_it(content):
    weight = constant(MIB)
    saved = with_buckets(content, weight, 20)
    copies = {name: torch.tensor(weight.data) for name in "ab"}
    saved = replace(saved, program=replace(saved.program, state=copies), trace=encode(Input("x", value=copies)))
    saved_file.write(file := io.BytesIO(), saved)
    assert len(file.getvalue()) < len(content) + 1.1 * MIB
    stored = list(members_of(file.getvalue()).values())
    assert len(set(stored)) == len(stored)
    loaded = saved_file.read(file)
    assert_same([loaded.program.state, decode(loaded.trace).value], [copies, copies])
    loaded.program.state["a"].zero_()
    assert_same(loaded.program.state["b"], copies["b"])
    assert np.array_equal(first_engine(loaded).padding.weights[0].constant.data, weight.data)


def test_buckets_keep_their_plans_kernels_and_weights_even_without_layers(content):
    saved = with_buckets(content, weight := constant(100), 3)
    for step in map(first_engine, map(through_a_file, (saved, saved.without_layers()))):
        assert [(b.ranges, b.plan, b.kernels) for b in step.buckets] == [
            (b.ranges, b.plan, b.kernels) for b in first_engine(saved).buckets
        ]
        assert step.padding.weights[0].constant.digest == weight.digest
    assert first_engine(with_buckets(content, weight, 0).without_layers()).padding is None


@pytest.fixture
def large(content, tmp_path):
    saved_file.write(path := tmp_path / "large.stretto", with_buckets(content, constant(64 * MIB), 1))
    return path


def test_weights_are_in_memory_only_between_a_read_and_a_release(large):
    data = first_engine(saved_file.read(large)).padding.weights[0].constant.data
    gc.collect()
    before, known = resident(), weights.digest(data)
    assert resident() < before + 8 * MIB and data.ctypes.data % 256 == 0
    for _ in range(2):
        assert hashlib.sha256(data).hexdigest() == known
        assert resident() > before + 56 * MIB
        weights.release(data)
        assert resident() < before + 8 * MIB
    assert weights.digest(data[:-1]) == hashlib.sha256(data[:-1]).hexdigest()


def test_releasing_changes_no_data(content):
    step = first_engine(saved_file.read(io.BytesIO(content)))
    ones = np.ones(MIB, np.uint8)
    for data in (step.plan, step.plan[5:9], step.plan[:0], step.plan[::2], ones, ones[::-1], ones.data, b"", b"text"):
        before = bytes(data)
        weights.release(data)
        assert bytes(data) == before


def test_loading_and_saving_again_never_hold_the_weights(large):
    script = """
import re, sys
from stretto.archive import format
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
format.write(sys.argv[1], format.read(sys.argv[1]))
print(peak() - before)
"""
    before = large.read_bytes()
    assert int(subprocess.check_output([sys.executable, "-c", script, large])) < 24 * MIB
    assert large.read_bytes() == before


def test_saving_copies_no_weight(content, tmp_path):
    saved, tensor = with_buckets(content, constant(32 * MIB), 1), torch.ones(4, 4)
    tracemalloc.start()
    saved_file.write(tmp_path / "model.stretto", saved)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * MIB
    assert encode(Input("x", value=tensor)).arrays[0].ctypes.data == tensor.data_ptr()


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("harm", [overwrite, lambda path: os.truncate(path, 0), Path.unlink])
def test_a_loaded_model_does_not_depend_on_its_file(saved, harm):
    fast, arguments = stretto.load(saved), call(3)
    harm(saved)
    fast.save(saved)
    for candidate in (fast, stretto.load(saved)):
        assert_same(flat(candidate(*arguments)), flat(Everything()(*arguments)))


def test_mapped_tensors_are_writable_as_pytorch_expects(content):
    with warnings.catch_warnings(action="error"):
        program = saved_file.read(io.BytesIO(content)).program
    layers = [layer for step in instances(program, EngineStep) for layer in step.graph.layers]
    arrays = [layer.op.data for layer in layers if isinstance(layer.op, Constant)]
    assert program.variants[0].constants and arrays and all(array.flags.writeable for array in arrays)


def test_the_private_copy_has_no_name_and_goes_with_its_last_user(saved, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    plan = first_engine(saved_file.read(saved)).plan
    assert str(folder) in Path("/proc/self/maps").read_text() and not list(folder.iterdir())
    del plan
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("step", ["tempfile.TemporaryFile", "os.posix_fallocate"])
def test_with_no_room_for_the_copy_the_weights_stay_in_memory(saved, content, monkeypatch, step):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(step, fail)
    with pytest.warns(StrettoWarning, match="No space.*TMPDIR"):
        loaded = saved_file.read(saved)
    saved_file.write(again := io.BytesIO(), loaded)
    assert again.getvalue() == content
