"""The one or two tiles that are worth timing for an operation of a network, the likelier first.

The rules come from timing some 30 tiles for each layer of five networks on an H100, at batches of 1 to 32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.writing import Setting
from stretto.targets.kernels.convolutions.images import VECTOR, Operation, Product
from stretto.targets.kernels.kernel import Kernel, Launch

MAX_PARTS = 8
NEW_KERNEL = 0.005
"""A kernel takes half a second to compile, so another must be expected to save this share of the network's time."""
CLOSE, WEIGHTY = 1.25, 0.05
"""A second tile is timed if it is expected to be that close. It gets a new kernel only for that share of the time."""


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
    ProductTile(64, 128, 128, 4, 4, mode="stores"),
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


def _suited(tile: ProductTile, operation: Operation, setting: Setting) -> ProductTile:
    assert isinstance(operation.core, Product)
    if tile.mode == "stores" and 2 * operation.core.filters.terms <= tile.depth:
        tile = tile._replace(stages=1)
    return tile if setting.has_copy_engine else tile._replace(mode="pointers")


def _product_tiles(operation: Operation, setting: Setting) -> dict[NetworkTile, float]:
    cost = partial(_microseconds, operation, processors=setting.processors)
    split = min((_SPLIT._replace(parts=parts) for parts in range(2, MAX_PARTS + 1)), key=cost)
    return {_suited(x, operation, setting): cost(x) for x in sorted([*_PRODUCTS, split], key=cost)[:4]}


def expected_times(operation: Operation, setting: Setting) -> dict[NetworkTile, float]:
    """The tiles that may suit it, each with a guess at its microseconds."""
    if isinstance(operation.core, Product):
        return _product_tiles(operation, setting)
    extent = operation.core.extent if operation.core else operation.extent
    vectors = extent.rows * extent.pitch / VECTOR / setting.processors
    microseconds = 1.5 + vectors / 500
    if operation.core:
        return {next((x for x in _MEANS if extent.height * extent.width <= x.rows), _MEANS[-1]): microseconds}
    span = max(operation.results) if vectors > 180 else 1
    return {PixelTile(span, 2 if vectors > 700 and len(operation.loads) <= VECTOR else 1): microseconds}


def tiles_for(
    kinds: Sequence[Sequence[Operation]], setting: Setting, write: Callable[[Operation, NetworkTile], Launch]
) -> list[list[NetworkTile]]:
    """For each kind of operation. The slowest kinds choose first, and the others share their kernels if they can."""
    times = [{tile: len(kind) * x for tile, x in expected_times(kind[0], setting).items()} for kind in kinds]
    total, kernels = sum(min(x.values()) for x in times), set[Kernel]()
    chosen: list[list[NetworkTile]] = [[] for _ in kinds]
    slowest = sorted(zip(kinds, times, chosen, strict=True), key=lambda item: -min(item[1].values()))

    def is_new(operation: Operation, tile: NetworkTile) -> bool:
        return write(operation, tile).kernel not in kernels

    for kind, expected, tiles in slowest:
        tiles.append(min(expected, key=lambda x: expected[x] + NEW_KERNEL * total * is_new(kind[0], x)))
        kernels.update(write(operation, tiles[0]).kernel for operation in kind)
    for kind, expected, tiles in slowest:
        first = expected[tiles[0]]
        close = (x for x in expected if x != tiles[0] and expected[x] <= CLOSE * first)
        tiles.extend([x for x in close if first >= WEIGHTY * total or not is_new(kind[0], x)][:1])
        kernels.update(write(operation, tiles[-1]).kernel for operation in kind)
    return chosen
