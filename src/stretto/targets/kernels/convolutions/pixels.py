"""The kernels that need no tensor cores: one for each pixel's own work, windows included, and one for means."""

import math

from stretto.targets.kernels.blocks.writing import Setting
from stretto.targets.kernels.convolutions.images import VECTOR, Mean, Operation
from stretto.targets.kernels.convolutions.tiles import MeanTile, PixelTile
from stretto.targets.kernels.convolutions.writing import PixelWriter
from stretto.targets.kernels.kernel import Launch

WARPS = 4
MAX_EARLY = 60
"""With more loads than that, a thread has no registers to spare for its weights."""


def write_pixels(setting: Setting, operation: Operation, tile: PixelTile) -> Launch:
    """A thread takes one vector of channels, so that one kernel suits any number of them."""
    extent, results = operation.extent, operation.results[tile.span]
    writer = PixelWriter(setting, extent := extent._replace(width=math.ceil(extent.width / tile.span)))
    lanes, threads = min(VECTOR, extent.pitch), 32 * WARPS * tile.turns
    vectors = extent.pitch // lanes
    count = writer.integer(extent.rows * vectors)
    writer.add(f"""
        item = tl.program_id(0) * {threads} + tl.arange(0, {threads})[:, None]
        live, item = item < {count}, tl.minimum(item, {count} - 1)
        row = {writer.quotient("item", vectors)}
        column = (item - row * {writer.integer(vectors)}) * {lanes} + tl.arange(0, {lanes})[None, :]
        inside = column < {writer.size(extent.channels)}
    """)
    if extent.channels == extent.pitch:
        writer.scope.masks.clear()
    writer.find_pixels()
    if tile.span * len(operation.loads) <= MAX_EARLY:
        writer.load_early(results, operation.awaited, only_weights=False)
    writer.wait()
    writer.finish(results)
    return writer.launch("pixels", math.ceil(extent.rows * vectors / threads), WARPS)


def write_mean(setting: Setting, operation: Operation, tile: MeanTile) -> Launch:
    """A program takes some channels of one sample."""
    mean = operation.core
    assert isinstance(mean, Mean)
    writer, pixels = PixelWriter(setting, mean.extent), mean.extent.height * mean.extent.width
    across = math.ceil(mean.extent.pitch / tile.columns)
    count, programs = writer.integer(pixels), writer.integer(across)
    writer.add(f"""
        own = tl.program_id(0) // {programs}
        column = tl.program_id(0) % {programs} * {tile.columns} + tl.arange(0, {tile.columns})[None, :]
        inside = column < {writer.size(mean.extent.channels)}
        sums = tl.zeros(({tile.rows}, {tile.columns}), tl.float32)
    """)
    writer.wait()
    writer.add(f"for top in range(0, {count}, {tile.rows}):")
    writer.depth += 1
    writer.add(f"""
        pixel = top + tl.arange(0, {tile.rows})[:, None]
        row = own * {count} + tl.minimum(pixel, {count} - 1)
    """)
    writer.find_pixels()
    writer.add(f"sums += tl.where(pixel < {count}, {writer.computed(mean.value)}, 0.0)")
    writer.depth -= 1
    writer.start_tile(operation.extent)
    writer.add(f"""
        total = tl.sum(sums, 0)[None, :] * {writer.number(1 / mean.divisor)}
        row, live = own, own >= 0
        sample = own
    """)
    writer.finish(operation.results[1])
    return writer.launch("mean", mean.extent.samples * across, tile.warps)
