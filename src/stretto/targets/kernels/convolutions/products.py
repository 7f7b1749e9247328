"""The kernel for a convolution or a linear layer, and whatever is done to its result. Sums are float32."""

import math
from enum import Enum

from stretto.targets.kernels.blocks.indices import whole
from stretto.targets.kernels.blocks.products import PREFETCH
from stretto.targets.kernels.blocks.tiles import ProductTile, suits_copy_engine
from stretto.targets.kernels.blocks.writing import TYPES, Setting
from stretto.targets.kernels.convolutions.images import (
    MAX_VECTORS,
    VECTOR,
    Image,
    Operation,
    Place,
    Product,
    each_element,
)
from stretto.targets.kernels.convolutions.tiles import MAX_PARTS, count_tiles, tiles_across
from stretto.targets.kernels.convolutions.writing import PixelWriter
from stretto.targets.kernels.kernel import Launch, Tiled


class Split(Enum):
    """The memory of sums that are split between programs. The last of those to finish adds them up."""

    SUMS = "the partial sums of each tile"
    COUNTS = "how many of them are there; 0 between kernels"


def _as_matrix(image: Image) -> Tiled:
    return Tiled(image, image.dtype, image.extent.room, image.extent.pitch)


class _ProductWriter(PixelWriter):
    def __init__(self, setting: Setting, operation: Operation, tile: ProductTile) -> None:
        super().__init__(setting, operation.extent)
        assert isinstance(operation.core, Product)
        self.operation, self.tile, self.terms = operation, tile, tile.depth // 2
        self.image, self.first, self.geometry, self.filters = operation.core
        self.is_pointwise = operation.core.is_pointwise
        self.matrix = Tiled(self.filters, self.image.dtype, self.extent.channels, self.filters.terms)
        self.all_terms = self.size(self.filters.terms)
        self.parts = self.integer(tile.parts) if tile.parts > 1 else "1"
        self.steps = self.integer(math.ceil(self.filters.terms / self.terms / tile.parts))
        self.weights = self.pointer(self.filters, self.image.dtype)

    def locate(self) -> None:
        """Rows and lines past the end are not loaded, since requests for the same memory are served in turn."""
        tile, groups, across = self.tile, self.filters.groups, tiles_across(self.operation, self.tile.columns)
        count, width = self.integer(self.extent.rows), self.size(self.extent.channels // groups)
        all_groups = self.integer(groups) if groups > 1 else 1
        self.add(f"""
            part, tile = tl.program_id(0) % {self.parts}, tl.program_id(0) // {self.parts}
            strip = {self.quotient("tile", across)}
            group, top = strip % {all_groups}, strip // {all_groups} * {tile.rows}
            left = group * {width} + (tile - strip * {self.integer(across)}) * {tile.columns}
            end = (group + 1) * {width}
            row = top + tl.arange(0, {tile.rows})[:, None]
            live, row = row < {count}, tl.minimum(row, {count} - 1)
            column = left + tl.arange(0, {tile.columns})[None, :]
            inside = column < end
            lines = left + tl.arange(0, {tile.columns})[:, None]
            needed, lines = lines < end, tl.minimum(lines, end - 1) * {self.all_terms}
        """)
        self.find_pixels()

    def prefetch_weights(self) -> None:
        """The start of the tile's weights, into the GPU's cache, while the kernel before is still running."""
        share = f"{self.steps} * {self.terms}"
        fetch = PREFETCH.format(f"{self.weights} + lines + tl.minimum(ahead, {self.all_terms} - 1)")
        self.add(f"""
            if top == 0:
                ahead = tl.minimum(tl.arange(0, 16) * 64, {share} - 1)[None, :] + part * {share}
                {fetch}
        """)

    def prefetch_residuals(self) -> None:
        for place in (x.detail for x in self.operation.loads if isinstance(x.detail.memory, Image)):
            if not place.limits and place.at.only("c") == whole("c", self.extent.channels):
                start = self.address_of(place._replace(at=place.at.only("byx", place.at.offset)))
                lines = f"left + tl.arange(0, {math.ceil(self.tile.columns / 64)})[None, :] * 64"
                self.add(PREFETCH.format(f"{start} + tl.minimum({lines}, {self.integer(self.extent.channels - 1)})"))

    def _pixels(self) -> str:
        """The lines that load `x`, for a window of one pixel that visits them all."""
        extent, tile = self.image.extent, self.tile
        if tile.mode != "pointers" and self.filters.depth == extent.pitch and suits_copy_engine(_as_matrix(self.image)):
            return f"x = {self.tiled(_as_matrix(self.image), tile.rows, self.terms)}.load([top, step * {self.terms}])"
        start = self.pointer(self.image, self.image.dtype, self.first)
        at = f"row * {self.size(extent.pitch)} + group * {self.all_terms} + term"
        return f"x = tl.load({start} + {at}, there & live, 0.0)"

    def _small_quotient(self, x: str, divisor: int) -> str:
        """Of a number below `MAX_VECTORS`. Unlike with `quotient`, the compiler still sees which results are equal."""
        shift = MAX_VECTORS.bit_length() + (divisor - 1).bit_length()
        return f"{x} * {self.integer((1 << shift) // divisor + 1)} >> {self.integer(shift)}"

    def _windows(self) -> str:
        """The lines that load `x`, for any window."""
        extent, op, across = self.image.extent, self.geometry, self.filters.window[1]
        lanes, pitch = min(VECTOR, extent.pitch), self.size(extent.pitch)
        height, width, vectors = map(self.integer, (extent.height, extent.width, self.filters.depth // lanes))
        self.add(f"""
            high = down * {self.integer(op.stride[0])} - {self.integer(op.before[0])}
            low = along * {self.integer(op.stride[1])} - {self.integer(op.before[1])}
            corner = ((sample * {height} + high) * {width} + low) * {pitch} + group * {vectors} * {lanes}
            high = tl.where(live, high, {height})
        """)
        return f"""
            vector = term // {lanes}
            tap = {self._small_quotient("vector", self.filters.depth // lanes)}
            taps = {self._small_quotient("tap", across)}
            below = taps * {self.integer(op.dilation[0])}
            right = (tap - taps * {self.integer(across)}) * {self.integer(op.dilation[1])}
            at = (below * {width} + right) * {pitch} + (vector - tap * {vectors}) * {lanes} + term % {lanes}
            seen = (tl.cast(high + below, tl.uint32) < tl.cast({height}, tl.uint32)) & there
            seen &= tl.cast(low + right, tl.uint32) < tl.cast({width}, tl.uint32)
            x = tl.load({self.pointer(self.image, self.image.dtype, self.first)} + (corner + at), seen, 0.0)
        """

    def operands(self) -> list[str]:
        """The lines that load `x` and `w` at each step. What they need is worked out now, before the wait."""
        if self.tile.mode != "pointers" and suits_copy_engine(self.matrix):
            weights = f"w = {self.tiled(self.matrix, self.tile.columns, self.terms)}.load([left, step * {self.terms}])"
        else:
            weights = f"w = tl.load({self.weights} + lines + term, there & needed, 0.0)"
        return [self._pixels() if self.is_pointwise else self._windows(), weights]

    def multiply(self, operands: list[str]) -> None:
        self.add(f"""
            total = tl.zeros(({self.tile.rows}, {self.tile.columns}), tl.float32)
            for step in range(part * {self.steps}, (part + 1) * {self.steps}):
                term = step * {self.terms} + tl.arange(0, {self.terms})[None, :]
                there = term < {self.all_terms}
        """)
        self.depth += 1
        for lines in (*operands, "total = tl.dot(x, tl.trans(w), total)"):
            self.add(lines)
        self.depth -= 1

    def join(self) -> None:
        """The parts are added in their own order, so the result does not depend on which came last."""
        tile, size = self.tile, self.tile.rows * self.tile.columns
        guards = (f"live & ({number} < {self.parts}), 0.0, cache_modifier='.cg'" for number in range(MAX_PARTS))
        parts = (f"tl.load(own + {number * size}, {guard})" for number, guard in enumerate(guards))
        self.add(f"""
            own = {self.pointer(Split.SUMS, "float32")} + tile * {self.parts} * {size}
            own += tl.arange(0, {tile.rows})[:, None] * {tile.columns} + tl.arange(0, {tile.columns})[None, :]
            tl.store(own + part * {size}, total, live)
            tl.debug_barrier()
            arrived = {self.pointer(Split.COUNTS, "int32")} + tile
            if tl.atomic_add(arrived, 1) < {self.parts} - 1:
                return
            tl.store(arrived, 0)
            total = {" + ".join(parts)}
        """)

    def store(self, name: str, place: Place) -> None:
        extent, alike = self.extent, Image(place.dtype, self.extent)
        matrix = Tiled(place.memory, place.dtype, extent.rows, extent.channels)
        is_matrix = isinstance(place.memory, Image) and place.at == alike.position(each_element(extent))
        if self.tile.mode == "stores" and self.filters.groups == 1 and is_matrix and suits_copy_engine(matrix):
            target = self.tiled(matrix, self.tile.rows, self.tile.columns)
            self.add(f"{target}.store([top, left], {name}.to({TYPES[place.dtype][1]}))")
        else:
            super().store(name, place)


def write_product(setting: Setting, operation: Operation, tile: ProductTile) -> Launch:
    writer, results = _ProductWriter(setting, operation, tile), operation.results[1]
    is_large = tile.mode == "stores"  # It has no registers to hold a residual in while it sums.
    writer.locate()
    if setting.capability >= 90:
        writer.prefetch_weights()
    if setting.capability >= 90 and is_large:
        writer.prefetch_residuals()
    operands = writer.operands()
    writer.load_early(results, operation.awaited, only_weights=is_large)
    writer.wait()
    writer.multiply(operands)
    if tile.parts > 1:
        writer.join()
    writer.finish(results)
    return writer.launch("convolution", count_tiles(operation, tile) * tile.parts, tile.warps, tile.stages)
