"""Windows along one axis, for the ops that TensorRT's own pooling and resizing do not cover.

Windows are a matrix of positions, a row for each. Reading them turns the axis into two.
"""

from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, reduce, where
from stretto.targets.tensorrt.builder.layout import gather, iota
from stretto.targets.tensorrt.builder.value import Operand, Value


def sliding(count: Size, length: Size, step: Size, gap: Size = 1) -> Value:
    """`count` windows that begin `step` apart, each of `length` positions that lie `gap` apart."""
    return iota(count).unsqueeze(1) * step + iota(length) * gap


def within(positions: Value, size: Operand) -> Value:
    return (positions > -1) & (positions < size)


def clamped(positions: Value, size: Size) -> Value:
    return minimum(maximum(positions, 0), size - 1)


def spread(table: Value, x: Value, axis: int) -> Value:
    """`table`, shaped to broadcast against the windows along that axis of `x`."""
    return table.reshape(*table.shape, *[1] * (x.rank - 1 - axis))


def read(x: Value, axis: int, positions: Value, present: Value | None = None, absent: Operand = 0) -> Value:
    """The elements in the windows, or `absent` where not `present`. A position outside reads the edge."""
    taken = gather(x, axis, clamped(positions, x.shape[axis]))
    return taken if present is None else where(spread(present, x, axis), taken, absent)


def total(x: Value, axis: int, positions: Value, present: Value) -> Value:
    return reduce("sum", read(x, axis, positions, present), axis + 1)
