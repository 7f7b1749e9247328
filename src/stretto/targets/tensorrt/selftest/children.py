"""Child processes for work that may crash, hang, or leave the GPU unusable for the rest of its process."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

from stretto.errors import BuildError, StrettoError, summarize

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

Result = TypeVar("Result")


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which decides.
    os.dup2(2, 1)  # Whatever native code prints must stay out of the parent's results.
    while True:
        work = pipe.recv()
        try:
            reply = work()
        except StrettoError as error:
            reply = error
        except Exception as error:
            reply = StrettoError(summarize(error))
        pipe.send(reply)


class Children:
    """One process for each thread that calls, so that a crash is laid at the door of one piece of work."""

    def __init__(self, max_seconds: float = 120) -> None:
        self._max_seconds = max_seconds
        self._of_thread: dict[int, tuple[BaseProcess, Connection]] = {}
        self._lock, self._closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            for process, _pipe in self._of_thread.values():
                process.kill()

    def _own(self) -> tuple[BaseProcess, Connection]:
        with self._lock:
            if self._closed:
                raise StrettoError("it was cancelled")
            if (thread := threading.get_ident()) not in self._of_thread:
                context = multiprocessing.get_context("spawn")
                ours, theirs = context.Pipe()
                with theirs:
                    (process := context.Process(target=_serve, args=(theirs,), daemon=True)).start()
                self._of_thread[thread] = process, ours
            return self._of_thread[thread]

    def call(self, work: Callable[[], Result]) -> Result:
        """What `work` returns. Whatever goes wrong is raised as a `StrettoError`."""
        process, pipe = self._own()
        reply: Any = StrettoError(f"it did not end within {self._max_seconds:g} s")
        try:
            pipe.send(work)
            if pipe.poll(self._max_seconds):
                reply = pipe.recv()
        except (EOFError, OSError):
            process.join()
            reply = StrettoError(f"its process died with status {process.exitcode}")
        if not isinstance(reply, StrettoError):
            return reply  # type: ignore[no-any-return]
        if not isinstance(reply, BuildError):  # A build has a process of its own, so it spoils nothing.
            with self._lock, pipe:
                del self._of_thread[threading.get_ident()]
                process.kill()
        raise reply
