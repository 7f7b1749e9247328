"""The table of weights. A weight is known by its content, so it is held once however many graphs use it.

A loaded model's weights and plans are mapped from a file, and take memory only while something reads them.
"""

import hashlib
import mmap
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import numpy as np

from stretto import system

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Blob: TypeAlias = bytes | memoryview
"""A plan or compiled kernels. A view lies in a mapped file."""

HASHING_THREADS = 4


class Table:
    """Data by its digest, in the order in which it was first added."""

    def __init__(self) -> None:
        self.entries: dict[str, Bytes | Blob] = {}

    def add(self, items: Iterable[Bytes | Blob]) -> list[str]:
        """The key of each item. Nothing is copied."""
        items = list(items)
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            keys = list(pool.map(digest, items))
        for key, item in zip(keys, items, strict=True):
            self.entries.setdefault(key, item)
        return keys


class _Mapping(mmap.mmap):
    address: int
    digests: dict[tuple[int, int], str]
    """By start and size, for the parts whose digest is known."""


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_mappings_lock = threading.Lock()


def map_file(file: IO[bytes], digests: dict[tuple[int, int], str]) -> memoryview:
    """All of a file that nothing will change again. `digests` has those of its parts, by start and size.

    The view is copy-on-write only because PyTorch warns of read-only memory. Nothing may write to it.
    """
    mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY)
    view = memoryview(mapping)
    mapping.address, mapping.digests = np.asarray(view).ctypes.data, digests
    with _mappings_lock:
        _mappings.add(mapping)
    return view


def _place(data: Bytes | Blob) -> tuple[_Mapping, int, int] | None:
    """The mapping that `data` lies in, with its start and size there."""
    array = data if isinstance(data, np.ndarray) else np.asarray(memoryview(data))
    address = array.ctypes.data
    with _mappings_lock:
        mapping = next((m for m in _mappings if m.address <= address < m.address + len(m)), None)
    if mapping is None or not array.flags.c_contiguous:
        return None
    return mapping, address - mapping.address, array.nbytes


def digest(data: Bytes | Blob) -> str:
    """The SHA-256 of `data`. A mapped weight or plan is not read again for it."""
    if (place := _place(data)) and (known := place[0].digests.get(place[1:])):
        return known
    return hashlib.sha256(memoryview(data)).hexdigest()  # type: ignore[arg-type]


def release(data: Bytes | Blob) -> None:
    """Say that `data` will not be read again soon. If it is mapped from a file, its pages leave memory."""
    if place := _place(data):
        mapping, start, size = place
        # A neighbour that shares a page loses nothing: its next read maps the page again.
        first = start - start % mmap.PAGESIZE
        system.drop_pages(mapping, first, start + size - first)
