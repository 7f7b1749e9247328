"""Where each Paddle op finds its translation into torch calls. An in-place op shares that of its pure twin."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from stretto.frontends.translation.blocks import Op
from stretto.frontends.translation.operands import Translation, is_known

F = TypeVar("F", bound=Callable[..., Any])
COMBINE = "builtin.combine"
"""Packs its operands into a list. No other op takes any number of them."""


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


def translate(op: Op, operands: Sequence[Any], device: torch.device) -> tuple[Any, ...]:
    if op.name == COMBINE:
        return (list(operands),)
    name = registered_name(op.name) or op.name
    result = FOLLOWERS[name](op, operands, device) if name in FOLLOWERS and all(map(is_known, operands)) else None
    if result is None:
        result = TRANSLATIONS[name](op, operands, device)
    return result if isinstance(result, tuple) else (result,)
