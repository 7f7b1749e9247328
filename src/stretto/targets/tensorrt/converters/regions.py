"""torchvision's `roi_align`. Stretto never imports torchvision, so this is registered by name."""

import torch

from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.control import loop
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, reduce, remainder, unary, where
from stretto.targets.tensorrt.builder.layout import along, concat, full, gather, iota, narrow
from stretto.targets.tensorrt.builder.value import Value, as_value, binary
from stretto.targets.tensorrt.converters.registry import NAMED, Converter


def _neighbours(position: Value, size: Size) -> list[tuple[Value, Value]]:
    """The two pixels around each position, with their weights. More than a pixel outside there are none."""
    inside = (position >= -1) & (position <= size)
    position = minimum(maximum(where(inside, position, 0.0), 0.0), size - 1)
    low = position.to(torch.int64)
    share = position - low
    return [(low, where(inside, 1 - share, 0.0)), (minimum(low + 1, size - 1), where(inside, share, 0.0))]


def roi_align(
    x: Value, rois: Value, scale: float, rows: int, columns: int, samples: int, aligned: bool, *, out: Var
) -> Value:
    batch, channels, height, width = x.shape
    count = rois.shape[0]
    pixels = x.permute(0, 2, 3, 1).reshape(batch * height * width, channels)
    image, *corners = (narrow(rois.widened(), 1, index, 1).reshape(count, 1, 1) for index in range(5))
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
    extents = [extent if aligned else maximum(extent, 1.0) for extent in (bottom - top, right - left)]
    bins = extents[0] / rows, extents[1] / columns
    grid = [as_value(samples, torch.float32) if samples > 0 else maximum(unary("ceil", size), 0.0) for size in bins]
    starts = top + along(iota(rows), 1, 3) * bins[0], left + along(iota(columns), 2, 3) * bins[1]

    def add_sample(total: Value, *place: Value) -> Value:
        """Add one sample of each bin, as [regions, rows, columns, channels]."""
        # A region with fewer samples than this gets a position outside the image.
        y, x = (
            where(index < steps, start + (index + 0.5) * size / steps, -2.0)
            for index, steps, start, size in zip(place, grid, starts, bins, strict=True)
        )
        for row, row_weight in _neighbours(y, height):
            for column, column_weight in _neighbours(x, width):
                found = gather(pixels, 0, (image.to(torch.int64) * height + row) * width + column)
                weight = (row_weight * column_weight).unsqueeze(3)
                total = total + where(weight > 0, found.widened() * weight, 0.0)
        return total

    total = full((count, rows, columns, channels), 0, torch.float32)
    if 0 < samples <= 2:
        for index in range(samples * samples):
            total = add_sample(total, *(as_value(part, torch.float32) for part in divmod(index, samples)))
    else:
        # There may be no region, and so no largest grid.
        none = full((1, 1, 1), 0, torch.int64)
        down, across = (reduce("max", concat([none, steps.ranked(3).to(torch.int64)], 0), None) for steps in grid)

        def step(index: Value, total: Value) -> list[Value]:
            place = binary("floor_div", index, across), remainder(index, across)
            return [index + 1, add_sample(total, *(part.widened() for part in place))]

        total = loop(lambda index, _: index < down * across, step, [as_value(0, torch.int64), total])[1]
    return (total / maximum(grid[0] * grid[1], 1.0).ranked(3).unsqueeze(3)).permute(0, 3, 1, 2)


NAMED["torchvision.roi_align.default"] = Converter.of(roi_align)
