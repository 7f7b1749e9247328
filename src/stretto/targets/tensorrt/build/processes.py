"""Builds engines in a child process, which is kept for the next build."""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from stretto.errors import BuildError, StrettoError
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.quirks.confused_kernels import confused_kernels, unfused

_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=65535:glibc.malloc.hugetlb=1"}
"""For a build process. NumPy's idle threads would spin on every core, and a third of a build is spent on memory."""


class _Worker:
    def __init__(self, module: str) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.plan = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        """On disk, a plan takes no memory until TensorRT has let go of its own copies of the weights."""
        search_path = os.pathsep.join([str(Path(__file__).parents[4]), *filter(None, sys.path)])
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stretto.targets.tensorrt.build.worker", module, str(self.plan.fileno())],
            pass_fds=[self.plan.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            pipesize=1 << 20,
            env={**_SETTINGS, **os.environ, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C reaches the parent, which decides.
        )

    def exchange(self, graph: Graph, gpu: int | None = None) -> tuple[bytes, StrettoError | None]:
        """The graph's plan, or with a `gpu`, the kernels that the plan compiles to there."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump((graph, gpu), self.process.stdin, protocol=5)
            self.process.stdin.flush()
            error = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise self._cause_of_death() from None
        self.plan.seek(0)
        plan = self.plan.read()
        self.plan.seek(0)
        self.plan.truncate()
        return plan, error

    def _cause_of_death(self) -> StrettoError:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return StrettoError("The build process was killed, most likely for lack of memory.")
        if status < 0:
            return BuildError(f"TensorRT crashed with {signal.Signals(-status).name}")
        self.log.seek(0)
        return StrettoError(f"The build process failed:\n{self.log.read().decode(errors='replace')[-2000:]}")

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.log, self.plan, self.process:
            pass


_idle: defaultdict[str, list[_Worker]] = defaultdict(list)
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _stop_all() -> None:
    for workers in _idle.values():
        while workers:
            workers.pop().stop()


def prepare(module: str) -> None:
    """Start a build process now, so that it is ready when the graph is."""
    if not _idle[module]:
        _idle[module].append(_take(module))


def _take(module: str) -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle[module].pop()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker(module)


def build(graph: Graph, module: str) -> bytes:
    """The plan for `graph`. Raises `BuildError` if TensorRT refuses it or crashes."""
    graph.verify()
    plan = _build(graph, module)
    if not graph.dynamic or not (found := confused_kernels(plan)):
        return plan
    # TensorRT may have joined or folded weights, so that none has those sizes. Then every product is kept apart.
    for weights in (found, None):
        del plan
        try:
            plan = _build(unfused(graph, weights), module)
        except BuildError as error:
            raise BuildError(str(error)) from None  # Its layer is counted in the other graph.
        if not confused_kernels(plan):
            return plan
    raise BuildError("it fuses two layers in a way that gives wrong results")


def _build(graph: Graph, module: str) -> bytes:
    worker = _take(module)
    try:
        plan, error = worker.exchange(graph)
    except BaseException:
        worker.stop()
        raise
    _idle[module].append(worker)
    if error:
        raise error
    return plan


@contextlib.contextmanager
def compiling_kernels(graphs: Sequence[Graph], module: str, gpu: int) -> Iterator[list[bytes]]:
    """Compile each graph's kernels in a process of its own, during the block. After it, the list holds them.

    A graph that fails is left out, since a kernel that is missing is only compiled later.
    """
    kernels: list[bytes] = []

    def ask(worker: _Worker, graph: Graph) -> None:
        with contextlib.suppress(StrettoError, ValueError):  # The second is for a worker that was stopped.
            compiled, error = worker.exchange(graph, gpu)
            worker.process.kill()  # It holds GPU memory.
            if not error:
                kernels.append(compiled)

    with contextlib.ExitStack() as workers:
        threads = []
        for graph in graphs:
            workers.callback((worker := _Worker(module)).stop)
            threads.append(threading.Thread(target=ask, args=(worker, graph), daemon=True))
            threads[-1].start()
        yield kernels
        for thread in threads:
            thread.join()
