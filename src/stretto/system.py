"""What differs between Linux and Windows."""

import mmap
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

if sys.platform == "win32":
    import _winapi

    def cores() -> int:
        return os.cpu_count() or 1

    def after_fork(action: Callable[[], object]) -> None:
        pass

    def open_plainly(name: str, flags: int) -> int:
        return os.open(name, flags)

    def is_private(status: os.stat_result) -> bool:
        """A status shows nothing of a file's access list. By default, a user's folder is theirs alone."""
        return True

    def reserve(file: IO[bytes], size: int) -> None:
        file.truncate(size)

    def drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
        pass

    def child_options(files: Sequence[IO[bytes]]) -> dict[str, Any]:
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

    def open_shared(name: str) -> int:
        return os.open(name, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)

    def wait_for_parent(parent: int) -> None:
        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)

    def crash_name(status: int) -> str | None:
        """`abort` exits with 3, and a fault with a status from 0xC0000000."""
        return f"status {status:#x}" if status == 3 or status >= 0xC0000000 else None

else:
    import signal

    def cores() -> int:
        return len(os.sched_getaffinity(0))

    def after_fork(action: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=action)

    def open_plainly(name: str, flags: int) -> int:
        """An opener that follows no link and waits for no pipe."""
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)

    def is_private(status: os.stat_result) -> bool:
        """Whether only this user can have written the file."""
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def reserve(file: IO[bytes], size: int) -> None:
        os.posix_fallocate(file.fileno(), 0, size)

    def drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
        mapping.madvise(mmap.MADV_DONTNEED, start, size)

    def child_options(files: Sequence[IO[bytes]]) -> dict[str, Any]:
        """For `Popen`: a child that Ctrl-C does not reach, and that can open these temporary files."""
        return {"pass_fds": [file.fileno() for file in files], "start_new_session": True}

    def open_shared(name: str) -> int:
        """In that child, a descriptor for the temporary file with this `name`."""
        return int(name)

    def wait_for_parent(parent: int) -> None:
        """Return once the process that started this one has ended."""
        starter = os.getppid()  # Not `parent`, if `sys.executable` is a launcher.
        while os.getppid() == starter:
            time.sleep(0.5)

    def crash_name(status: int) -> str | None:
        """What a process with this exit status died of, unless it ended by itself."""
        return signal.Signals(-status).name if status < 0 else None
