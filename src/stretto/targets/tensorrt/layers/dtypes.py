"""The element types that an engine carries."""

from enum import StrEnum


class DType(StrEnum):
    """Each value is PyTorch's name for the type."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT64 = "int64"
    INT32 = "int32"
    BOOL = "bool"


HALVES = frozenset({DType.FLOAT16, DType.BFLOAT16})
FLOATS = HALVES | {DType.FLOAT32}
INTEGERS = frozenset({DType.INT64, DType.INT32})
NUMBERS = FLOATS | INTEGERS
BOOLS = frozenset({DType.BOOL})
