"""Hands an op's operands and attributes to the function that translates it.

A translation's positional parameters are the op's operands, converted as their annotations say:
`Value` and `Any` as they come, `Number`, `Numbers` and `Elements` to plain or symbolic numbers, and all else to
tensors. Its keyword-only parameters are attributes by name, or `out` (the declared type of the first
result), or `device`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stretto.frontends.translation.blocks import Op
from stretto.frontends.translation.values import Elements, Known, Number, Numbers, Value, as_tensor, elements, numbers


def _number(value: Any, device: torch.device) -> Any:
    (number,) = numbers(value)
    return number


def _conversion(annotation: Any) -> Callable[[Any, torch.device], Any]:
    if annotation in (Value, Value | None, list[Value], Known, list[Known], Any):
        return lambda value, device: value
    if annotation in (Numbers, Numbers | None):
        return lambda value, device: numbers(value)
    if annotation == Elements:
        return lambda value, device: elements(value)
    return _number if annotation == Number else as_tensor


class Translation:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.function = function
        self.operands = [(p.name, _conversion(p.annotation)) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.lists = {i for i, p in enumerate(parameters) if p.annotation in (Numbers, Numbers | None, Elements)}
        """The operands that may as well be given as lists of scalars."""
        self.keywords = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]

    def __call__(self, op: Op, operands: Sequence[Any], device: torch.device) -> Any:
        if any(extra is not None for extra in operands[len(self.operands) :]):
            raise ValueError(f"it has {len(operands)} operands, not {len(self.operands)}")
        named = {**op.attributes, "out": op.types[0] if op.types else None, "device": device}
        arguments = {name: named[name] for name in self.keywords if name in named}
        for index, (name, convert) in enumerate(self.operands):
            # What is an operand in one version of a format can be an attribute in another.
            value = operands[index] if index < len(operands) else named.get(name)
            arguments[name] = None if value is None else convert(value, device)
        return self.function(**arguments)


def is_known(value: Any) -> bool:
    return all(map(is_known, value)) if isinstance(value, list) else value is None or isinstance(value, Known)
