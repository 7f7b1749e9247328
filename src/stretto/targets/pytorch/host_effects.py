"""Reads the Python of a user's op, to tell whether it depends on its arguments alone and changes nothing on the host.

A CUDA graph replays an op's kernels and not its Python. So this is an allow-list: what it does not know may be a
counter, a cache or a setting, and keeps the op out of graphs.
"""

import builtins
import dis
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from stretto import compat
from stretto.targets.pytorch.launch import wrappers_of

_LIBRARIES = ("torch", "triton", "math", "operator", "_operator", "itertools", "functools", "typing")
_BUILTINS = frozenset(
    "abs all any bool dict divmod enumerate filter float int isinstance len list map max min pow range repr reversed "  # noqa: SIM905
    "round set slice sorted str sum tuple type zip".split()
)
_HOST_CALLS = frozenset(
    "item tolist numpy cpu synchronize query Event Stream stream set_stream save load from_file distributed profiler "  # noqa: SIM905
    "seed manual_seed manual_seed_all initial_seed get_rng_state set_rng_state memory_allocated mem_get_info".split()
)
"""Attributes of PyTorch and of tensors that wait for the GPU, or that read or change something besides tensors."""
_CHANGING = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VALUES = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_MISSING = object()


def _is_value(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_value, value))
    return isinstance(value, _VALUES) or type(value).__module__ == "triton.language.core"


def _library_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (name or "").partition(".")[0]


def _outer_reads(code: CodeType, outer: dict[str, Any], scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The names and values that `code` takes from outside itself. `_MISSING` stands for what is not allowed."""
    pending: tuple[str, Any] | None = None
    for step in (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"):
        name, reads_attribute = step.argval, step.opname in _ATTRIBUTES
        if step.opname in _CHANGING or (reads_attribute and name in _HOST_CALLS):
            yield name, _MISSING
        if pending and reads_attribute and _library_of(pending[1]) not in _LIBRARIES and not _is_value(pending[1]):
            pending = name, getattr(pending[1], name, _MISSING) if isinstance(pending[1], ModuleType) else _MISSING
            continue
        if pending:
            yield pending
        pending = None
        if step.opname == "LOAD_GLOBAL":
            pending = name, scope.get(name, getattr(builtins, name, _MISSING))
        elif step.opname.endswith("_DEREF") and name in outer:
            pending = name, outer[name] if step.opname == "LOAD_DEREF" else _MISSING
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _outer_reads(inner, {name: outer[name] for name in inner.co_freevars if name in outer}, scope)


def _hooks(kernel: Any) -> Iterator[Any]:
    """The Python that Triton runs at each launch."""
    for wrapper in wrappers_of(kernel):
        yield from getattr(wrapper, "pre_run_hooks", ())
        yield from getattr(wrapper, "values", {}).values()
        yield from (config.pre_hook for config in getattr(wrapper, "configs", ()) if config.pre_hook)


def _is_plain_function(function: FunctionType, seen: set[int]) -> bool:
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that is not set yet.
        return False
    outer = dict(zip(function.__code__.co_freevars, cells, strict=True))
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return all(_is_value(value) or is_plain(value, seen) for value in defaults) and all(
        name.isupper() if _is_value(value) else is_plain(value, seen)  # Any other name may be given a new value.
        for name, value in _outer_reads(function.__code__, outer, function.__globals__)
    )


def is_plain(value: Any, seen: set[int] | None = None) -> bool:
    """Whether a function, or whatever one refers to, is known to have no state and no effect on the host.

    PyTorch's ops pass here. What they do is seen when they run.
    """
    seen = set() if seen is None else seen
    if id(value) in seen or compat.overload_of(value):
        return True
    jit = sys.modules.get("triton.runtime.jit")
    if jit and isinstance(value, jit.KernelInterface):
        seen.add(id(value))
        return all(is_plain(hook, seen) for hook in _hooks(value))
    if (library := _library_of(value)) == "builtins":
        return value.__name__ in _BUILTINS or (isinstance(value, type) and issubclass(value, Exception))
    if library in _LIBRARIES:
        is_code = inspect.isroutine(value) or isinstance(value, ModuleType | type) or library == "triton"
        is_free = not inspect.ismethod(value) and getattr(value, "__name__", "").rpartition(".")[2] not in _HOST_CALLS
        return (is_code and is_free) or isinstance(value, compat.OpOverload | compat.OpOverloadPacket)
    seen.add(id(value))
    return isinstance(value, FunctionType) and _is_plain_function(value, seen)
