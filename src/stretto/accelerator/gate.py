"""Keeps the original code of other threads from running during a compile.

Export changes the whole process while it traces: `torch.compiler.is_compiling()` is true in every thread, for one.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 10.0
"""A call that has not ended by then is probably waiting for the very thread that wants to compile."""

_changed = threading.Condition()
_running: set[int] = set()
_compiling: list[int] = []


@contextmanager
def running() -> Iterator[None]:
    me = threading.get_ident()
    with _changed:
        if outermost := me not in _running:
            _changed.wait_for(lambda: _compiling in ([], [me]))
            _running.add(me)
    try:
        yield
    finally:
        if outermost:
            with _changed:
                _running.discard(me)
                _changed.notify_all()


@contextmanager
def compiling() -> Iterator[None]:
    """While a thread waits for its turn, it does not count as running."""
    me = threading.get_ident()
    with _changed:
        paused = _running & {me}
        _running.discard(me)
        _changed.notify_all()
        _changed.wait_for(lambda: not _compiling)
        _compiling.append(me)
    try:
        with _changed:
            _changed.wait_for(lambda: not _running, PATIENCE_SECONDS)
        yield
    finally:
        with _changed:
            _compiling.clear()
            _running.update(paused)
            _changed.notify_all()
