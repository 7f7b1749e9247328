"""Where each Paddle op finds its translation into torch calls.

A translation's positional parameters are the op's operands, converted as their annotations say:
`Value` and `Any` as they come, `Number`, `Numbers` and `Elements` to plain or symbolic numbers, and all else to
tensors. Its keyword-only parameters are attributes by name, or `out` (the declared type of the first
result), or `device`. An in-place op shares the translation of its pure twin.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stretto.frontends.paddle.program import Op
from stretto.frontends.paddle.values import Elements, Known, Number, Numbers, Value, as_tensor, elements, numbers

F = TypeVar("F", bound=Callable[..., Any])
COMBINE = "builtin.combine"
"""Packs its operands into a list. No other op takes any number of them."""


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
            # What is an operand in one version of Paddle can be an attribute in another.
            value = operands[index] if index < len(operands) else named.get(name)
            arguments[name] = None if value is None else convert(value, device)
        return self.function(**arguments)


TRANSLATIONS: dict[str, Translation] = {}
FOLLOWERS: dict[str, Translation] = {}


def _registrar(table: dict[str, Translation], names: Sequence[str]) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in (name if "." in name else f"pd_op.{name}" for name in names):
            assert name not in table, f"{name} is registered twice"
            table[name] = Translation(function)
        return function

    return register


def translates(*names: str) -> Callable[[F], F]:
    """Register a function that returns an op's result, or its first few as a tuple."""
    return _registrar(TRANSLATIONS, names)


def follows(*names: str) -> Callable[[F], F]:
    """Register a function to try first when every operand is `Known`. It returns None to decline."""
    return _registrar(FOLLOWERS, names)


def registered_name(name: str) -> str | None:
    return next((twin for twin in (name, name.removesuffix("_")) if twin in TRANSLATIONS or twin == COMBINE), None)


def _is_known(value: Any) -> bool:
    return all(map(_is_known, value)) if isinstance(value, list) else value is None or isinstance(value, Known)


def translate(op: Op, operands: Sequence[Any], device: torch.device) -> tuple[Any, ...]:
    if op.name == COMBINE:
        return (list(operands),)
    name = registered_name(op.name) or op.name
    result = FOLLOWERS[name](op, operands, device) if name in FOLLOWERS and all(map(_is_known, operands)) else None
    if result is None:
        result = TRANSLATIONS[name](op, operands, device)
    return result if isinstance(result, tuple) else (result,)
