"""Remembers what a model keeps in Python, so that a call to it can be undone.

The model *owns* what its attributes lead to. It *shares* what its code names: globals, closures and class attributes.
Tensors' elements are not copied here: tracing writes none, and `sandbox` saves those that a real call writes.
"""

import functools
import gc
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stretto import compat

MAX_ITEMS = 10_000
"""A longer container, such as a vocabulary, is remembered but not searched."""
MAX_DEPTH = 3
"""How many plain objects deep to search below a module. Further off lies the application, not the model."""

_CACHED = type(functools.cache(len))
_SEALED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "stretto", ""})
_HOOKS = [name for name in vars(torch.nn.Module()) if "hooks" in name]
_PLAIN = (type(None), bool, int, float, str, bytes)

Contents = dict[Any, Any]


@dataclass(frozen=True, eq=False)
class Place:
    """Something that a call can change, read and written as a dict."""

    name: str
    read: Callable[[], Contents]
    write: Callable[[Contents], object]
    shared: bool
    before: Contents

    def name_of(self, key: Any) -> str:
        return self.name.replace("{}", str(key))


def differing(old: Contents, new: Contents) -> list[Any]:
    """The keys whose values are not the same."""

    def same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)

    if old.keys() == new.keys() and all(map(operator.is_, old.values(), map(new.get, old))):
        return []
    return [key for key in old | new if key not in old or key not in new or not same(old[key], new[key])]


class Snapshot:
    def __init__(self, model: torch.nn.Module, arguments: Iterable[Any] = ()) -> None:
        self.places: list[Place] = []
        self._caches: list[Any] = []
        self._unhooked: list[Contents] = []
        """Empty tables of hooks. They are most of what a module holds, and a place for each would be slow."""
        self._homes = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
        self._seen: dict[Any, Any] = {}
        self._owned = deque([("self", model, 0), *(("an argument", value, 0) for value in arguments)])
        self._shared = deque[tuple[str, Any, int]]()
        self._place("random", *_generator(random), False)
        self._place("numpy.random", *_generator(np.random), False)
        state = torch.get_rng_state()  # Only a new seed counts as a change: a trace holds the draws themselves.
        self._place("torch.manual_seed", lambda: {0: torch.initial_seed()}, lambda _: torch.set_rng_state(state), False)
        while self._owned or self._shared:
            shared = not self._owned
            name, value, depth = (self._owned or self._shared).popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                with suppress(Exception):  # An object that will not be looked into is no reason to fail.
                    self._visit(name, value, depth, shared)

    def contents(self) -> dict[Place, Contents]:
        return {place: place.read() for place in self.places}

    def changed(self, since: dict[Place, Contents] | None = None) -> list[Place]:
        return [place for place in self.places if differing(since[place] if since else place.before, place.read())]

    def new_tensors(self, since: dict[Place, Contents]) -> frozenset[str]:
        """The names under which a trace has left tensors."""
        changed = ((place, place.read()) for place in self.changed(since))
        return frozenset(
            place.name_of(key)
            for place, now in changed
            for key in differing(since[place], now)
            if any(isinstance(leaf, torch.Tensor) for leaf in compat.pytree.tree_leaves(now.get(key)))
        )

    def restore(self) -> None:
        for hooks in filter(None, self._unhooked):
            hooks.clear()
        for place in self.changed():
            now = place.read()
            added = [now.get(key) for key in differing(place.before, now)]
            # A registry that a lazy import has filled would never be filled again.
            if not (place.shared and any(map(callable, added))) or _holds_fakes(added):
                place.write(place.before)

    def clear_spoiled_caches(self) -> None:
        """An `lru_cache` that a trace has put a fake tensor in would break later eager calls."""
        for cache in {*self._caches, *_all_caches(len(sys.modules))}:
            if cache.cache_info().currsize and _holds_fakes(gc.get_referents(cache)):
                cache.cache_clear()

    def _place(self, name: str, read: Callable[[], Contents], write: Any, shared: bool) -> Contents:
        self.places.append(Place(name, read, write, shared, read()))
        return self.places[-1].before

    def _follow(self, name: str, contents: Contents, depth: int, shared: bool) -> None:
        """`name` has a `{}` for each key."""
        if len(contents) <= MAX_ITEMS:
            new = ((k, v) for k, v in contents.items() if type(v) not in _PLAIN and id(v) not in self._seen)
            (self._shared if shared else self._owned).extend((name.replace("{}", str(k)), v, depth) for k, v in new)

    def _hold(self, name: str, access: tuple[Any, Any], depth: int, shared: bool) -> None:
        self._follow(name, self._place(name, *access, shared), depth, shared)

    def _is_home(self, module: Any) -> bool:
        """Whether a Python module is the user's own, or defines a part of the model."""
        file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
        return not _is_sealed(module) and (module in self._homes or "-packages" not in file)

    def _visit(self, name: str, value: Any, depth: int, shared: bool) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        if issubclass(kind, torch.Tensor):
            if value.layout == torch.strided and kind in (torch.Tensor, torch.nn.Parameter) and not value.is_nested:
                self._place(name, *_tensor(value), shared)
        elif issubclass(kind, dict | list | set | deque):
            self._hold(name + "[{}]", _mapping(value) if issubclass(kind, dict) else _sequence(value), depth, shared)
        elif issubclass(kind, tuple):
            self._follow(name + "[{}]", dict(enumerate(value)), depth, shared)
        elif kind is np.ndarray:
            if value.nbytes <= 1 << 24 and value.flags.writeable and not value.dtype.hasobject:
                self._place(name, *_array(value), shared)
        elif kind in (torch.Generator, random.Random, np.random.RandomState, np.random.Generator):
            self._place(name, *_generator(value), shared)
        elif kind is types.FunctionType:
            self._visit_function(value, depth)
        elif kind in (types.MethodType, functools.partial, staticmethod, classmethod, property, _CACHED):
            self._caches += [value] * (kind is _CACHED)
            parts = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget")
            self._follow(name, {part: getattr(value, part, None) for part in parts}, depth, True)
        elif issubclass(kind, type):
            if self._is_home(value.__module__):
                self._hold(value.__name__ + ".{}", _attributes(value), depth, True)
        elif issubclass(kind, torch.nn.Module):
            self._visit_object(name, value, 0, shared)
        elif depth < MAX_DEPTH and kind.__dictoffset__:
            opens = self._is_home(kind.__module__) if shared else not _is_sealed(kind.__module__)
            if opens or kind is types.SimpleNamespace:
                self._visit_object(name, value, depth + 1, shared)

    def _visit_object(self, name: str, value: Any, depth: int, shared: bool) -> None:
        for held in filter(None, map(vars(value).get, ("_modules", "_parameters", "_buffers"))):
            if type(held) is dict and id(held) not in self._seen:  # Their entries are written as attributes.
                self._seen[id(held)] = held
                self._hold(name + ".{}", _mapping(held), depth, shared)
        for held in map(vars(value).get, _HOOKS):
            if isinstance(held, dict) and not held:
                self._seen[id(held)] = held
                self._unhooked.append(held)
        self._hold(name + ".{}", _mapping(vars(value)), depth, shared)
        if id(type(value)) not in self._seen:
            self._follow("", dict(enumerate(type(value).__mro__)), depth, True)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        self._follow("", {0: vars(function).get("__wrapped__")}, depth, True)
        if not self._is_home(function.__globals__.get("__name__")):
            return
        self._hold(function.__name__ + ".{}", _mapping(vars(function)), depth, True)
        self._follow("a default argument", {0: function.__defaults__, 1: function.__kwdefaults__}, depth, True)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                self._hold(name, _cell(cell), depth, True)
        names = set(_names(function.__code__))
        modules = [value for value in map(function.__globals__.get, names) if type(value) is types.ModuleType]
        for scope in (function.__globals__, *(vars(module) for module in modules if self._is_home(module.__name__))):
            for name in names & scope.keys():
                if (id(scope), name) not in self._seen:
                    self._seen[id(scope), name] = scope
                    self._hold("{}", _entry(scope, name), depth, True)


def _is_sealed(module: Any) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] in _SEALED


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


@functools.lru_cache(1)
def _all_caches(imported: int) -> weakref.WeakSet[Any]:
    """Libraries' too. Finding them takes a pass over the heap, so that waits until more modules are `imported`."""
    found = (cache for cache in gc.get_referrers(_CACHED) if type(cache) is _CACHED)
    return weakref.WeakSet(cache for cache in found if not _is_sealed(vars(cache).get("__module__")))


def _holds_fakes(value: Any, depth: int = 5) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        return compat.is_traced(value)
    if issubclass(kind, dict):
        inside = [*dict.keys(value), *dict.values(value)]
    elif issubclass(kind, tuple | list | set | deque):
        inside = list(value)
    elif kind.__dictoffset__ and (issubclass(kind, torch.nn.Module) or not _is_sealed(kind.__module__)):
        inside = list(vars(value).values())
    else:
        return False
    return depth > 0 and any(_holds_fakes(item, depth - 1) for item in inside)


def _mapping(held: Contents) -> tuple[Any, Any]:
    """Past a subclass's own methods, which may load its entries lazily or forbid changes."""
    base: Any = OrderedDict if isinstance(held, OrderedDict) else dict

    def read() -> Contents:
        return dict(dict.items(held))

    def write(contents: Contents) -> None:
        for key in differing(read(), contents):
            base.__setitem__(held, key, contents[key]) if key in contents else base.__delitem__(held, key)

    return read, write


def _sequence(held: Any) -> tuple[Any, Any]:
    def write(contents: Contents) -> None:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(contents.values())

    return lambda: dict(enumerate(held)), write


def _attributes(cls: type) -> tuple[Any, Any]:
    def read() -> Contents:
        return {name: value for name, value in vars(cls).items() if name == "__call__" or not name.startswith("__")}

    def write(contents: Contents) -> None:
        for name in differing(read(), contents):
            setattr(cls, name, contents[name]) if name in contents else delattr(cls, name)

    return read, write


def _entry(scope: Contents, name: str) -> tuple[Any, Any]:
    return lambda: {name: scope.get(name)}, scope.update


def _cell(cell: types.CellType) -> tuple[Any, Any]:
    return lambda: {0: cell.cell_contents}, lambda contents: setattr(cell, "cell_contents", contents[0])


def _tensor(tensor: torch.Tensor) -> tuple[Any, Any]:
    """Which memory it stands for, which `.data = ...`, `set_` and `resize_` change."""
    original = tensor.data

    def read() -> Contents:
        return dict(enumerate((compat.storage_id(tensor), tensor.storage_offset(), *tensor.shape, *tensor.stride())))

    return read, lambda _: setattr(tensor, "data", original)


def _array(array: np.ndarray[Any, Any]) -> tuple[Any, Any]:
    def write(contents: Contents) -> None:
        array[...] = np.frombuffer(contents[0], array.dtype).reshape(array.shape)

    return lambda: {0: array.tobytes()}, write


def _generator(generator: Any) -> tuple[Any, Any]:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        get, put = functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
    else:
        joint = "" if hasattr(generator, "getstate") else "_"
        get, put = getattr(generator, f"get{joint}state"), getattr(generator, f"set{joint}state")
    original = get()

    def read() -> Contents:
        parts = compat.pytree.tree_leaves(get())
        return {0: repr([part.tolist() if hasattr(part, "tolist") else part for part in parts])}

    return read, lambda _: put(original)
