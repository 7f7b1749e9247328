"""The zip itself: a manifest with the format's version, and a checksum for each other member."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from stretto.errors import StrettoError

FORMAT = 1
MANIFEST = "manifest.json"
MAX_BYTES = 64 << 30
MAX_JSON_BYTES = 128 << 20
MAX_MEMBERS = 20_000
MAX_EXPANSION = 50
"""How many times its own size a file may unpack to."""

_NAME = re.compile(r"(?:[a-z]+/){0,2}[a-z0-9]+\.(?:json|safetensors|plan)")
_AGAIN = "Copy it again, or compile and save the model again."


def damaged(cause: str) -> StrettoError:
    return StrettoError(f"it is damaged ({cause}). {_AGAIN}")


def pack(file: BinaryIO, facts: dict[str, Any], members: Iterable[tuple[str, bytes]]) -> None:
    """Members are stored as they are: weights hardly shrink, and loading must be quick."""
    checksums: dict[str, str] = {}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members:
            archive.writestr(_entry(name), content)
            checksums[name] = hashlib.sha256(content).hexdigest()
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


def unpack(file: BinaryIO) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the members that it lists, each checked. Nothing is written to disk."""
    size = file.seek(0, 2)
    if size > MAX_BYTES:
        raise StrettoError(f"it has {size} bytes, past the limit of {MAX_BYTES >> 30} GiB. Check the path.")
    with _open(file, size) as archive:
        entries = archive.infolist()
        names = {entry.filename for entry in entries}
        if MANIFEST not in names:
            raise _foreign(f"a zip with no {MANIFEST}")
        if excess := _past_limits(entries, size):
            raise StrettoError(f"{excess}. Stretto writes no such file. {_AGAIN}")
        manifest = _manifest(_read(archive, MANIFEST))
        checksums = manifest["sha256"]
        for name in (*names, *checksums):
            if not _NAME.fullmatch(name) and not re.fullmatch(r"([a-z]+/)+", name):
                raise StrettoError(f"it has a member {name!r:.80}, a path that Stretto never writes. {_AGAIN}")
        files = [entry.filename for entry in entries if not entry.is_dir()]
        if sorted(files) != sorted([MANIFEST, *checksums]):
            raise damaged("its members are not those that its manifest lists")

        def checked(name: str) -> bytes:
            content = _read(archive, name)
            if hashlib.sha256(content).hexdigest() != checksums[name]:
                raise damaged(f"{name} fails its checksum")
            return content

        # Both checksums release the GIL. The largest member goes first, as it takes longest.
        order = sorted(checksums, key=lambda name: -archive.getinfo(name).file_size)
        with ThreadPoolExecutor(4) as pool:
            return manifest, dict(zip(order, pool.map(checked, order), strict=True))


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


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise damaged(f"{name} is compressed in an unknown way")
    with archive.open(entry) as member:
        return member.read(entry.file_size)  # With a size, a member cannot inflate past what it declares.


def _manifest(text: bytes) -> dict[str, Any]:
    manifest = json.loads(text)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(f"a zip with another program's {MANIFEST}")
    if version > FORMAT:
        raise StrettoError(
            f"it is in format {version}, from Stretto {manifest.get('stretto')!s:.40}, and this version reads "
            f"format {FORMAT}. Upgrade Stretto."
        )
    return dict(manifest)
