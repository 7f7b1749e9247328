"""The table of weights. A weight is known by its content, so it is held once however many graphs use it."""

import hashlib
from typing import Any, TypeAlias

import numpy as np

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Blob: TypeAlias = bytes | memoryview
"""A plan or compiled kernels. A view lies in a mapped file."""


def digest(data: Bytes | Blob) -> str:
    return hashlib.sha256(memoryview(data)).hexdigest()  # type: ignore[arg-type]


def release(data: Bytes | Blob) -> None:
    """Say that `data` will not be read again soon. If it is mapped from a file, its pages leave memory."""
