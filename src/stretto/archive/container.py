"""The zip itself: a manifest with the format's version, and a checksum for each other member."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import IO, Any, BinaryIO

from stretto import weights
from stretto.archive.private_copy import PrivateCopy
from stretto.errors import StrettoError

FORMAT = 2
MANIFEST = "manifest.json"
MAX_BYTES = 64 << 30
MAX_JSON_BYTES = 128 << 20
MAX_MEMBERS = 100_000
MAX_EXPANSION = 50
"""How many times its own size a file may unpack to."""
CHUNK_BYTES = 1 << 20
"""How much of a member is in memory at once while it is written or checked."""

Member = tuple[str, weights.Bytes | weights.Blob, str]
"""A name, the content and its digest."""

_NAME = re.compile(r"(?:[a-z]+/){0,2}[a-z0-9]+\.(?:json|bin|safetensors|plan)")
_AGAIN = "Copy it again, or compile and save the model again."


def damaged(cause: str) -> StrettoError:
    return StrettoError(f"it is damaged ({cause}). {_AGAIN}")


def pack(file: BinaryIO, facts: dict[str, Any], members: Iterable[Member]) -> None:
    """Members are stored as they are: weights hardly shrink, and loading must be quick."""
    checksums: dict[str, str] = {}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content, checksum in members:
            entry, view = _entry(name), memoryview(content)  # type: ignore[arg-type]
            entry.file_size, checksums[name] = len(view), checksum
            with archive.open(entry, "w") as member:
                for start in range(0, len(view), CHUNK_BYTES):
                    member.write(view[start : start + CHUNK_BYTES])
                    weights.release(view[start : start + CHUNK_BYTES])
            weights.release(view)  # Reading a page also maps those around it.
        archive.writestr(_entry(MANIFEST), json.dumps({"format": FORMAT, **facts, "sha256": checksums}, indent=2))
        if excess := _past_limits(archive.infolist(), MAX_BYTES):
            raise StrettoError(f"The model cannot be saved: {excess}. Pass `portable=False`, or compile it in parts.")


def _entry(name: str) -> zipfile.ZipInfo:
    """With no date, so that equal models give equal files."""
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    return entry


def _past_limits(entries: list[zipfile.ZipInfo], size: int) -> str | None:
    total, limit = sum(entry.file_size for entry in entries), min(MAX_BYTES, size * MAX_EXPANSION)
    if len(entries) > MAX_MEMBERS:
        return f"it has {len(entries)} members, past the limit of {MAX_MEMBERS}"
    if total > limit:
        return f"it unpacks to {total} bytes, past the limit of {MAX_BYTES >> 30} GiB or {MAX_EXPANSION} times its size"
    if any(entry.filename.endswith(".json") and entry.file_size > MAX_JSON_BYTES for entry in entries):
        return f"it holds JSON past the limit of {MAX_JSON_BYTES >> 20} MiB"
    return None


def unpack(file: BinaryIO) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """The manifest, and the members that it lists, each checked. They do not depend on `file` afterwards."""
    size = file.seek(0, 2)
    if size > MAX_BYTES:
        raise StrettoError(f"it has {size} bytes, past the limit of {MAX_BYTES >> 30} GiB. Check the path.")
    with _open(file, size) as archive:
        entries = archive.infolist()
        names = {entry.filename for entry in entries}
        if 0 not in [entry.header_offset for entry in entries] and entries:  # This is a zip among its members.
            raise damaged("it is cut short")
        if MANIFEST not in names:
            raise _foreign(f"a zip with no {MANIFEST}")
        if excess := _past_limits(entries, size):
            raise StrettoError(f"{excess}. Stretto writes no such file. {_AGAIN}")
        with _member(archive, MANIFEST) as member:  # With a size, it cannot inflate past what it declares.
            manifest = _manifest(member.read(archive.getinfo(MANIFEST).file_size))
        checksums = manifest["sha256"]
        for name in (*names, *checksums):
            if not _NAME.fullmatch(name) and not re.fullmatch(r"([a-z]+/)+", name):
                raise StrettoError(f"it has a member {name!r:.80}, a path that Stretto never writes. {_AGAIN}")
        files = [entry.filename for entry in entries if not entry.is_dir()]
        if sorted(files) != sorted([MANIFEST, *checksums]):
            raise damaged("its members are not those that its manifest lists")
        return manifest, _checked_members(archive, checksums)


def _checked_members(archive: zipfile.ZipFile, checksums: dict[str, str]) -> dict[str, memoryview]:
    """The bytes that are checked are the very ones that are kept, even if the file changes meanwhile."""
    sizes = {name: archive.getinfo(name).file_size for name in checksums}

    def check(name: str) -> None:
        hashed, offset = hashlib.sha256(), 0
        with _member(archive, name) as member:
            while chunk := member.read(CHUNK_BYTES):
                hashed.update(chunk)
                copy.write(name, offset, chunk)
                offset += len(chunk)
        if hashed.hexdigest() != checksums[name] or offset != sizes[name]:
            raise damaged(f"{name} fails its checksum")

    # Both checksums release the GIL. The largest member goes first, as it takes longest.
    with closing(PrivateCopy(sizes)) as copy, ThreadPoolExecutor(weights.HASHING_THREADS) as pool:
        list(pool.map(check, sorted(sizes, key=sizes.__getitem__, reverse=True)))
        return copy.members(checksums)


def _foreign(what: str) -> StrettoError:
    return StrettoError(
        f"it is {what}, not a compiled model. Load a file that `save` wrote; give any other to `stretto.compile`."
    )


def _open(file: BinaryIO, size: int) -> zipfile.ZipFile:
    file.seek(0)
    start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise StrettoError("it is only a Git LFS pointer to the model. Run `git lfs pull`.")
    if not start.startswith(b"PK"):
        raise _foreign("some other kind of file" if size else "empty")
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise damaged("it is cut short, or its list of members is broken") from error


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise damaged(f"{name} is compressed in an unknown way")
    return archive.open(entry)


def _manifest(text: bytes) -> dict[str, Any]:
    manifest = json.loads(text)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(f"a zip with another program's {MANIFEST}")
    if version > FORMAT:
        raise StrettoError(
            f"it is in format {version}, from Stretto {manifest.get('stretto')!s:.40}, and this version reads "
            f"formats up to {FORMAT}. Upgrade Stretto."
        )
    return dict(manifest)
