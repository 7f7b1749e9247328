"""Notices when a weight that was built into an engine has changed.

A tensor's version counter will not do: `weight.data += delta`, as in a LoRA merge, leaves it alone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stretto.frontends.torch.subclasses import flattened, has_parts, is_wrapper

GROUP_BYTES = 256 << 20
"""Weights are compared in groups of about this size, which bounds the memory that a check takes."""

Key = tuple[int, str]
"""An argument, and if it is a tensor subclass, one of the plain tensors inside it."""

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(weight: torch.Tensor) -> torch.Tensor | None:
    """A weight's own memory as a row of integers, in which NaN equals itself. None if it has gaps."""
    if weight.layout != torch.strided or weight.is_complex() or weight.is_quantized or is_wrapper(weight):
        return None
    ordered = weight.detach().permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
    return ordered.view(-1).view(_INTEGERS[weight.element_size()]) if ordered.is_contiguous() else None


def _parts(weights: Mapping[int, torch.Tensor]) -> dict[Key, torch.Tensor]:
    return {(i, name): part for i, weight in weights.items() for name, part in flattened({"": weight}).items()}


def can_be_watched(weight: torch.Tensor) -> bool:
    return all(isinstance(part, torch.Tensor) and bits(part) is not None for part in _parts({0: weight}).values())


class Watch:
    def __init__(self, weights: Mapping[int, torch.Tensor], compare: bool) -> None:
        self._plain = {index: weight.data_ptr() for index, weight in weights.items() if not has_parts(weight)}
        self._subclasses = [index for index in weights if index not in self._plain]
        parts = _parts(weights)
        self._addresses = {key: part.data_ptr() for key, part in parts.items()}
        # Holding the memory also keeps another tensor from taking its address.
        self._rows = {key: row for key, part in parts.items() if (row := bits(part)) is not None}
        groups: defaultdict[Any, list[Key]] = defaultdict(list)
        total = 0
        for key, row in self._rows.items() if compare else ():
            total += row.nbytes
            groups[row.device, row.dtype, total // GROUP_BYTES].append(key)
        self._groups = [(group, self._joined(group)) for group in groups.values()]

    def _joined(self, group: list[Key]) -> torch.Tensor:
        return torch.cat([self._rows[key] for key in group])

    def changed(self, args: Sequence[Any]) -> set[int]:
        found = {index for index, address in self._plain.items() if args[index].data_ptr() != address}
        inside = _parts({index: args[index] for index in self._subclasses})
        found |= {key[0] for key, part in inside.items() if part.data_ptr() != self._addresses.get(key)}
        for group, before in self._groups:
            if not torch.equal(self._joined(group), before):
                pairs = zip(group, before.split([len(self._rows[key]) for key in group]), strict=True)
                found |= {key[0] for key, old in pairs if not torch.equal(self._rows[key], old)}
        return found
