"""Traces each launch of a model's own Triton kernel as one op. Tracing would not see it, as it is no PyTorch call."""

import inspect
import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch.launches.writes import written_parameters
from stretto.frontends.torch.lines import users_line
from stretto.graph.aten import leaves, map_leaves
from stretto.targets.pytorch.launch import LAUNCH, Given, Launch, Operand, number_of, wrappers_of

aten = torch.ops.aten
_KINDS = {"jit": ["JITFunction"], "autotuner": ["Autotuner", "Heuristics"], "interpreter": ["InterpretedFunction"]}
"""The classes of kernels, by their modules in `triton.runtime`."""
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


@contextmanager
def launches_as_ops() -> Iterator[None]:
    """Within this thread."""
    thread = threading.get_ident()

    def diverted(original: Any) -> Any:
        def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and not warmup:
                tensors = _tensors([args, *kwargs.values()])
                if not any(map(compat.traced_node, tensors)) and any(x.is_meta or compat.is_traced(x) for x in tensors):
                    return None  # An op is working out its shapes.
                if tensors and compat.is_intercepted():
                    return _launch(kernel, grid, args, kwargs)
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        return run

    with ExitStack() as scopes:
        scopes.enter_context(compat.unwrapped_triton())
        for name, kinds in _KINDS.items():
            module = sys.modules.get(f"triton.runtime.{name}")
            for cls in (getattr(module, kind) for kind in kinds if module):
                scopes.enter_context(compat.replaced(cls, "run", diverted(cls.run)))
        yield


def launch_from_dynamo(*, grid: list[Any], tma_descriptor_metadata: Any, kwargs: dict[str, Any], **places: int) -> None:
    """Stands in for the op by which a graph of Dynamo's launches a kernel. It has a grid for each autotuning config."""
    kernel, constants = compat.dynamo_kernel(**places)
    if tma_descriptor_metadata:
        raise _refusal("a tensor descriptor")

    def chosen(meta: dict[str, Any]) -> Any:
        return next(g for g, config in zip(grid, kernel.configs, strict=True) if config.kwargs.items() <= meta.items())

    named = kwargs | constants
    args = [named.pop(name) for name in itertools.takewhile(named.__contains__, kernel.arg_names)]
    _launch(kernel, chosen if len(grid) > 1 else grid[0], tuple(args), named)


def _refusal(what: str) -> StrettoError:
    return StrettoError(
        f"The model gives a Triton kernel {what} ({users_line(sys._getframe())}). "
        "Launch that kernel in a `torch.library.custom_op`."
    )


def _tensors(value: Any) -> list[Tensor]:
    return list({id(x): x for x in leaves(value) if isinstance(x, Tensor)}.values())


class _Meta(dict[str, Any]):
    """What a grid's function is given. A heuristic runs only if that asks for it, since it may branch on a size."""

    def __init__(self, values: dict[str, Any], heuristics: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in values.items() if name not in heuristics})
        self._values, self._heuristics = values, heuristics

    def __missing__(self, name: str) -> Any:
        others = dict(self._heuristics)
        return others.pop(name)(_Meta(self._values, others))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self or name in self._heuristics else default


def _grids(kernel: Any, grid: Any, named: dict[str, Any]) -> tuple[tuple[str, ...], list[Any], list[Any]]:
    """The parameters that autotuning sets, their values in each of its configs, and the grid for each."""
    if not callable(grid):
        return (), [()], [grid]
    *wrappers, inner = wrappers_of(kernel)
    heuristics = {name: rule for wrapper in wrappers for name, rule in getattr(wrapper, "values", {}).items()}
    parameters = inspect.signature(inner.fn).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    choices = itertools.product(*(wrapper.configs for wrapper in wrappers if hasattr(wrapper, "configs")))
    configs = [{name: value for config in choice for name, value in config.all_kwargs().items()} for choice in choices]
    tuned = tuple(name for name in inner.arg_names if any(name in config for config in configs))
    metas = [_Meta(defaults | named | config, heuristics) for config in configs]
    return tuned, [tuple(meta.get(name) for name in tuned) for meta in metas], [grid(meta) for meta in metas]


def _is_unset(x: Tensor) -> bool:
    """Whether the trace has only just made it, with no values."""
    node = compat.traced_node(x)
    is_new = node is not None and getattr(node.target, "overloadpacket", None) in _UNSET
    return is_new and not any(isinstance(leaf, Tensor) for user in node.users for leaf in leaves(user.meta.get("val")))


def _launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    inner = wrappers_of(kernel)[-1]
    named = dict(zip(inner.arg_names, args, strict=False)) | kwargs
    tensors = _tensors(list(named.values()))
    places = {id(x): index for index, x in enumerate(tensors)}
    written = {id(x) for x in _tensors([named.get(name) for name in written_parameters(inner.fn)])}
    operands, numbers = [], list[Any]()
    with compat.untraced():
        memories = [compat.storage_id(x) for x in tensors]
        changed = {memory for x, memory in zip(tensors, memories, strict=True) if id(x) in written}
        for index, (x, memory) in enumerate(zip(tensors, memories, strict=True)):
            is_shared = memory in changed and memories.count(memory) > 1
            operands.append(Operand(x.dtype, x.ndim, id(x) in written, memories.index(memory) if is_shared else index))
            numbers += [*x.shape, *x.stride(), x.storage_offset() if is_shared else 0]
    tuned, settings, grids = _grids(kernel, grid, named)
    numbers += [size for sizes in grids for size in (*sizes, 1, 1)[:3]]

    def hollow(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Given(places[id(leaf)])
        if isinstance(leaf, bool | torch.SymBool):
            return bool(leaf)
        if isinstance(leaf, int | float | torch.SymInt | torch.SymFloat):
            numbers.append(leaf)
            return Given()
        if isinstance(getattr(leaf, "base", None), Tensor):
            raise _refusal(f"a {type(leaf).__name__}")
        return leaf

    args, values = map_leaves(hollow, (args, list(kwargs.values())))
    launch = Launch(kernel, args, dict(zip(kwargs, values, strict=True)), tuple(operands), tuned, tuple(settings))
    given = [None if _is_unset(x) else x for x in tensors]
    results = LAUNCH(number_of(launch), given if any(x is not None for x in given) else tensors, numbers)
    for x, result in zip((x for x in tensors if id(x) in written), results, strict=True):
        x.copy_(result)
