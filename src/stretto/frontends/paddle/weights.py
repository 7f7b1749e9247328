"""Reads a `.pdiparams` file: one record for each weight, without names, in the order of the names."""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import torch

from stretto.errors import StrettoError
from stretto.frontends.translation.blocks import Type

_DTYPES = {
    0: torch.bool, 1: torch.int16, 2: torch.int32, 3: torch.int64, 4: torch.float16, 5: torch.float32,
    6: torch.float64, 20: torch.uint8, 21: torch.int8, 22: torch.bfloat16, 23: torch.complex64, 24: torch.complex128,
}  # fmt: skip
_HEADER = struct.Struct("<IQIi")
"""The record's version, its count of LoD levels, the tensor's version, and the descriptor's length."""
_MAX_DESCRIPTOR = 256


def read_weights(path: Path, declared: dict[str, Type]) -> dict[str, torch.Tensor]:
    if not declared:
        return {}
    if not path.is_file():
        raise StrettoError(f"The program has {len(declared)} weights, but there is no '{path}'. Put that file there.")
    weights: dict[str, torch.Tensor] = {}
    length = path.stat().st_size
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise StrettoError(f"'{path}' is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
        file.seek(0)
        for name, expected in declared.items():
            which = f"'{name}' (weight {len(weights) + 1} of {len(declared)})"
            try:
                weights[name] = _record(file, length, expected)
            except EOFError:
                raise StrettoError(
                    f"'{path}' is truncated: it ends after {length} bytes, before the end of {which}. "
                    "Copy it again, and check that it was saved with this program."
                ) from None
            except ValueError as problem:
                raise _mismatch(path, f"the record for {which} {problem}") from None
        if file.tell() != length:
            raise _mismatch(path, f"{length - file.tell()} bytes follow the last of its {len(declared)} weights")
    return weights


def _mismatch(path: Path, problem: str) -> StrettoError:
    return StrettoError(f"'{path}' does not match the program: {problem}. Use the two files of one `paddle.jit.save`.")


def _record(file: BinaryIO, length: int, expected: Type) -> torch.Tensor:
    def available(count: int) -> int:
        if count > length - file.tell():
            raise EOFError
        return count

    *zeros, size = _HEADER.unpack(file.read(available(_HEADER.size)))
    if any(zeros) or not 0 < size <= _MAX_DESCRIPTOR:
        raise ValueError("is not a dense tensor")
    found = _describe(file.read(available(size)))
    if found != expected:
        raise ValueError(f"is {found}, not {expected}")
    data = torch.empty(available(math.prod(found.shape) * found.dtype.itemsize), dtype=torch.uint8, device="cpu")
    if not data.numel():
        return torch.empty(found.shape, dtype=found.dtype, device="cpu")
    file.readinto(data.numpy())  # type: ignore[attr-defined]
    return (data != 0 if found.dtype == torch.bool else data.view(found.dtype)).reshape(found.shape)


def _describe(message: bytes) -> Type:
    """The descriptor is a protobuf message of varints: field 1 is the dtype, and each field 2 a size."""
    numbers, number, shift = [], 0, 0
    for byte in message:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number)
            number = shift = 0
    tags, values = numbers[::2], numbers[1::2]
    if shift or not values or tags != [8] + [16] * (len(values) - 1) or values[0] not in _DTYPES:
        raise ValueError("has no readable dtype and shape")
    return Type(_DTYPES[values[0]], tuple(values[1:]))
