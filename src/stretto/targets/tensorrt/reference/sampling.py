"""The meaning of the layers of `stretto.targets.tensorrt.layers.sampling`."""

import torch.nn.functional as F
from torch import Tensor

from stretto.graph.sizes import Point, evaluate_shape
from stretto.targets.tensorrt.layers import sampling
from stretto.targets.tensorrt.reference.evaluator import defines

_EDGES = {"fill": "zeros", "clamp": "border", "reflect": "reflection"}


@defines(sampling.Resize)
def resize(op: sampling.Resize, point: Point, x: Tensor) -> Tensor:
    size = evaluate_shape(op.size, point)
    if op.mode == "nearest":
        return F.interpolate(x.float(), size).to(x.dtype)
    mode = ("", "bi", "tri")[len(size) - 1] + op.mode
    return F.interpolate(x.float(), size, mode=mode, align_corners=op.align_corners).to(x.dtype)


@defines(sampling.GridSample)
def grid_sample(op: sampling.GridSample, point: Point, x: Tensor, grid: Tensor) -> Tensor:
    mode = op.mode if op.mode == "nearest" else f"bi{op.mode}"
    return F.grid_sample(x.float(), grid.float(), mode, _EDGES[op.edge], op.align_corners).to(x.dtype)
