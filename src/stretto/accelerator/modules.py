"""Finds the modules that an object holds and the methods to cover, and makes copies of modules to work on."""

import functools
import inspect
import itertools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from stretto.compiled import CompiledModule

MAX_DEPTH = 3
"""How many plain objects and containers may lie between one module and the next."""
MAX_ITEMS = 256
"""A longer container is data, such as a vocabulary, and is not searched."""
REGISTERS = ("_modules", "_parameters", "_buffers")
BOOKKEEPING = frozenset(vars(Module())) - {"training"}

Method = Callable[..., Any]


class Wrapper:
    """What stands in a module's attributes in place of one of its methods."""

    original: Method
    inherited: bool
    """Whether the original is the class's own, and no attribute of the module."""


def is_open(value: Any) -> bool:
    """Whether it is an object of the application's, whose attributes may matter. A logger or a lock is not."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    sealed = library in sys.stdlib_module_names or library == "stretto" or issubclass(kind, type | torch.Tensor)
    return kind is types.SimpleNamespace or (not sealed and bool(kind.__dictoffset__ or _slots(kind)))


def _slots(kind: type) -> list[str]:
    return [n for base in kind.__mro__ for n, v in vars(base).items() if isinstance(v, types.MemberDescriptorType)]


def joined(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def _held(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    if isinstance(value, dict | list | tuple) and len(value) <= MAX_ITEMS:
        found |= dict.items(value) if isinstance(value, dict) else enumerate(value)
    if is_open(value):
        found |= {name: getattr(value, name, None) for name in _slots(type(value))} | getattr(value, "__dict__", {})
    return found


def roots_of(thing: Any) -> dict[str, Module]:
    """The modules in `thing` that are no submodule of another, by the path that leads to each."""
    found: dict[str, Module] = {}
    seen: dict[int, Any] = {}
    pending = deque([("", thing, 0)])
    while pending:
        path, value, depth = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Module):
            found[path] = value
            for name, module in value.named_modules(prefix=path):
                seen[id(module)] = module
                pending += [(joined(name, k), v, 1) for k, v in vars(module).items() if k not in BOOKKEEPING]
        elif depth <= MAX_DEPTH:
            pending += [(joined(path, key), held, depth + 1) for key, held in _held(value).items()]
    inner = {id(module) for root in found.values() for module in root.modules() if module is not root}
    roots = {path: root for path, root in found.items() if id(root) not in inner}
    return {path: root for path, root in roots.items() if not path or _has_weights(root)} or roots


def _has_weights(module: Module) -> bool:
    """One that has none, such as an activation, is too small to be a part beside those that do."""
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


def methods_of(root: Module) -> list[str]:
    """The public methods that were written along with `forward`. Those of base classes load, save and drive it."""
    classes = [kind for kind in type(root).__mro__ if kind.__module__.partition(".")[0] not in ("torch", "builtins")]
    last = max((index for index, kind in enumerate(classes) if "forward" in vars(kind)), default=len(classes))
    names = {name for kind in classes[: last + 1] for name in vars(kind) if name[0] != "_"} - set(dir(Module))
    return sorted(name for name in names if inspect.isfunction(inspect.getattr_static(type(root), name)))


def generates(module: Module) -> bool:
    """Whether it has transformers' `generate`. A program that has not imported that has no such model."""
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and isinstance(module, generation.GenerationMixin)


def entry_points(path: str, module: Module, is_root: bool) -> Iterator[tuple[str, Module, str]]:
    """The path, module and name of each method that could be a part."""
    if isinstance(module, torch.jit.ScriptModule | torch.nn.DataParallel | CompiledModule):
        return
    if type(module).forward is not Module.forward or "forward" in vars(module):
        yield path, module, "forward"
    methods = [*(methods_of(module) if is_root else ()), *["generate"] * generates(module)]
    yield from ((path, module, name) for name in dict.fromkeys(methods))
    for name, child in module.named_children():
        yield from entry_points(joined(path, name), child, False) if _has_weights(child) else ()


def twin(module: Module, method: Method, tensor: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Module:
    """A copy whose call is its `method`, and which shares the weights unless `tensor` replaces them.

    A trace puts fake tensors into the module that it is given, and other threads may be using the real one.
    """
    made: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) not in made:
            made[id(value)] = copy(value)
        return made[id(value)]

    def copy(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Module) and not isinstance(value, torch.jit.ScriptModule):
            new = made[id(value)] = object.__new__(kind)
            for name, held in list(vars(value).items()):
                if not (isinstance(held, Wrapper) and held.inherited and held.original == _bound(value, name)):
                    vars(new)[name] = copied(held)
            return new
        if kind in (dict, OrderedDict):
            new = made[id(value)] = kind()
            new.update((key, copied(held)) for key, held in list(value.items()))
            return new
        if kind in (list, tuple, set):
            return kind(map(copied, value))
        if kind is types.MethodType:
            return types.MethodType(value.__func__, copied(value.__self__))
        if kind is functools.partial:
            new = functools.partial(copied(value.func), *copied(value.args), **copied(value.keywords))
            vars(new).update(vars(value))
            return new
        if isinstance(value, Wrapper):
            return copied(value.original)
        return tensor(value) if isinstance(value, torch.Tensor) else value

    new: Module = copied(module)
    # The module's own hooks run around the part, and not in it.
    vars(new).update({name: held for name, held in vars(Module()).items() if "hook" in name})
    if new.forward != copied(method):
        vars(new)["forward"] = copied(method)
    return new


def _bound(module: Module, name: str) -> Any:
    function = getattr(type(module), name, None)
    return types.MethodType(function, module) if inspect.isfunction(function) else None
