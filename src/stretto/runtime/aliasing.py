"""A model is traced on inputs that share no memory. That matters only where it writes to one."""

from collections.abc import Sequence
from typing import Any

import torch

from stretto.errors import StrettoError


def _end(x: torch.Tensor) -> int:
    return int(x.storage_offset()) + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if any(_end(x) * x.itemsize <= y.storage_offset() * y.itemsize for x, y in ((a, b), (b, a))):
        return False
    if a.itemsize != b.itemsize:
        return True
    # Keys and values may be interleaved in one tensor without sharing an element.
    touched = torch.zeros(max(_end(a), _end(b)), dtype=torch.bool, device=a.device)
    touched.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(touched.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def refuse_overlaps(leaves: Sequence[Any], written: Sequence[int]) -> None:
    sharing: dict[int, list[int]] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.numel():
            sharing.setdefault(leaf.untyped_storage().data_ptr(), []).append(index)
    for group in sharing.values():
        for a in group if len(group) > 1 else ():
            if a in written and any(b != a and _overlap(leaves[a], leaves[b]) for b in group):
                raise StrettoError(
                    f"The model updates its input tensor number {a + 1} in place, and another input shares "
                    "that memory. Pass a clone as the other input."
                )
