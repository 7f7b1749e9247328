"""The few tiles that are worth timing for a product or an attention, the likeliest first.

The rules come from timing some 40 tiles for each product of five models on an H100, at 48 to 16,384 rows.
Those for widened weights have been timed only at 16 rows.
"""

import math
from typing import Literal, NamedTuple

from stretto.targets.kernels.blocks.schedule import Operation
from stretto.targets.kernels.blocks.values import Attention, Product
from stretto.targets.kernels.blocks.writing import MAX_PARTS, Setting, next_power_of_two
from stretto.targets.kernels.kernel import ITEM_BYTES, Tiled

MIN_COPIED_BYTES = 128 << 10
"""Drivers up to CUDA 13.1 make a faulty descriptor for a smaller matrix."""
USUAL_SHARE = 0.5
"""How many of a bucket's rows are taken to be real, where padding is left out."""


class ProductTile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """In bytes."""
    warps: int
    stages: int
    parts: int = 1
    """Into how many the sum is split, for the next kernel to add up. That gives a small product more programs."""
    mode: Literal["pointers", "loads", "stores", "loops", "cuBLASLt"] = "pointers"
    """From "loads" on, the GPU's copy engine fetches the operands, and from "stores" on it also writes the result.
    With "loops", each program takes tile after tile, and fetches the next while it finishes one."""


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    two_loops: bool = True
    """Whether the keys that need no mask get a loop of their own."""
    registers: int = 0
    copies: bool = False
    """Whether the GPU's copy engine fetches the keys that need no mask, and their values."""


class VectorTile(NamedTuple):
    """For the product of a single row."""

    columns: int
    warps: int


LIBRARY = ProductTile(0, 0, 0, 0, 0, mode="cuBLASLt")
_SHALLOW_AND_DEEP = {
    (64, 32): ((256, 4, 4), (256, 4, 7)),
    (64, 64): ((256, 4, 3), (256, 4, 6)),
    (128, 64): ((128, 4, 4), (256, 8, 4)),
    (128, 128): ((128, 8, 3), (128, 8, 6)),
}
"""Two programs of the first kind fit on one of Hopper's processors, and one on any GPU's."""
_LARGE = [
    ProductTile(128, 128, 128, 4, 3, mode="stores"),
    ProductTile(128, 128, 128, 8, 3, mode="stores"),
    ProductTile(128, 256, 128, 8, 3, mode="loops"),
]


def suits_copy_engine(matrix: Tiled) -> bool:
    row_bytes = matrix.columns * ITEM_BYTES[matrix.dtype]
    return matrix.rows * row_bytes >= MIN_COPIED_BYTES and row_bytes % 16 == 0


def has_library(operation: Operation) -> bool:
    """Whether cuBLASLt can do it. In FP8, that takes one scale for the whole weight."""
    product = operation.core
    assert isinstance(product, Product)
    kind, linears = product.weights.eight_bits, product.weights.linears
    is_uniform = len({x.scale for x in linears}) == 1 and not any(x.factor for x in linears)
    return operation.is_bare and not product.weights.widened and (kind is None or (kind == "fp8" and is_uniform))


def _widening_tiles(operation: Operation, rows: float, processors: int, may_split: bool) -> list[ProductTile]:
    """A tile's terms must lie in one group. Each row of tiles widens the weights anew, so tiles are tall."""
    product, reads = operation.core, len(operation.own)
    assert isinstance(product, Product) and product.weights.widened
    bits, group = product.weights.widened.bits, product.weights.widened.group
    row_bytes = product.operand.width * bits // 8
    height = min(max(next_power_of_two(math.ceil(rows)), 16), 128)
    terms = math.gcd(group, row_bytes, (8 if height > 32 else 16) * bits)

    def tile(columns: int, warps: int, stages: int) -> ProductTile:
        programs = math.ceil(rows / height) * math.ceil(operation.width / columns)
        splits = (n for n in range(MAX_PARTS, 1, -1) if row_bytes % (n * terms) == 0 and programs * n <= 2 * processors)
        return ProductTile(height, columns * reads, 2 * terms, warps, stages, next(splits, 1) if may_split else 1)

    return [tile(64, 4, 4), tile(128, 8, 3), tile(128 // reads, 4, 3) if height > 32 else tile(32, 2, 4)]


def product_tiles(operation: Operation, setting: Setting, may_split: bool) -> list[ProductTile]:
    product, processors = operation.core, setting.processors
    assert isinstance(product, Product)
    rows = setting.rows * (USUAL_SHARE if setting.is_packed and setting.sequences > 1 else 1)
    if product.weights.widened:
        return _widening_tiles(operation, rows, processors, may_split)
    width, depth = operation.width * len(operation.own), product.operand.width * ITEM_BYTES[product.operand.value.dtype]
    is_roomy = setting.has_copy_engine
    copies = is_roomy and min(setting.room, product.width) * depth >= MIN_COPIED_BYTES
    library = [LIBRARY] * has_library(operation)

    def programs(shape: tuple[int, int], parts: int = 1) -> int:
        return math.ceil(rows / shape[0]) * math.ceil(width / shape[1]) * parts

    def cycles(shape: tuple[int, int], parts: int) -> float:
        """All processors together read 48 bytes a cycle each, and one alone 64."""
        waves, read = programs(shape, parts) / processors, sum(shape) * depth / parts
        work = math.ceil(waves) * max(read / 64, math.prod(shape) * depth / parts / 4096)
        return max(waves * read / 48, work) + (500 + parts * rows * width / processors / 2) * (parts > 1)

    def tile(shape: tuple[int, int], parts: int, is_deep: bool) -> ProductTile:
        return ProductTile(*shape, *_SHALLOW_AND_DEEP[shape][is_deep], parts, "loads" if copies else "pointers")

    if programs((128, 128)) > 2 * processors:
        return [*(_LARGE if copies else (x._replace(mode="pointers") for x in _LARGE)), *library]
    splits = [parts for parts in range(1, MAX_PARTS + 1) if parts == 1 or (may_split and depth % (256 * parts) == 0)]
    ranked = sorted((min((cycles(shape, n), n) for n in splits), shape) for shape in _SHALLOW_AND_DEEP)
    (first, parts), *others = [(shape, parts) for (_, parts), shape in ranked[:3]]
    rest = [tile(shape, n, is_roomy and programs(shape, n) <= processors and shape != (64, 32)) for shape, n in others]
    return [tile(first, parts, False), *[tile(first, parts, True)] * is_roomy, *rest, *library]


def attention_tiles(operation: Operation, setting: Setting) -> list[AttentionTile]:
    attention = operation.core
    assert isinstance(attention, Attention)
    if attention.size > 128:
        return [AttentionTile(64, 32, 4, 2), AttentionTile(128, 32, 8, 2)]
    if attention.size > 64:
        return [AttentionTile(64, 64, 4, 2), AttentionTile(128, 64, 8, 3), AttentionTile(64, 32, 4, 3)]
    programs = setting.sequences * math.ceil(setting.length / 64) * attention.width // attention.size
    if programs <= setting.processors:
        return [AttentionTile(64, 64, 4, 3), AttentionTile(32, 128, 4, 2, False), AttentionTile(16, 128, 4, 2, False)]
    copies = setting.has_copy_engine
    return [AttentionTile(64, 64, 4, 2, True, 128, copies), AttentionTile(64, 64, 4, 3, True, 168, copies)]
