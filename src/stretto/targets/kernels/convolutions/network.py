"""A network on one kind of GPU: its scratch memory, the tiles that it may use, and its launches with those."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, partial

from stretto.targets.kernels.blocks.indices import fixed
from stretto.targets.kernels.blocks.operations import aligned
from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.values import walk
from stretto.targets.kernels.blocks.writing import Setting
from stretto.targets.kernels.convolutions.claims import Network
from stretto.targets.kernels.convolutions.images import Image, Operation, Product
from stretto.targets.kernels.convolutions.pixels import write_mean, write_pixels
from stretto.targets.kernels.convolutions.products import Split, write_product
from stretto.targets.kernels.convolutions.tiles import MeanTile, PixelTile, count_tiles, tiles_for
from stretto.targets.kernels.kernel import ITEM_BYTES, Action, Clear, Launch
from stretto.targets.tensorrt.layers.graph import Tensor


def _form(operation: Operation) -> Hashable:
    """What decides its speed. All operations of one form get the same tile."""
    core, values = operation.core, walk(value for value, _ in operation.results[1])
    work = operation.extent, (*operation.results,), tuple(value.function for value in values)
    if isinstance(core, Product):
        return work, core.image.extent, core.geometry, core.filters.window, core.filters.groups, core.filters.depth
    return work, core and core.extent


def _written(setting: Setting, operation: Operation, tile: Hashable) -> Launch:
    if isinstance(tile, PixelTile):
        return write_pixels(setting, operation, tile)
    if isinstance(tile, MeanTile):
        return write_mean(setting, operation, tile)
    assert isinstance(tile, ProductTile)
    return write_product(setting, operation, tile)


class NetworkOnGpu:
    skips_rows = False

    def __init__(self, network: Network, capability: int, processors: int) -> None:
        self.network, self.inputs, self.outputs = network, network.inputs, network.outputs
        self.setting = Setting(capability, processors, 1, 1, False, (), self.shape_of)
        alike = defaultdict(list)
        for operation in network.operations:
            alike[_form(operation)].append(operation)
        self.kinds = list(alike.values())
        self._launch = cache(partial(_written, self.setting))
        self.choices = tiles_for(self.kinds, self.setting, self._launch)
        """For each kind of operation, the tiles that may suit it."""
        self._counts, sums = 0, 0
        for (first, *_), choices in zip(self.kinds, self.choices, strict=True):
            for tile in (tile for tile in choices if isinstance(tile, ProductTile) and tile.parts > 1):
                self._counts = max(self._counts, count := count_tiles(first, tile))
                sums = max(sums, count * tile.parts * tile.rows * tile.columns)
        self.offsets: dict[Hashable, int] = {Split.COUNTS: 0, Split.SUMS: aligned(4 * self._counts)}
        self.scratch_bytes = self._place_images(self.offsets[Split.SUMS] + aligned(4 * sums))

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(fixed, tensor.shape))

    def _place_images(self, start: int) -> int:
        """Each goes in the first gap that is wide enough, which is then likely to be in the GPU's cache."""
        last = {memory: operation for operation in self.network.operations for memory in operation.reads}
        held: dict[Image, range] = {}
        end = start
        for operation in self.network.operations:
            for image in (x for x in operation.writes if isinstance(x, Image)):
                size, first = aligned(image.extent.room * image.extent.pitch * ITEM_BYTES[image.dtype]), start
                for other in sorted(held.values(), key=lambda taken: taken.start):
                    first = other.stop if other.start < first + size else first
                self.offsets[image], held[image], end = first, range(first, first + size), max(end, first + size)
            held = {image: taken for image, taken in held.items() if last[image] is not operation}
        return end

    def actions(self, chosen: Sequence[Hashable]) -> list[Action]:
        """With one tile for each kind."""
        by_operation = {operation: tile for kind, tile in zip(self.kinds, chosen, strict=True) for operation in kind}
        first, *rest = (self._launch(operation, by_operation[operation]) for operation in self.network.operations)
        splits = any(isinstance(tile, ProductTile) and tile.parts > 1 for tile in chosen)
        return [*[Clear(Split.COUNTS, 4 * self._counts)] * splits, first._replace(overlaps=False), *rest]
