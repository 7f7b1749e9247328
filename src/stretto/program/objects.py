"""Arguments that are objects holding tensors, such as transformers' caches, and what a call does to them."""

from collections.abc import Mapping
from typing import Any

import torch

_CHANGING = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_DEVICE = "<device>"
"""Stands for a device, which is that of the object's tensors wherever they have gone."""


def _holds_tensors(value: Any, depth: int = 4) -> bool:
    if isinstance(value, _CHANGING):
        return True
    if not depth or callable(value):
        return False
    if hasattr(type(value), "get_seq_length"):  # A cache, even while it is empty.
        return True
    held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return any(
        _holds_tensors(item, depth - 1) for item in (value if isinstance(value, tuple | list) else held.values())
    )


def open_object(value: Any) -> tuple[tuple[str, ...], list[Any], Any] | None:
    """The names and values of the attributes that may change, and the rest; or None if it holds no tensors."""
    if isinstance(value, _CHANGING) or not hasattr(value, "__dict__") or not _holds_tensors(value):
        return None
    held = {name: v for name, v in sorted(vars(value).items()) if isinstance(v, list | dict) or _holds_tensors(v)}
    fixed = [(name, v) for name, v in sorted(vars(value).items()) if name not in held]
    return tuple(held), list(held.values()), tuple((n, _DEVICE if isinstance(v, torch.device) else v) for n, v in fixed)


def build_object(cls: Any, names: tuple[str, ...], values: list[Any], fixed: Any) -> Any:
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), torch.device("cpu"))
    made = object.__new__(cls)
    vars(made).update({name: device if isinstance(v, str) and v == _DEVICE else v for name, v in fixed})
    vars(made).update(zip(names, values, strict=True))
    return made


def refill(old: Any, new: Any) -> Any:
    """Give a container, and those within it, the contents of `new`. Returns what now stands in its place."""
    if isinstance(new, dict) and not isinstance(old, Mapping) and open_object(old):
        # A loaded model gives a record in place of an object whose class it cannot find.
        vars(old).update({name: refill(vars(old).get(name), value) for name, value in new.items()})
        return old
    if type(old) is not type(new) and not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    if isinstance(old, tuple | list):
        items = [*map(refill, old, new), *new[len(old) :]]
        if isinstance(old, tuple):
            return old if len(old) == len(items) and all(a is b for a, b in zip(old, items, strict=True)) else new
        old[:] = items
    elif isinstance(old, dict):
        entries = {key: refill(old.get(key), value) for key, value in new.items()}
        for key in old.keys() - entries.keys():
            del old[key]
        for key, value in entries.items():
            old[key] = value
    elif open_object(new):
        refill(vars(old), vars(new))
    else:
        return new
    return old


def with_effects(results: dict[str | None, Any], arguments: Mapping[str, Any]) -> Any:
    """Refill the arguments that `results` names, and return the model's own result, which is under None."""
    for name, value in results.items():
        if name is not None:
            refill(arguments[name], value)
    return results[None]
