"""A mixture of experts as grouped products. Importing this package imports Triton."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stretto.graph.experts import Gate
from stretto.targets.interface import Slot, resolve
from stretto.targets.kernels.experts.products import grouped_product, weighted_sum
from stretto.targets.kernels.experts.sorting import sort_by_expert
from stretto.targets.kernels.experts.tiles import tile_for


@cache
def shared_bytes(device: torch.device) -> int:
    """How much shared memory one block may have."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    choices: Tensor,
    shares: Tensor,
    *gate: Any,
) -> Tensor:
    """As `graph.experts.experts`. Only shapes decide what is launched, and nothing waits for the GPU."""
    result = x.new_empty((*x.shape[:-1], down.shape[1]))
    if not choices.numel():
        return result.zero_()
    x, choices, shares = x.contiguous(), choices.contiguous(), shares.contiguous()
    count, chosen = len(up), choices.shape[-1]
    each, memory = math.ceil(choices.numel() / count), shared_bytes(x.device)
    first, second = (tile_for(each, weights.shape[2], x.dtype, memory) for weights in (up, down))
    order, starts = sort_by_expert(choices, count)
    hidden = grouped_product(x, up, up_bias, order, starts, first, Gate(*gate), chosen)
    rows = grouped_product(hidden, down, down_bias, order, starts, second, None, chosen)
    weighted_sum(rows, choices, shares, count, result)
    return result


class LoadedExperts:
    """A step that calls the op `stretto.experts`, with these arguments."""

    recordable = True

    def __init__(self, args: tuple[Any, ...], device: torch.device) -> None:
        self._args, self._device = args, device

    def __call__(self, slots: dict[int, Any], point: dict[str, Any], key: object) -> list[Any]:
        args = (resolve(leaf, slots, point).to(self._device) if isinstance(leaf, Slot) else leaf for leaf in self._args)
        return [experts(*args)]
