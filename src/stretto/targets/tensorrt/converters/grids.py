"""Sampling images and volumes at given coordinates."""

import itertools
import math

import torch

from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder import windows
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, unary, where
from stretto.targets.tensorrt.builder.layout import along, expand, gather_elements, iota, narrow
from stretto.targets.tensorrt.builder.value import Value, as_value, emit
from stretto.targets.tensorrt.converters.registry import aten, converts
from stretto.targets.tensorrt.layers.sampling import GridSample

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _in_pixels(coordinate: Value, size: Size, padding: int, align_corners: bool) -> Value:
    source = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0.0, sizes.maximum(size - 1, 1)) if align_corners else (-0.5, size)
        distance = abs(source - low)
        distance = distance - unary("floor", distance / (2 * span)) * (2 * span)
        source = minimum(distance, 2 * span - distance) + low
    return source if padding == _ZEROS else minimum(maximum(source, 0), size - 1)


def _taps(source: Value, mode: int) -> list[tuple[Value, Value]]:
    """The pixels along one axis that a sample reads, each with its weight."""
    if mode == _NEAREST:
        return [(unary("round", source), as_value(1, torch.float32))]
    low = unary("floor", source)
    return [(low, low + 1 - source), (low + 1, source - low)]


@converts(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool, *, out: Var) -> Value:
    x, grid = x.widened(), grid.widened()  # A half cannot even count the pixels of a large image.
    if x.rank == 4 and (mode, padding) != (_NEAREST, _REFLECTION):
        layer = GridSample(("linear", "nearest", "cubic")[mode], ("fill", "clamp", "reflect")[padding], align_corners)
        return emit(layer, x, grid)
    # Gathers do what TensorRT's layer cannot (`VOLUME_SAMPLING`, `REFLECTED_SAMPLING`).
    extents = x.shape[2:]
    points = grid.reshape(x.shape[0], math.prod(out.shape[2:]), len(extents)).transpose(1, 2)
    sources = [
        _in_pixels(narrow(points, 1, len(extents) - 1 - axis, 1), size, padding, align_corners)
        for axis, size in enumerate(extents)
    ]
    return sampled(x, sources, mode).reshape(*out.shape)


def sampled(x: Value, sources: list[Value], mode: int = _LINEAR) -> Value:
    """[batch, channels, points], with zeros outside. Each spatial axis has a source, in pixels: [batch, 1, points]."""
    (batch, channels, *extents), count = x.shape, sources[0].shape[2]
    flat = x.reshape(batch, channels, math.prod(extents))
    result = as_value(0, torch.float32)
    for corner in itertools.product(*(_taps(source, mode) for source in sources)):
        place, weight, present = as_value(0, torch.int64), as_value(1, torch.float32), as_value(True, torch.bool)
        for (pixel, share), size in zip(corner, extents, strict=True):
            place = place * size + windows.clamped(pixel.to(torch.int64), size)
            weight, present = weight * share, present & windows.within(pixel, size)
        result = result + where(present, gather_elements(flat, 2, expand(place, (batch, channels, count))) * weight, 0)
    return result


@converts(aten.affine_grid_generator.default)
def affine_grid(theta: Value, size: list[Size], align_corners: bool, *, out: Var) -> Value:
    """Term by term, since a matrix product would round the coordinates to TF32."""
    batch, *extents, _ = out.shape
    count = len(extents)
    theta = theta.widened()

    def column(index: int) -> Value:
        return narrow(theta, 2, index, 1).reshape(batch, *[1] * count, count)

    result = column(count)
    for axis, extent in enumerate(extents, 1):
        steps = (iota(extent) * 2 + (1 - extent)) / (sizes.maximum(extent - 1, 1) if align_corners else extent)
        result = result + along(steps, axis, out.rank) * column(count - axis)
    return result
