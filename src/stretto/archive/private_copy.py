"""Where a loaded file's members are kept.

Mapping the user's own file would end in SIGBUS if they cut it short, and in wrong answers if they wrote over
it, as `cp` does. So its members are copied, as they are checked, into a temporary file that has no name.
"""

import tempfile
import threading
import warnings
from collections.abc import Mapping

import numpy as np

from stretto import system, weights
from stretto.errors import StrettoWarning

ALIGNMENT = 256
"""Suits every dtype, vector instructions and TensorRT's reading of a plan."""


class PrivateCopy:
    """Room for members of the given sizes. Several threads may write to it at once."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        total = 0
        for name, size in sizes.items():
            self._places[name] = total, size
            total += (size // ALIGNMENT + 1) * ALIGNMENT
        self._file = self._memory = None
        self._writing = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            system.reserve(self._file, max(total, 1))
        except OSError as error:
            self.close()
            self._memory = np.empty(total, np.uint8).data
            warnings.warn(
                f"The model's {total / 2**20:.0f} MiB cannot be copied to a temporary file ({error.strerror}), so "
                "they stay in memory. Set TMPDIR to a folder that has room.",
                StrettoWarning,
                stacklevel=5,
            )

    def write(self, name: str, offset: int, chunk: bytes) -> None:
        start, rest = self._places[name][0] + offset, memoryview(chunk)
        if self._memory is not None:
            self._memory[start : start + len(chunk)] = chunk
        # Writing through a mapping would count every page as this process's memory.
        while self._file and rest:
            with self._writing:
                self._file.seek(start)
                written = self._file.write(rest)
            start, rest = start + written, rest[written:]

    def members(self, digests: Mapping[str, str]) -> dict[str, memoryview]:
        """Views of what was written. They keep the copy alive, even after `close`."""
        known = {place: digests[name] for name, place in self._places.items()}
        whole = weights.map_file(self._file, known) if self._file else self._memory
        assert whole is not None
        return {name: whole[start : start + size] for name, (start, size) in self._places.items()}

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
