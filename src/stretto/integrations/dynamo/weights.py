"""Notices when a weight that was built into an engine has changed.

A tensor's version counter will not do: `weight.data += delta`, as in a LoRA merge, leaves it alone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

GROUP_BYTES = 256 << 20
"""Weights are compared in groups of about this size, which bounds the memory that a check takes."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(weight: torch.Tensor) -> torch.Tensor | None:
    """A weight's own memory as a row of integers, in which NaN equals itself. None if it has gaps."""
    if weight.layout != torch.strided or weight.is_complex() or weight.is_quantized:
        return None
    ordered = weight.detach().permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
    return ordered.view(-1).view(_INTEGERS[weight.element_size()]) if ordered.is_contiguous() else None


class Watch:
    def __init__(self, weights: Mapping[int, torch.Tensor], compare: bool) -> None:
        self._addresses = {index: weight.data_ptr() for index, weight in weights.items()}
        # Holding the memory also keeps another tensor from taking its address.
        self._rows = {index: row for index, weight in weights.items() if (row := bits(weight)) is not None}
        groups: defaultdict[Any, list[int]] = defaultdict(list)
        total = 0
        for index, row in self._rows.items() if compare else ():
            total += row.nbytes
            groups[row.device, row.dtype, total // GROUP_BYTES].append(index)
        self._groups = [(group, self._joined(group)) for group in groups.values()]

    def _joined(self, group: list[int]) -> torch.Tensor:
        return torch.cat([self._rows[index] for index in group])

    def changed(self, args: Sequence[Any]) -> set[int]:
        found = {index for index, address in self._addresses.items() if args[index].data_ptr() != address}
        for group, before in self._groups:
            if not torch.equal(self._joined(group), before):
                parts = before.split([len(self._rows[index]) for index in group])
                found |= {i for i, part in zip(group, parts, strict=True) if not torch.equal(self._rows[i], part)}
        return found
