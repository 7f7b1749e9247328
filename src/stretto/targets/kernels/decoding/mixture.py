"""The one layer of a decoder's graph that TensorRT does not have."""

from dataclasses import dataclass
from typing import Any

from stretto.graph.experts import Gate
from stretto.targets.tensorrt.layers import common_dtype, require
from stretto.targets.tensorrt.layers.dtypes import FLOATS
from stretto.targets.tensorrt.layers.graph import Op, Tensor


@dataclass(frozen=True)
class Mixture(Op):
    """`graph.experts.experts`, on the tokens, the choices, the shares, both weights, and both biases or neither."""

    gate: tuple[Any, ...]

    def infer(self, x: Tensor, choices: Tensor, shares: Tensor, up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
        (experts, width, inner), parts = down.shape, 1 if Gate(*self.gate).layout == "plain" else 2
        require(up.shape == (experts, parts * inner, x.shape[-1]), f"experts of {up.shape} and {down.shape}")
        require([y.shape for y in biases] in ([], [up.shape[:2], down.shape[:2]]), "experts with other biases")
        require(choices.shape == shares.shape == (*x.shape[:-1], choices.shape[-1]), f"choices of {choices.shape}")
        return Tensor(common_dtype("experts", FLOATS, x, up, down, *biases), (*x.shape[:-1], width))
