"""The one or two tiles that are worth timing for an operation of a network, the likelier first.

The rules come from timing some 30 tiles for each layer of five networks on an H100, at batches of 1 to 32.
"""

import math
from typing import NamedTuple, TypeAlias

from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.writing import Setting
from stretto.targets.kernels.convolutions.images import VECTOR, Mean, Operation, Product

MAX_PARTS = 8
CLOSE = 1.25
"""A second tile is timed if it is expected to take at most so many times as long as the first."""


class PixelTile(NamedTuple):
    span: int
    """How many neighbouring pixels a thread takes at once."""
    turns: int
    """How many times it does that."""


class MeanTile(NamedTuple):
    rows: int
    columns: int
    warps: int


NetworkTile: TypeAlias = ProductTile | PixelTile | MeanTile

_MEANS = [MeanTile(64, 32, 4), MeanTile(256, 16, 4), MeanTile(1024, 16, 8)]
_SPLIT = ProductTile(64, 64, 256, 4, 3, mode="loads")
_PRODUCTS = [
    ProductTile(16, 16, 512, 2, 3),
    ProductTile(64, 16, 512, 4, 3),
    ProductTile(64, 32, 128, 4, 3),
    ProductTile(64, 64, 128, 4, 3),
    ProductTile(128, 16, 32, 4, 2),
    ProductTile(128, 32, 128, 4, 3),
    ProductTile(64, 64, 256, 4, 4, mode="loads"),
    ProductTile(64, 128, 256, 8, 3, mode="stores"),
    ProductTile(128, 64, 128, 4, 3, mode="stores"),
    ProductTile(128, 128, 128, 4, 3, mode="stores"),
]


def tiles_across(operation: Operation, columns: int) -> int:
    """For each group of a convolution."""
    assert isinstance(operation.core, Product)
    return math.ceil(operation.extent.pitch / operation.core.filters.groups / columns)


def count_tiles(operation: Operation, tile: ProductTile) -> int:
    assert isinstance(operation.core, Product)
    across = tiles_across(operation, tile.columns) * operation.core.filters.groups
    return math.ceil(operation.extent.rows / tile.rows) * across


def _microseconds(operation: Operation, tile: ProductTile, processors: int) -> float:
    """A fit. A program waits for memory at each step, and those on one processor share its arithmetic."""
    product, (rows, columns, depth, _, stages, parts, _) = operation.core, tile
    assert isinstance(product, Product)
    steps, area = math.ceil(2 * product.filters.terms / depth / parts), rows * columns
    programs = math.ceil(count_tiles(operation, tile) * parts / processors)
    together = min(224_000 // ((rows + columns) * depth * stages), 32768 // area, 8)
    waiting = 2.3 + 5e-5 * area + 0.19 * steps + 2.5 * (parts > 1)
    working = 0.19 + 1.8e-4 * area + 5e-6 * steps * depth * (rows + columns + 1.8 * rows * (not product.is_pointwise))
    return math.hypot(math.ceil(programs / together) * waiting, programs * working)


def _product_tiles(operation: Operation, setting: Setting) -> list[ProductTile]:
    def cost(tile: ProductTile) -> float:
        return _microseconds(operation, tile, setting.processors)

    split = min((_SPLIT._replace(parts=parts) for parts in range(2, MAX_PARTS + 1)), key=cost)
    first, second, *_ = sorted([*_PRODUCTS, split], key=cost)
    chosen = [first, second] if cost(second) <= CLOSE * cost(first) else [first]
    return chosen if setting.capability in range(90, 110) else [x._replace(mode="pointers") for x in chosen]


def _pixel_tiles(operation: Operation, processors: int) -> list[PixelTile]:
    each = operation.extent.rows * operation.extent.pitch / VECTOR / processors
    if len(operation.results) == 1:
        return [PixelTile(1, 2 if each > 700 and len(operation.loads) <= VECTOR else 1)]
    spans = (1,) if each < 180 else (2,) if each < 1400 else (4, 2)
    return [PixelTile(span, 1) for span in spans if span in operation.results] or [PixelTile(1, 1)]


def tiles_for(operation: Operation, setting: Setting) -> list[NetworkTile]:
    if isinstance(operation.core, Mean):
        pixels = operation.core.extent.height * operation.core.extent.width
        return [
            MeanTile(64, 32, 4) if pixels <= 64 else MeanTile(256, 16, 4) if pixels <= 256 else MeanTile(1024, 16, 8)
        ]
    return [*(_product_tiles(operation, setting) if operation.core else _pixel_tiles(operation, setting.processors))]
