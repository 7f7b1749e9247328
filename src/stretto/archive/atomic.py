"""Writes a file whole or not at all."""

import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stretto.errors import StrettoError

UNFINISHED = ".stretto-unfinished-"
"""Begins the name of a file that is being written. Only a killed process leaves one behind."""
ABANDONED_SECONDS = 3600
"""Until it has lain untouched so long, another process may still be writing it."""


def unfinished_in(folder: Path) -> Path:
    """A new name for a file or folder that is being written there. What killed processes left is cleared first."""
    with suppress(OSError):
        for name in filter(re.compile(rf"{re.escape(UNFINISHED)}[0-9a-f]+").fullmatch, os.listdir(folder)):
            with suppress(OSError):
                status = (path := folder / name).lstat()
                if status.st_mtime < time.time() - ABANDONED_SECONDS:
                    (shutil.rmtree if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
    return folder / (UNFINISHED + secrets.token_hex(8))


@contextmanager
def replacing(path: str | os.PathLike[str], *, private: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well.

    A `private` file is its owner's alone. Any other is written through a link and keeps the permissions
    of the file that it replaces, as with `open`. A `durable` one also survives a power cut.
    """
    if "\0" in os.fspath(path):
        raise StrettoError(f"Cannot write {os.fspath(path)!r}: a path cannot hold a null character.")
    try:
        target = Path(path) if private else Path(os.path.realpath(os.path.expanduser(path)))
        before = None if private or not target.exists() else target.stat()
        if before and not stat.S_ISREG(before.st_mode):
            raise StrettoError(f"Cannot write '{path}': it is a folder or a device. Give the path of a file.")
        unfinished = unfinished_in(target.parent)
        mode = 0o600 if private or before else 0o666
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if before:
                    with suppress(OSError):  # Some file systems have no permissions.
                        os.chmod(unfinished, stat.S_IMODE(before.st_mode))
                if durable:
                    os.fsync(file.fileno())
            os.replace(unfinished, target)
        except BaseException:
            with suppress(OSError):
                unfinished.unlink()
            raise
    except OSError as error:
        raise StrettoError(
            f"Cannot write '{path}': {error.strerror or error}. Nothing there was changed. "
            "Check that the folder exists, is writable and has room."
        ) from error
