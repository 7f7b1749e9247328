"""Reads the sample calls that a user gives for verifying, calibrating or tuning."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.program.signature import Signature
from stretto.runtime.arguments import from_numpy


def read_calls(signature: Signature, calls: Any) -> Iterator[list[Any]]:
    """The leaves of each call: a tensor, a tuple of arguments, a dict of keyword arguments, or `(args, kwargs)`."""
    if isinstance(calls, torch.Tensor | np.ndarray | Mapping):
        calls = [calls]
    if isinstance(calls, str) or not isinstance(calls, Iterable):
        raise StrettoError(f"The sample calls are a {type(calls).__name__}. Give a list of inputs to the model.")
    return (_flatten(signature, call) for call in calls)


def _flatten(signature: Signature, call: Any) -> list[Any]:
    """A dict or a tuple may also be one argument, so take the first reading that fits the model."""
    readings: list[tuple[Any, Any]] = [((call,), {})]
    if isinstance(call, Mapping):
        readings.insert(0, ((), call))
    elif isinstance(call, tuple | list):
        readings.insert(0, (call, {}))
        if len(call) == 2 and isinstance(call[0], tuple | list) and isinstance(call[1], Mapping):
            readings.insert(0, (call[0], call[1]))
    errors = []
    for args, kwargs in readings:
        try:
            leaves = [from_numpy(x) if isinstance(x, np.ndarray) else x for x in signature.flatten(tuple(args), kwargs)]
            signature.bind(leaves)
            return leaves
        except StrettoError as error:
            errors.append(error)
    raise errors[0]


def copied(leaves: Sequence[Any], device: torch.device) -> list[Any]:
    return [leaf.detach().to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
