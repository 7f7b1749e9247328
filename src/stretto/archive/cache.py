"""The cache on disk: one file for each entry, the least recently used going first.

There are no locks, so a killed process blocks nobody. An entry appears by renaming, and begins with
a checksum of its key and content, so that whatever else is found under its name is a miss.
"""

import hashlib
import os
import re
import stat
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

from stretto import system
from stretto.archive.atomic import UNFINISHED, replacing
from stretto.errors import StrettoError, StrettoWarning

CacheOption = bool | str | os.PathLike[str] | None

DEFAULT_GIB = 10
_OURS = re.compile(rf"[0-9a-f]{{64}}\.entry|{re.escape(UNFINISHED)}[0-9a-f]+")


def open_cache(option: CacheOption = True) -> "DiskCache | None":
    """The cache that a `cache=` option asks for: the usual one, none, or the one in a folder."""
    if option is None or option is False:
        return None
    if option is True:
        user_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        option = os.environ.get("STRETTO_CACHE") or os.path.join(user_caches, "stretto")
    if not isinstance(option, str | os.PathLike) or not os.fspath(option):
        raise StrettoError(f"`cache` is {option!r}. Give True, False or the path of a folder.")
    gib = os.environ.get("STRETTO_CACHE_GIB", "").strip() or str(DEFAULT_GIB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", gib):
        raise StrettoError(f"STRETTO_CACHE_GIB is {gib!r}. Set it to a number of GiB, such as 20 or 0.5.")
    return DiskCache(Path(os.path.expanduser(option)).absolute(), int(float(gib) * 2**30))


@cache
def _builder_digest() -> bytes:
    """Stands for the code that turns a layer graph into a plan, which can change within a version."""
    target = Path(__file__).parents[1] / "targets" / "tensorrt"
    sources = sorted(path for path in target.rglob("*.py") if path.parent.name not in ("converters", "builder"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _checksum(path: Path, content: bytes) -> bytes:
    hashed = hashlib.sha256(path.name.encode())
    hashed.update(content)
    return hashed.digest()


class DiskCache:
    """A `Store` of at most `limit` bytes. No fault of the disk reaches the caller."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._warned = False

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(_builder_digest() + key.encode()).hexdigest()}.entry"

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            if not stat.S_ISREG(path.lstat().st_mode):
                return None
            with open(path, "rb", buffering=0, opener=system.open_plainly) as file:
                # A plan is native code: take none that another user could have written.
                if not system.is_private(os.fstat(file.fileno())):
                    return None
                checksum, content = file.read(32), file.read()
        except OSError:
            return None
        if not checksum or checksum != _checksum(path, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return content

    def put(self, key: str, content: bytes) -> None:
        path = self._path(key)
        checksum = _checksum(path, content)
        size = len(checksum) + len(content)
        if size > self.limit:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path, private=True, durable=False) as file:
                file.write(checksum)
                file.write(content)
            self._trim()
        except (OSError, StrettoError) as error:
            if not self._warned:
                self._warned = True
                cause = getattr(error.__cause__ or error, "strerror", error)
                warnings.warn(
                    f"The cache in '{self.folder}' cannot be written ({cause}), so engines will be built again "
                    "next time. Set STRETTO_CACHE to another folder, or pass `cache=False`.",
                    StrettoWarning,
                    stacklevel=2,
                )

    def _trim(self) -> None:
        """Touches only files named as ours are, since the folder may hold the user's too."""
        found = []
        for path in self.folder.iterdir():
            if _OURS.fullmatch(path.name):
                with suppress(OSError):  # Another process may be trimming too.
                    found.append((path.lstat(), path))
        total = 0
        for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            total += status.st_size
            if total > self.limit:
                with suppress(OSError):
                    path.unlink()
