"""The layers of `stretto.targets.tensorrt.layers.sampling`."""

from typing import Any

from stretto.graph.sizes import Expr
from stretto.targets.tensorrt.build.network import Network, emits
from stretto.targets.tensorrt.layers import sampling
from stretto.targets.tensorrt.layers.graph import Tensor


@emits(sampling.Resize)
def resize(net: Network, op: sampling.Resize, x: Tensor) -> Any:
    member, shape = net.library.member, op.infer(x).shape
    layer = net.trt.add_resize(net[x])
    if any(isinstance(size, Expr) for size in shape):
        layer.set_input(1, net.shape(shape))
    else:
        layer.shape = shape
    placement = "asymmetric" if op.mode == "nearest" else "align_corners" if op.align_corners else "half_pixel"
    layer.resize_mode = member("InterpolationMode", op.mode)
    layer.coordinate_transformation = member("ResizeCoordinateTransformation", placement)
    layer.selector_for_single_pixel = member("ResizeSelector", "upper" if op.align_corners else "formula")
    layer.nearest_rounding = member("ResizeRoundMode", "floor")
    layer.cubic_coeff, layer.exclude_outside = -0.75, False
    return layer


@emits(sampling.GridSample)
def grid_sample(net: Network, op: sampling.GridSample, x: Tensor, grid: Tensor) -> Any:
    layer = net.trt.add_grid_sample(net[x], net[grid])
    layer.interpolation_mode = net.library.member("InterpolationMode", op.mode)
    layer.sample_mode = net.library.member("SampleMode", op.edge)
    layer.align_corners = op.align_corners
    return layer
