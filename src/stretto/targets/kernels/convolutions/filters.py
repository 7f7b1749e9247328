"""Lays a convolution's weights out as the kernels read them."""

from typing import NamedTuple

import torch

from stretto import weights
from stretto.targets.kernels.blocks.weights import as_tensor
from stretto.targets.tensorrt.layers import Constant


class Filters(NamedTuple):
    """A matrix with a row for each channel of the result, which holds `depth` weights for each tap in turn."""

    weight: Constant
    depth: int
    groups: int = 1
    merged: int = 1
    """So many of the convolution's groups make one of `groups`, with zeros where they do not meet."""
    transposed: bool = False

    @property
    def window(self) -> tuple[int, ...]:
        return self.weight.shape[2:] or (1, 1)

    @property
    def terms(self) -> int:
        return self.depth * self.window[0] * self.window[1]

    def identity(self) -> object:
        return self.weight.identity(), *self[1:]

    def laid_out(self, device: torch.device) -> torch.Tensor:
        outputs, inputs = self.weight.shape[:2]
        taps = as_tensor(self.weight, device).reshape(self.groups, self.merged, -1, inputs, *self.window)
        matrix = taps.new_zeros(*taps.shape[:3], *self.window, self.depth)
        for number in range(self.merged):
            matrix[:, number, ..., number * inputs : (number + 1) * inputs] = taps[:, number].movedim(2, -1)
        weights.release(self.weight.data)
        return matrix.view(outputs, -1).T.contiguous() if self.transposed else matrix
