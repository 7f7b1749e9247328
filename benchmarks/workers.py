"""Each contender lives in a process of its own, which runs only while it is being asked something."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

CACHES = ("STRETTO_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
"""Through the last, the driver's, one contender would get the kernels that another has compiled."""
START_SECONDS = 180


class _Failed(NamedTuple):
    cause: str


def _serve(make, cache, pipe):
    os.environ.update(dict.fromkeys(CACHES, cache))
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    try:
        served = make()
        pipe.send(True)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))
    except Exception as error:
        traceback.print_exc()
        sys.stderr.flush()
        pipe.send(_Failed(traceback.format_exception_only(error)[0].splitlines()[0]))


def _children(parent):
    for status in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            if int((status / "stat").read_text().rpartition(")")[2].split()[1]) == parent:
                yield int(status.name)


def _freeze(pid):
    """Stops a process and its descendants, and lists them. Parents stop first, so that no new child is missed."""
    try:
        os.kill(pid, signal.SIGSTOP)
    except ProcessLookupError:
        return []
    return [pid, *(each for child in _children(pid) for each in _freeze(child))]


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def pin(cores):
    """Keeps every thread of this process to `cores`. Threads and children that start later inherit that."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


class Worker:
    """Holds what `make()` returns in another process, whose caches are all in the folder `cache`.

    Between questions that process and its children are stopped. So what a contender does in the background
    neither disturbs another's timing nor gains from the wait for its own.
    """

    def __init__(self, label, make, cache):
        spawn = multiprocessing.get_context("spawn")
        self.label, self.cache, self.failure = label, cache, None
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(make, cache, theirs))
        self._process.start()
        theirs.close()
        self._frozen, self._closed = [], False

    def wait(self, stage="start", seconds=START_SECONDS):
        """The next answer. If it fails or is late, this says so, ends the process and gives None."""
        try:
            answer = self._pipe.recv() if self._pipe.poll(max(seconds, 0)) else _Failed("it ran out of time")
        except (EOFError, OSError):
            self._process.join(1)
            answer = _Failed(f"its process ended with code {self._process.exitcode}")
        if isinstance(answer, _Failed):
            self.failure = f"{stage} failed: {answer.cause}"
            print(f"{self.label}: {self.failure}", flush=True)
            self.close()
            return None
        self.pause()
        return answer

    def fileno(self):
        """So that `multiprocessing.connection.wait` can watch several workers."""
        return self._pipe.fileno()

    def pause(self):
        self._frozen = _freeze(self._process.pid)

    def resume(self):
        _signal(self._frozen, signal.SIGCONT)

    def send(self, method, *arguments):
        """Starts a method, whose answer `wait` gives."""
        self.resume()
        with contextlib.suppress(OSError):  # `wait` reports it.
            self._pipe.send((method, arguments))

    def ask(self, method, *arguments, seconds):
        """What that method returns, which must not be None. None if the worker fails, or has failed before."""
        if self._closed:
            return None
        self.send(method, *arguments)
        return self.wait(method, seconds)

    def close(self):
        if not self._closed:
            self._closed = True
            if self._process.exitcode is None:
                _signal(_freeze(self._process.pid), signal.SIGKILL)
            self._process.join()


@contextlib.contextmanager
def workers():
    """Gives a function that starts a `Worker`, by default with empty caches. None of them outlives the block."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root, contextlib.ExitStack() as stack:
        # A stopped process would never notice that its parent has gone.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))

        def start(label, make, cache=None):
            return stack.enter_context(contextlib.closing(Worker(label, make, cache or tempfile.mkdtemp(dir=root))))

        yield start


def measured(makers, seconds):
    """Starts a worker for each label, and has all `prepare` side by side. Then each must `measure` alone, and ends.

    Gives each worker with both of its answers, which are None if it has failed.
    """
    with ThreadPoolExecutor(len(makers)) as pool, workers() as start:
        running = [start(label, make) for label, make in makers.items()]
        for worker in running:
            worker.wait()
        readiness = list(pool.map(lambda worker: worker.ask("prepare", seconds=seconds), running))
        for worker, ready in zip(running, readiness, strict=True):
            figures = worker.ask("measure", seconds=seconds)
            worker.close()
            yield worker, ready, figures
