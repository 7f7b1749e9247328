"""ONNX's element types, which files give by number."""

import torch

from stretto.errors import StrettoError

_NAMES = (  # noqa: SIM905
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 "
    "complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 "
    "uint2 int2"
).split()
CARRIED: dict[int, torch.dtype] = {code: getattr(torch, _NAMES[code]) for code in (1, 2, 3, 5, 6, 7, 9, 10, 11, 16)}
CODES = {dtype: code for code, dtype in CARRIED.items()}
GRIDS = {
    4: (torch.int32, 0, 65535), 21: (torch.uint8, 0, 15), 22: (torch.int8, -8, 7),
    25: (torch.uint8, 0, 3), 26: (torch.int8, -2, 1),
}  # fmt: skip
"""Types that are carried only as far as a `DequantizeLinear`: the dtype that holds each, and its limits."""


def type_name(code: int) -> str:
    return _NAMES[code] if 0 <= code < len(_NAMES) else f"type {code}"


def carried(code: int, what: str = "its result") -> torch.dtype:
    if code not in CARRIED:
        raise StrettoError(
            f"Stretto does not carry {type_name(code)}, which is the type of {what}. "
            "Export the model with float32, float16, bfloat16, int64, int32, int8, uint8 or bool there."
        )
    return CARRIED[code]
