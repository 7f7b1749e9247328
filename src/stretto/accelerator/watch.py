"""What a module's results depend on besides its arguments, and a quick test of whether any of that has changed."""

import enum
import functools
import hashlib
import inspect
import operator
import os
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from stretto import compat
from stretto.accelerator.modules import BOOKKEEPING, MAX_ITEMS, REGISTERS, Wrapper, is_open, joined
from stretto.accelerator.writes import Tracked, track
from stretto.frontends.torch.source import PLAIN

MAX_DEPTH = 2
"""How many plain objects deep a module's settings may lie, as in `self.config.vision.size`."""

Facts = dict[str, str]
"""Each weight and setting by its path, as text that is the same in any process."""

_WANTS_GRADIENT = operator.attrgetter("requires_grad")
_LOCATIONS = ("path", "_dir", "_file", "_hash")
"""The endings of attributes that only say where a model was loaded from."""
_DEFAULTED = "_use_default_values"
"""diffusers lists here which settings were not given, in an order that differs between processes."""


class Watch:
    def __init__(self, module: Module) -> None:
        self.settings: Facts = {}
        self.tensors: dict[str, Tracked] = {}
        self.registered: set[str] = set()
        """The paths of parameters and buffers, as opposed to tensors in plain attributes."""
        self.recomputed: set[str] = set()
        """The weights that one of PyTorch's own hooks sets before each call, as weight norm does."""
        self.hooked = self.training = self.unloaded = ""
        """Why the module cannot run compiled as it is."""
        self.parameters = list(module.parameters())
        self._top = module
        self._seen: dict[int, str] = {}
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._slots: list[tuple[Any, Any, Any]] = []
        self._uses = -1
        self._lent: tuple[list[torch.Tensor], list[int]] = [], []
        """The aliases of weights that were alive when `.data` was last used, and their versions then."""
        self._visit("", module, 0)
        self._owners, self._keys, self._values = ([slot[column] for slot in self._slots] for column in range(3))
        self._tracked = list(dict.fromkeys(self.tensors.values()))
        self._counted = [t.tensor for t in self._tracked]
        self._dense = [t.tensor for t in self._tracked if t.tensor.layout is torch.strided]
        self._stamps, self._hidden = self._stamp(), [t.hidden_writes() for t in self._tracked]

    def _stamp(self) -> tuple[list[int], list[int]]:
        return compat.versions(self._counted), list(map(torch.Tensor.data_ptr, self._dense))

    def moved(self) -> bool:
        """Whether anything may have changed. It runs on each call, so its loops are all inside builtins."""
        try:
            if self._containers != self._copies or self._stamp() != self._stamps:
                return True
        except Exception:  # An attribute holds another tensor or array, and those have no plain `==`.
            return True
        if not all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values)):
            return True
        if self._uses != (uses := Tracked.uses):
            lent = [entry for t in self._tracked for entry in t.lent]
            if [t.hidden_writes() for t in self._tracked] != self._hidden:
                return True
            self._lent = [same for _, same, _ in lent], [seen for _, _, seen in lent]
            self._uses = uses
        aliases, versions = self._lent
        return compat.versions(aliases) != versions

    def wanted_gradients(self) -> tuple[bool, ...]:
        return tuple(map(_WANTS_GRADIENT, self.parameters))

    @functools.cached_property
    def facts(self) -> Facts:
        """It reads each weight that has changed since it was last read."""
        return self.settings | {path: tracked.digest() for path, tracked in self.tensors.items()}

    def replaced_since(self, earlier: "Watch") -> set[str]:
        """The paths of the plain attributes that hold something else now."""
        now, then = self.settings | self.tensors, earlier.settings | earlier.tensors
        return differing(now, then) - self.registered - earlier.registered

    def _hold(self, container: Any) -> None:
        self._containers.append(container)
        self._copies.append(dict(dict.items(container)) if isinstance(container, dict) else container.copy())

    def _follow(self, path: str, owner: Any, items: Any, depth: int) -> None:
        for key, value in list(items):
            if isinstance(key, str) and _tells_origin(key, value):
                continue
            # Something else that is equal now would pass `==`, and could then change unseen.
            equals: Any = type(value).__eq__
            passes = value.numel() == 1 if isinstance(value, torch.Tensor) else equals is not object.__eq__
            if passes and not isinstance(value, PLAIN) and not isinstance(owner, tuple):
                self._slots.append((owner, key, value))
            self._visit(joined(path, key if isinstance(key, PLAIN) else _token(key)), value, depth)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Wrapper):
            if not value.inherited or not path.endswith(value.original.__name__):
                self.settings[path] = _token(value.original)
        elif isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, tuple) and len(value) <= MAX_ITEMS:
            self._follow(path, value, enumerate(value), depth)
        elif isinstance(value, (*PLAIN, enum.Enum)):
            self.settings[path] = _token(value)
        elif self._seen.setdefault(id(value), path) != path and not inspect.isroutine(value):
            self.settings[path] = f"as {self._seen[id(value)]}" if isinstance(value, Module) else "shared"
        elif isinstance(value, Module):
            self._visit_module(path, value)
        elif isinstance(value, dict | list) and len(value) <= MAX_ITEMS:
            self._hold(value)
            self._follow(path, value, dict.items(value) if isinstance(value, dict) else enumerate(value), depth)
        else:
            self.settings[path] = _token(value)
            if isinstance(value, set):
                self._hold(value)
            elif depth < MAX_DEPTH and is_open(value) and type(held := getattr(value, "__dict__", None)) is dict:
                self._hold(held)
                self._follow(path, held, held.items(), depth + 1)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            self.unloaded = f"its weight '{path}' is not loaded"
        elif flatten := getattr(tensor, "__tensor_flatten__", None):  # A quantised weight, made of plain tensors.
            self._hold(vars(tensor))
            self.settings[path] = f"{type(tensor).__name__} {tensor.dtype}"
            for name in flatten()[0]:
                self._visit_tensor(joined(path, name), getattr(tensor, name))
                self.registered.add(joined(path, name))
        else:
            self.tensors[path] = track(tensor)

    def _visit_module(self, path: str, module: Module) -> None:
        held = vars(module)
        self.settings[path] = _token(type(module))
        self._hold(held)
        for register in (held[name] for name in REGISTERS if isinstance(held.get(name), dict)):
            self._hold(register)
            self._follow(path, register, register.items(), 0)
            self.registered.update(joined(path, name) for name in register)
        self._follow(path, held, ((name, value) for name, value in held.items() if name not in BOOKKEEPING), 0)
        if module.training and _acts_in_training(module):
            self.training = f"{repr(path) if path else 'it'} is in training mode. Call `eval()`"
        for hooks in compat.hooks_of(module) if module is not self._top else ():
            self._hold(hooks)
            for hook in hooks.values():
                home = str(getattr(hook, "__module__", ""))
                if home.startswith("torch.nn.utils."):
                    self.recomputed.add(joined(path, getattr(hook, "name", getattr(hook, "_tensor_name", ""))))
                # transformers collects hidden states by hooks, which serve only the call of the model that set them.
                elif not (home == "transformers.utils.output_capturing" and hasattr(self._top, "can_record_outputs")):
                    self.hooked = f"'{path}' has a hook, which must run"


def differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _tells_origin(name: str, value: Any) -> bool:
    return name == _DEFAULTED or (name.endswith(_LOCATIONS) and isinstance(value, str | os.PathLike | None))


def _acts_in_training(module: Module) -> bool:
    rates = [vars(module).get(name) for name in ("p", "dropout")]
    return hasattr(module, "running_mean") or any(isinstance(rate, float) and 0 < rate <= 1 for rate in rates)


def _token(value: Any) -> str:
    if type(value) in (int, float) and abs(value) < 1e12:
        return f"{value:.12g}"  # Scaling a number and scaling it back, as LoRA layers do, is no change.
    if isinstance(value, torch.device):
        return "a device"
    if isinstance(value, (*PLAIN, enum.Enum, np.generic, slice, range)):
        return repr(value) if len(repr(value)) < 64 else _hashed(repr(value))
    if isinstance(value, np.ndarray):
        return _hashed(repr((value.dtype, value.shape, None if value.dtype.hasobject else value.tobytes())))
    if isinstance(value, set | frozenset):
        return _hashed(repr(sorted(map(_token, value))))
    if isinstance(value, tuple | list | dict):
        items = dict.items(value) if isinstance(value, dict) else value
        return _hashed(repr([_token(item) for item in items]))
    if isinstance(value, functools.partial):
        return _token((value.func, value.args, value.keywords))
    if inspect.isroutine(value):
        code = getattr(inspect.unwrap(value), "__code__", None)
        return f"{getattr(value, '__qualname__', '')} {_hashed(repr(list(_code(code)))) if code else ''}"
    return _class_token(value if isinstance(value, type) else type(value))


@functools.lru_cache(1024)
def _class_token(kind: type) -> str:
    """Its name and its code, so that a saved part is not used for a class that has since been edited."""
    own = [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in ("torch", "builtins")]
    methods = [value for base in own for name, value in vars(base).items() if name == "__call__" or name[:2] != "__"]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods if inspect.isfunction(method)]
    return f"{kind.__name__} {_hashed(repr([part for code in codes if code for part in _code(code)]))}"


def _code(code: types.CodeType) -> Iterator[Any]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        yield from _code(constant) if isinstance(constant, types.CodeType) else [_token(constant)]


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
