"""A Triton kernel as text, and a launch of one. Both are plain data, and need neither Triton nor PyTorch."""

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias


class Kernel(NamedTuple):
    source: str
    """It defines a function `name`."""
    name: str
    types: tuple[str, ...]
    """Triton's name for the type of each parameter, with ":16" after it if it is a multiple of 16."""
    warps: int
    stages: int
    registers: int = 0
    """The most that a thread may have, so that more programs fit on a processor. 0 is no limit."""


class Binary(NamedTuple):
    """A kernel that has been compiled for one kind of GPU."""

    cubin: bytes
    shared_bytes: int
    threads: int
    boxes: tuple[tuple[int, int, int], ...]
    """For each `Tiled` parameter: the rows and the columns of one copy, and how it is swizzled."""


class Pointer(NamedTuple):
    memory: Hashable
    dtype: str
    offset: int = 0
    """In elements."""


class Tiled(NamedTuple):
    """A matrix that the GPU's copy engine reads or writes a tile at a time."""

    memory: Hashable
    dtype: str
    rows: int
    columns: int


Argument: TypeAlias = int | float | Pointer | Tiled
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1, "int8": 1, "bool": 1, "int32": 4, "int64": 8}


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    arguments: tuple[Argument, ...]
    loops: bool = False
    """Whether fewer programs do the same work, so that only as many need start as fit on the GPU at once."""
    overlaps: bool = True
    """Whether it may start before the kernel before it ends. It then waits before it reads that one's results."""


class LibraryProduct(NamedTuple):
    """`result = operand @ matrix.T + bias`, on cuBLASLt."""

    operand: Tiled
    matrix: Tiled
    bias: Tiled | None
    result: Tiled
    operand_scale: Tiled | None = None
    matrix_scale: Tiled | None = None
    """Both are there in FP8."""


class Clear(NamedTuple):
    memory: Hashable
    size: int
    """In bytes."""


Action: TypeAlias = Launch | LibraryProduct | Clear


def memories(action: Action) -> list[Hashable]:
    """All that it reads and writes."""
    if isinstance(action, Clear):
        return [action.memory]
    return [x.memory for x in (action.arguments if isinstance(action, Launch) else action) if isinstance(x, tuple)]


def name_of(action: Action) -> str:
    return action.kernel.name if isinstance(action, Launch) else "clear" if isinstance(action, Clear) else "cuBLASLt"
