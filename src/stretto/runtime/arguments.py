"""A call's leaves as the tensors that steps take, and results as the kind that the caller gave."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError


def take_apart(given: list[Any]) -> tuple[list[Any], tuple[Any, ...], Any]:
    """The leaves as plain tensors, a key for their types, and the device or kind to answer in."""
    leaves: list[Any] = []
    key: list[Any] = []
    home: Any = None
    for leaf in given:
        if isinstance(leaf, torch.Tensor):
            if home is None or leaf.is_cuda:
                home = leaf.device
            leaves.append(leaf.detach() if leaf.requires_grad else leaf)
        elif isinstance(leaf, np.ndarray):
            home = home or np.ndarray
            leaves.append(from_numpy(leaf))
        else:
            leaves.append(leaf)
            key.append((type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)))
            continue
        tensor = leaves[-1]
        key.append((tensor.shape, tensor.dtype, tensor.layout, tensor.is_meta))
    return leaves, tuple(key), home


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """The array's memory as a tensor, or a copy where PyTorch cannot share it."""
    if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError as error:
        raise StrettoError(f"A NumPy input has dtype {array.dtype}. Convert it to a numeric type.") from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
