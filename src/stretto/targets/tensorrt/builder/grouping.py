"""Combines the updates that share an index. TensorRT's scatter can only overwrite.

A product with a one-hot matrix would not do: it rounds to TF32, and spreads one NaN everywhere.
"""

import math
from typing import Literal

import torch

from stretto.graph import sizes
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder import ordering
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, reduce, where
from stretto.targets.tensorrt.builder.layout import along, expand, full, gather_elements, iota, pad, scatter_elements
from stretto.targets.tensorrt.builder.value import Value, binary, equal
from stretto.targets.tensorrt.layers import replaced

Reduction = Literal["sum", "prod", "max", "min"]
MAX_COMPARED = 1 << 22
"""Up to this many pairs of an update and a place, comparing them all beats sorting."""


def neutral(function: Reduction, dtype: torch.dtype) -> float:
    return int(function == "prod") if function in ("sum", "prod") else ordering.extreme(dtype, function == "min")


def combine(function: Reduction, a: Value, b: Value) -> Value:
    return maximum(a, b) if function == "max" else minimum(a, b) if function == "min" else binary(function, a, b)


def grouped(function: Reduction, updates: Value, axis: int, indices: Value, size: Size, ordered: bool = False) -> Value:
    """`updates` with `size` places along the axis, each the reduction of the updates sent there.

    `indices` has the rank of `updates` and broadcasts to it. `ordered` promises that it never falls.
    """
    nothing = neutral(function, updates.dtype)
    if not sizes.known(updates.shape[axis] > 0):  # TensorRT has no maximum of nothing, and sorts no empty row.
        updates, indices = pad(updates, {axis: (0, 1)}, value=nothing), pad(indices, {axis: (0, 1)}, value=size - 1)
    if sizes.known(updates.numel * size <= MAX_COMPARED):
        hits = equal(indices.unsqueeze(axis), along(iota(size), axis, updates.rank + 1))
        return reduce(function, where(hits, updates.unsqueeze(axis), nothing), axis + 1)
    length = updates.shape[axis]
    if not ordered:
        indices = indices.to(torch.int32)
        order = ordering.order(indices.transpose(axis, -1), length, largest=False).transpose(axis, -1)
        indices = gather_elements(indices, axis, order)
        updates = gather_elements(updates, axis, expand(order, updates.shape))
    # Each step doubles how many of its group an update has taken in, so the last of a group has all.
    for step in range(math.ceil(math.log2(sizes.bounds(length)[1]))):
        back = {axis: (1 << step, -(1 << step))}
        same = equal(indices, pad(indices, back, value=-1))
        updates = where(same, combine(function, pad(updates, back), updates), updates)
    targets = where(equal(indices, pad(indices, {axis: (-1, 1)}, value=-1)), size, indices)
    places = full(replaced(updates.shape, axis, size + 1), nothing, updates.dtype)
    return pad(scatter_elements(places, axis, targets, updates), {axis: (0, -1)})
