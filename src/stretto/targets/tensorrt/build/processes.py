"""Builds engines in a child process, which is kept for the next build."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import IO, Any

from stretto import system
from stretto.errors import BuildError, StrettoError
from stretto.targets.tensorrt.build import jobs
from stretto.targets.tensorrt.build.messages import send
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.quirks.confused_kernels import confused_kernels, unfused
from stretto.targets.tensorrt.quirks.lost_copies import with_no_lost_copy

_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=65535:glibc.malloc.hugetlb=1"}
"""For a build process. NumPy's idle threads would spin on every core, and a third of a build is spent on memory."""


Job = partial[Any]
"""A function that has all its arguments but a `Bench`."""
MAX_SECONDS = 900
"""For one bucket. TensorRT never finishes compiling some kernels, and a bucket can be done without."""
MAX_ENGINE_SECONDS = 4 * 3600
"""For an engine, which cannot."""


def _showing_only(gpu: int) -> dict[str, str]:
    """TensorRT builds for the first GPU that it sees, so the environment makes that this one."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = str(gpu) if visible is None else "".join(visible.split(",")[gpu : gpu + 1]).strip()
    return {"CUDA_VISIBLE_DEVICES": entry} if gpu else {}


class _Worker:
    def __init__(self, module: str, gpu: int) -> None:
        self.log, self.weights = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self.plan = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        """On disk, a plan takes no memory until TensorRT has let go of its own copies of the weights."""
        search_path = os.pathsep.join([str(Path(__file__).parents[4]), *filter(None, sys.path)])
        files: list[IO[bytes]] = [self.plan, self.weights]
        arguments = [module, str(os.getpid()), *(str(file.name) for file in files)]
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, "-P", "-m", "stretto.targets.tensorrt.build.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            pipesize=1 << 20,
            env={**_SETTINGS, **os.environ, **_showing_only(gpu), "PYTHONPATH": search_path},
            **system.child_options(files),  # Ctrl-C reaches the parent, which decides.
        )
        self._is_rehearsing = False

    def rehearse(self, job: Job) -> None:
        """Starts a small job for the sake of what it loads. The next exchange drops its reply."""
        assert self.process.stdin
        with contextlib.suppress(OSError):  # That exchange reports the death of the process.
            send(job, self.process.stdin, self.weights)
        self._is_rehearsing = True

    def exchange(self, job: Job, seconds: float) -> Any:
        """What the job returns or else has written, or its error. If the process dies, that is raised."""
        assert self.process.stdin and self.process.stdout
        (timer := threading.Timer(seconds, self.process.kill)).daemon = True
        deadline = time.monotonic() + seconds
        timer.start()
        try:
            if self._is_rehearsing:
                self._is_rehearsing = False
                pickle.load(self.process.stdout)
            send(job, self.process.stdin, self.weights)
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if time.monotonic() >= deadline:
                self.process.wait()
                raise StrettoError(
                    f"TensorRT did not finish building in {seconds / 60:.0f} minutes. Try narrower ranges."
                ) from None
            raise self._cause_of_death() from None
        except OSError as error:
            if self.process.poll() is not None:  # Windows has another error for a broken pipe.
                raise self._cause_of_death() from None
            raise StrettoError(
                f"The weights cannot be written to a temporary file ({error}). Set TMPDIR elsewhere."
            ) from error
        finally:
            timer.cancel()
        with contextlib.suppress(OSError):  # Windows refuses while the process has them mapped.
            self.weights.truncate(0)
        self.plan.seek(0)
        plan = self.plan.read()
        self.plan.seek(0)
        self.plan.truncate()
        return plan if reply is None else reply

    def _cause_of_death(self) -> StrettoError:
        crash = system.crash_name(self.process.wait())
        if crash == "SIGKILL":
            return StrettoError("The build process was killed, most likely for lack of memory.")
        if crash:
            return BuildError(f"TensorRT crashed with {crash}")
        self.log.seek(0)
        return StrettoError(f"The build process failed:\n{self.log.read().decode(errors='replace')[-2000:]}")

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.log, self.plan, self.weights, self.process:
            pass


_idle: defaultdict[tuple[str, int], list[_Worker]] = defaultdict(list)
_ahead: defaultdict[tuple[Callable[..., Any], str, int], list[_Worker]] = defaultdict(list)
"""By the function of the jobs that they wait for."""
system.after_fork(_idle.clear)
system.after_fork(_ahead.clear)


@atexit.register
def _stop_all() -> None:
    for workers in _idle.values():
        while workers:
            workers.pop().stop()


def prepare(module: str, gpu: int = 0) -> None:
    """Start a build process now, so that it is ready when the graph is."""
    if not _idle[module, gpu]:
        _idle[module, gpu].append(_Worker(module, gpu))


@contextlib.contextmanager
def started_ahead(function: Callable[..., Any], module: str, gpu: int, rehearsal: Job | None = None) -> Iterator[None]:
    """Start a process now, for a job of that function that runs side by side with others during the block."""
    waiting, worker = _ahead[function, module, gpu], _Worker(module, gpu)
    if rehearsal:
        worker.rehearse(rehearsal)
    waiting.append(worker)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Whoever has taken it stops it.
            waiting.remove(worker)
            worker.stop()


def _take(waiting: list[_Worker], module: str, gpu: int) -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := waiting.pop()).process.poll() is not None:
            worker.stop()
        return worker
    return _Worker(module, gpu)


def build(graph: Graph, module: str, gpu: int = 0, names: dict[str, str] | None = None) -> bytes:
    """The plan for `graph`, its tensors renamed by `names`. Raises `BuildError` if TensorRT refuses it or crashes."""
    graph.verify()
    plan = _build(graph, module, gpu, names)
    if not graph.dynamic or not (found := confused_kernels(plan)):
        return plan
    # TensorRT may have joined or folded weights, so that none has those sizes. Then every product is kept apart.
    for weights in (found, None):
        del plan
        try:
            plan = _build(unfused(graph, weights), module, gpu, names)
        except BuildError as error:
            raise BuildError(str(error)) from None  # Its layer is counted in the other graph.
        if not confused_kernels(plan):
            return plan
    raise BuildError("it fuses two layers in a way that gives wrong results")


def _on_kept_worker(job: Job, module: str, gpu: int, seconds: float) -> Any:
    worker = _take(_idle[module, gpu], module, gpu)
    try:
        reply = worker.exchange(job, seconds)
    except BaseException:
        worker.stop()
        raise
    _idle[module, gpu].append(worker)
    return reply


def _build(graph: Graph, module: str, gpu: int = 0, names: dict[str, str] | None = None) -> bytes:
    def once(graph: Graph) -> bytes:
        plan = _on_kept_worker(partial(jobs.write_plan, graph=graph, names=names), module, gpu, MAX_ENGINE_SECONDS)
        if isinstance(plan, StrettoError):
            raise plan
        return plan  # type: ignore[no-any-return]

    return with_no_lost_copy(once, graph)


@contextlib.contextmanager
def _side_by_side(work: Sequence[Job], module: str, count: int, gpu: int) -> Iterator[Iterator[Any]]:
    """Start the jobs in `count` processes, which end with the block, since they may hold GPU memory."""
    waiting, replies = deque(range(count, len(work))), [Future[Any]() for _ in work]
    workers: list[_Worker] = []

    def serve(worker: _Worker, index: int) -> None:
        with contextlib.suppress(IndexError):
            while True:
                try:
                    if worker.process.poll() is not None:
                        workers.append(worker := _Worker(module, gpu))
                    replies[index].set_result(worker.exchange(work[index], MAX_SECONDS))
                except StrettoError as error:
                    replies[index].set_result(error)
                except Exception as error:
                    replies[index].set_exception(error)
                index = waiting.popleft()
        worker.process.kill()

    try:
        for index, job in enumerate(work[:count]):
            workers.append(_take(_ahead[job.func, module, gpu], module, gpu))
            threading.Thread(target=serve, args=(workers[-1], index), daemon=True).start()
        yield (reply.result() for reply in replies)
    finally:
        waiting.clear()
        for worker in workers:
            worker.stop()


def each(work: Sequence[Job], module: str, count: int, gpu: int = 0) -> Generator[Any, None, None]:
    """Each job's result or error, in order, from `count` processes of their own or else from the kept one."""
    if count:
        with _side_by_side(work, module, count, gpu) as replies:
            yield from replies
        return
    for job in work:
        try:
            yield _on_kept_worker(job, module, gpu, MAX_SECONDS)
        except StrettoError as error:
            yield error


@contextlib.contextmanager
def compiling_kernels(graphs: Sequence[Graph], module: str, gpu: int) -> Iterator[list[bytes]]:
    """Compile each graph's kernels in a process of its own, during the block. After it, the list holds them.

    A graph that fails is left out, since a kernel that is missing is only compiled later.
    """
    kernels: list[bytes] = []
    work = [partial(jobs.compile_kernels, graph=graph) for graph in graphs]
    with _side_by_side(work, module, len(work), gpu) as replies:
        yield kernels
        kernels += [reply for reply in replies if isinstance(reply, bytes)]
