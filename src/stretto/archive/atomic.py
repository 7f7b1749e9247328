"""Writes a file whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stretto.errors import StrettoError

UNFINISHED = ".stretto-unfinished-"
"""Begins the name of a file that is being written. Only a killed process leaves one behind."""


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
        unfinished = target.with_name(UNFINISHED + secrets.token_hex(8))
        mode = 0o600 if private or before else 0o666
        try:
            with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                if before:
                    with suppress(OSError):  # Some file systems have no permissions.
                        os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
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
