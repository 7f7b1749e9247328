"""torchvision's deformable convolution. Stretto never imports torchvision, so this is registered by name."""

from stretto.graph.aten import Var
from stretto.targets.tensorrt.builder import windows
from stretto.targets.tensorrt.builder.layout import narrow
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.convolution import column_product
from stretto.targets.tensorrt.converters.grids import sampled
from stretto.targets.tensorrt.converters.registry import NAMED, Converter


def deform_conv2d(
    x: Value, weight: Value, offset: Value, mask: Value, bias: Value, row_step: int, column_step: int, top: int,
    left: int, row_gap: int, column_gap: int, groups: int, offset_groups: int, masked: bool, *, out: Var,
) -> Value:  # fmt: skip
    (batch, channels, *image), (height, width), (rows, columns) = x.shape, weight.shape[2:], out.shape[2:]
    planes, points = batch * offset_groups, height * width * rows * columns
    shifts = offset.widened().reshape(planes, height, width, 2, rows, columns)
    regular = (
        windows.sliding(height, rows, row_gap, row_step).reshape(height, 1, 1, rows, 1) - top,
        windows.sliding(width, columns, column_gap, column_step).reshape(width, 1, 1, columns) - left,
    )
    sources = [(narrow(shifts, 3, axis, 1) + place).reshape(planes, 1, points) for axis, place in enumerate(regular)]
    read = sampled(x.widened().reshape(planes, channels // offset_groups, *image), sources)
    if masked:
        read = read * mask.reshape(planes, 1, points)
    read = read.to(weight.dtype).reshape(batch, channels, height, width, rows, columns)
    return column_product(read, weight, [bias], groups)


NAMED["torchvision.deform_conv2d.default"] = Converter.of(deform_conv2d)
