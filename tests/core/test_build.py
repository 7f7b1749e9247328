"""The build process, and the verifier that guards it."""

import io
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import stretto
from stretto.compiled import runner_of
from stretto.compiler import cuts
from stretto.compiler.blame import blame
from stretto.errors import BuildError, Unsupported
from stretto.progress import progress
from stretto.targets.tensorrt import layers, library
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, MalformedLayer, Tensor
from tests.harness import check, sample

pytestmark = pytest.mark.oldest
MODULE = library.RTX


def chain(*ops, origin="op"):
    x = last = Tensor(DType.FLOAT32, (2, 3))
    made = []
    for index, op in enumerate(ops):
        made.append(Layer.of(op, [last], f"{origin}{index}"))
        last = made[-1].outputs[0]
    return Graph((x,), tuple(made), (last,))


SINE = layers.Unary("sin")


def test_the_verifier_tells_a_bug_from_a_limit():
    floats, integers = Tensor(DType.FLOAT32, (2,)), Tensor(DType.INT64, (2,))
    with pytest.raises(MalformedLayer):
        Layer.of(layers.Binary("sum"), [floats, integers], "")
    with pytest.raises(Unsupported, match="no sin for int64"):
        Layer.of(SINE, [integers], "")
    graph = chain(SINE, SINE)
    with pytest.raises(MalformedLayer, match="out of order"):
        Graph(graph.inputs, graph.layers[::-1], graph.outputs).verify()


def test_an_error_that_tensorrt_only_logs_is_fatal():
    with pytest.raises(BuildError, match="(?i)name") as caught:
        processes.build(chain(SINE, origin="x" * 5000), MODULE)
    assert caught.value.layer == 0


def test_a_failed_build_is_traced_to_its_layer():
    graph = chain(SINE, SINE, layers.Slice((0, 2), (2, 3), (1, 1)), SINE, SINE)
    with pytest.raises(BuildError):
        processes.build(graph, MODULE)
    assert blame(graph, BuildError("unknown"), lambda part: processes.build(part, MODULE)) is graph.layers[2]


def long_build():
    return chain(*[SINE, layers.Transpose((1, 0))] * 8000)


def once_building(act):
    """Call `act(pid)` a moment into the next build, and return the process that builds."""
    processes.build(chain(SINE), MODULE)
    process = processes._idle[MODULE, 0][-1].process

    def wait_and_act():
        while process in [worker.process for worker in processes._idle[MODULE, 0]]:
            time.sleep(0.01)
        time.sleep(1)
        act(process.pid)

    threading.Thread(target=wait_and_act, daemon=True).start()
    return process


def test_a_crash_is_an_error_and_the_next_build_works():
    graph = long_build()
    once_building(lambda pid: os.kill(pid, signal.SIGSEGV))
    with pytest.raises(BuildError, match="SIGSEGV"):
        processes.build(graph, MODULE)
    assert processes.build(chain(SINE), MODULE)


def test_ctrl_c_kills_the_build(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    graph = long_build()
    process = once_building(lambda pid: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        processes.build(graph, MODULE)
    assert process.returncode == -signal.SIGKILL
    assert processes.build(chain(SINE), MODULE)


def test_a_build_that_takes_too_long_is_stopped(monkeypatch):
    graph = long_build()
    monkeypatch.setattr(processes, "MAX_ENGINE_SECONDS", 0.2)
    with pytest.raises(stretto.StrettoError, match="did not finish building"):
        processes.build(graph, MODULE)


@pytest.mark.parametrize(("visible", "seen"), [(None, "1"), ("3, GPU-5f2e", "GPU-5f2e")])
def test_a_build_process_sees_only_its_own_gpu(monkeypatch, visible, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert (processes._showing_only(0), processes._showing_only(1)) == ({}, {"CUDA_VISIBLE_DEVICES": seen})


def test_the_build_process_does_not_import_pytorch():
    script = "import sys, stretto.targets.tensorrt.build.worker; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with progress() as announce:
        announce("Building [engine] 0")
    assert ("Building [engine] 0" in screen.getvalue()) == terminal


def test_a_very_long_engine_is_cut_where_little_crosses(monkeypatch):
    monkeypatch.setattr(cuts, "MAX_LAYERS", 50)
    monkeypatch.setattr(cuts, "PIECE", 30)

    def model(x, gain):
        gain = gain.exp()
        for _ in range(20):
            x = x.sin() * gain + x.cos()
        return x

    fast = check(
        model, (sample(2, 4), sample(4) / 9), (sample(5, 4), sample(4) / 9), shapes=["1..5,4", "4"], float32=1e-3
    )
    assert [len(step.graph.inputs) for step in runner_of(fast).program.variants[0].engines()] == [2, 2, 2]


def test_large_weights_are_copied_by_the_end_of_the_compile():
    model, x = torch.nn.Linear(64, 64).eval(), sample(2, 64)
    fast = stretto.compile(model, x)
    fast.save(before := io.BytesIO())
    model.weight.data.zero_()
    fast.save(after := io.BytesIO())
    layers = [next(runner_of(stretto.load(file)).program.variants[0].engines()).graph for file in (before, after)]
    assert layers[0].digest == layers[1].digest
