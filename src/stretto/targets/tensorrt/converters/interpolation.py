"""Resizing in every mode: by TensorRT's layer where it places pixels as PyTorch does, else axis by axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder import windows
from stretto.targets.tensorrt.builder.elementwise import exact_divide, maximum, reduce, unary, where
from stretto.targets.tensorrt.builder.layout import iota
from stretto.targets.tensorrt.builder.value import Value, as_value, emit, equal
from stretto.targets.tensorrt.converters.registry import aten, converts
from stretto.targets.tensorrt.layers.sampling import Resize

Factors = Sequence[float | None]


def _triangle(distance: Value) -> Value:
    return maximum(1 - distance, 0)


def cubic(distance: Value, a: float = -0.75) -> Value:
    """The weight of a pixel at this distance in a cubic convolution."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, where(distance < 2, far, 0))


def _lanczos(distance: Value) -> Value:
    angle = distance * math.pi
    weight = 3 * unary("sin", angle) * unary("sin", angle / 3) / (angle * angle)
    return where(distance < 1e-3, 1, where(distance < 3, weight, 0))


_SMOOTHING: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "linear_aa": (1, _triangle),
    "cubic_aa": (2, partial(cubic, a=-0.5)),
    "lanczos_aa": (3, _lanczos),
}


def _ratio(top: Size, bottom: Size) -> Value:
    return exact_divide(as_value(top, torch.float32), as_value(bottom, torch.float32))


def _spacing(size: Size, wanted: Size, factor: float | None, mode: str, align_corners: bool) -> Value:
    """How far apart the new pixels lie, in old ones: in float32, rounded just as PyTorch's."""
    if align_corners:
        return _ratio((size - 1) * sizes.minimum(wanted - 1, 1), sizes.maximum(wanted - 1, 1))
    if factor is None:
        return _ratio(size, wanted)
    spacing = as_value(1 / factor, torch.float32)
    # PyTorch ignores a factor too small to change the size, except in this mode.
    return spacing if mode == "cubic" else where(equal(as_value(size, torch.int64), wanted), 1, spacing)


def _smoothed(x: Value, axis: int, centres: Value, spacing: Value, most: Size, mode: str) -> Value:
    """The filter is stretched over all the old pixels that a new one covers, which are at most `most`."""
    radius, weigh = _SMOOTHING[mode]
    stretch = maximum(spacing, 1)
    positions = maximum((centres - stretch * radius + 0.5).to(torch.int64), 0) + iota(2 * radius * most + 1)
    present = (positions < (centres + stretch * radius + 0.5).to(torch.int64)) & (positions < x.shape[axis])
    weights = where(present, weigh(abs(positions - centres + 0.5) / stretch), 0)
    weights = weights / reduce("sum", weights, 1, keep=True)
    return reduce("sum", windows.read(x, axis, positions, present) * windows.spread(weights, x, axis), axis + 1)


def _resized(x: Value, axis: int, wanted: Size, factor: float | None, mode: str, align_corners: bool) -> Value:
    size, index = x.shape[axis], iota(wanted).widened()
    spacing = _spacing(size, wanted, factor, mode, align_corners)
    if mode.startswith("nearest"):
        return windows.read(x, axis, ((index + 0.5 if mode == "nearest_exact" else index) * spacing).to(torch.int64))
    x, index = x.widened(), index.unsqueeze(1)
    if mode in _SMOOTHING:
        most = size // sizes.maximum(wanted - align_corners, 1) + 1
        return _smoothed(x, axis, (index + 0.5) * spacing, spacing, most, mode)
    source = index * spacing if align_corners else (index + 0.5) * spacing - 0.5
    source = source if mode == "cubic" else maximum(source, 0)
    positions = unary("floor", source) + (iota(4) - 1 if mode == "cubic" else iota(2))
    weights = (cubic if mode == "cubic" else _triangle)(abs(positions - source))
    taken = windows.read(x, axis, positions.to(torch.int64))
    return reduce("sum", taken * windows.spread(weights, x, axis), axis + 1)


def _scaled_by(size: Size, wanted: Size, factor: float) -> bool:
    top, bottom = factor.as_integer_ratio()
    return bool(wanted * bottom == size * top)


def interpolate(mode: str, x: Value, out: Var, align_corners: bool, factors: Factors | None) -> Value:
    factors = [float(f) if f is not None and f > 0 else None for f in factors or [None] * (x.rank - 2)]
    axes = list(zip(x.shape[2:], out.shape[2:], factors, strict=True))
    fixed = all(isinstance(size, int) for size in (*x.shape[2:], *out.shape[2:]))  # Else gathers (`VARYING_RESIZE`).
    native = fixed and (align_corners or all(f is None or _scaled_by(size, wanted, f) for size, wanted, f in axes))
    if mode.startswith("nearest"):
        doubles = all(any(wanted == size * 2**n for n in range(8)) for size, wanted, _ in axes)
        if native and doubles and x.dtype.is_floating_point:
            return emit(Resize(out.shape[2:], "nearest", False), x)
    elif not x.dtype.is_floating_point:
        raise Unsupported("PyTorch interpolates integers in a fixed-point arithmetic of its own")
    elif native and mode in ("linear", "cubic"):
        return emit(Resize(out.shape[2:], "linear" if mode == "linear" else "cubic", align_corners), x)
    for axis, (size, wanted, factor) in enumerate(axes, 2):
        if wanted != size or (mode == "cubic" and factor is not None):
            x = _resized(x, axis, wanted, factor, mode, align_corners)
    return x


def _nearest(mode: str, x: Value, size: object, *factors: float | None, out: Var) -> Value:
    return interpolate(mode, x, out, False, factors)


def _nearest_vec(mode: str, x: Value, size: object, factors: Factors | None, *, out: Var) -> Value:
    return interpolate(mode, x, out, False, factors)


def _blended(mode: str, x: Value, size: object, align_corners: bool, *factors: float | None, out: Var) -> Value:
    return interpolate(mode, x, out, align_corners, factors)


def _blended_vec(mode: str, x: Value, size: object, align_corners: bool, factors: Factors | None, *, out: Var) -> Value:
    return interpolate(mode, x, out, align_corners, factors)


for _count in (1, 2, 3):
    for _name, _mode in (
        (f"upsample_nearest{_count}d", "nearest"),
        (f"_upsample_nearest_exact{_count}d", "nearest_exact"),
    ):
        converts(getattr(aten, _name).default)(partial(_nearest, _mode))
        converts(getattr(aten, _name).vec)(partial(_nearest_vec, _mode))
for _name, _mode in {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear_aa",
    "_upsample_bicubic2d_aa": "cubic_aa",
    "_upsample_lanczos2d_aa": "lanczos_aa",
}.items():
    if hasattr(aten, _name):  # PyTorch 2.11 has no Lanczos filter.
        converts(getattr(aten, _name).default)(partial(_blended, _mode))
        converts(getattr(aten, _name).vec)(partial(_blended_vec, _mode))
