"""Traces a model around submodules that do not export. Each call of one becomes an op that runs its Python.

Only running such a submodule tells what it returns. So the model is run on a few calls, and each size of a result is
taken to be a size of an argument, a constant, or up to the data. Every later call is held to that.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stretto import compat
from stretto.errors import StrettoError, summarize
from stretto.frontends.torch.capture import Capture
from stretto.frontends.torch.check.runs import isolated
from stretto.frontends.torch.check.sandbox import Inconclusive, Sandbox
from stretto.frontends.torch.domain import Domain
from stretto.frontends.torch.samples import sample
from stretto.frontends.torch.snapshot import Snapshot
from stretto.frontends.torch.source import PLAIN, Source
from stretto.graph.aten import AtenGraph
from stretto.program.tree import Tree
from stretto.targets.pytorch.submodule import SUBMODULE, Handle

MAX_OPS = 1_000_000
_NUMBER = object()


@dataclass(frozen=True)
class _Form:
    """All about a nested value but its sizes, its elements and, in arguments, its integers."""

    tree: Tree
    leaves: tuple[Any, ...]


@dataclass(frozen=True)
class _Kind:
    dtype: torch.dtype
    rank: int
    device: torch.device


def _split(value: Any, numbers_vary: bool) -> tuple[_Form, list[Tensor], list[Any]]:
    leaves: list[Any] = []
    tree, tensors, numbers, kinds = Tree.of(value, leaves), [], [], list[Any]()
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            kinds.append(_Kind(leaf.dtype, leaf.ndim, leaf.device))
        elif numbers_vary and type(leaf) in (int, torch.SymInt):
            numbers.append(leaf)
            kinds.append(_NUMBER)
        else:
            kinds.append(leaf if isinstance(leaf, PLAIN) else type(leaf))
    return _Form(tree, tuple(kinds)), tensors, numbers


def _joined(form: _Form, tensors: list[Tensor], numbers: list[Any]) -> Any:
    pending, counts = iter(tensors), iter(numbers)
    leaves = (next(pending) if isinstance(x, _Kind) else next(counts) if x is _NUMBER else x for x in form.leaves)
    return form.tree.build(leaves)


def _sizes(tensors: list[Tensor], numbers: Any = ()) -> list[Any]:
    return [*(size for tensor in tensors for size in tensor.shape), *numbers]


def _kinds(form: _Form) -> list[_Kind]:
    return [leaf for leaf in form.leaves if isinstance(leaf, _Kind)]


@dataclass(eq=False)
class _Callee:
    """A submodule, as called with one form of arguments."""

    name: str
    module: nn.Module
    takes: _Form
    gives: _Form
    seen: list[tuple[list[int], list[int]]] = field(default_factory=list)
    """The sizes that went into each trial call, and those that came out."""

    def _expected(self, given: list[Any]) -> Iterator[Any]:
        """Each size of the results, or None if the data decides it."""
        inputs, outputs = (list(zip(*side, strict=True)) for side in zip(*self.seen, strict=True))
        for values in outputs:
            same = [size for size, own in zip(given, inputs, strict=True) if own == values]
            yield values[0] if len(set(values)) == 1 else next(iter(same), None)

    def shapes(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        expected, on_meta = self._expected(_sizes(tensors, numbers)), tensors[0].is_meta
        sizes = iter([torch.library.get_ctx().new_dynamic_size() if size is None else size for size in expected])
        return [
            torch.empty(
                [next(sizes) for _ in range(kind.rank)], dtype=kind.dtype, device="meta" if on_meta else kind.device
            )
            for kind in _kinds(self.gives)
        ]

    def run(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad():
            own = [x.to(kind.device, copy=True) for x, kind in zip(tensors, _kinds(self.takes), strict=True)]
            args, kwargs = _joined(self.takes, own, numbers)
            with _unchanged(self.name, own):
                form, results, _ = _split(self.module.forward(*args, **kwargs), numbers_vary=False)
        expected = list(self._expected(_sizes(tensors, numbers)))
        if form != self.gives or any(a not in (None, b) for a, b in zip(expected, _sizes(results), strict=True)):
            raise StrettoError(
                f"Submodule '{self.name}' returns {[list(x.shape) for x in results]} for this call, in sizes or in a "
                "form that its trial calls did not show. Make it a `torch.library` op, which declares its shapes."
            )
        return [x.to(tensors[0].device, copy=True, memory_format=torch.contiguous_format) for x in results]


@contextmanager
def _unchanged(name: str, tensors: list[Tensor]) -> Iterator[None]:
    before = list(map(compat.count_writes, tensors))
    yield
    if before != list(map(compat.count_writes, tensors)):
        raise _refusal(name, "writes to an argument or a buffer")


def _refusal(name: str, reason: str) -> StrettoError:
    return StrettoError(
        f"The model does not export, and submodule '{name}' cannot be left to Python, as it {reason}. "
        "Compile the parts around it."
    )


def outermost(model: nn.Module, names: tuple[str, ...]) -> dict[str, nn.Module]:
    """The submodules among `names`, but not those inside another."""
    named = {name: module for name, module in model.named_modules() if name and name in names}
    return {name: module for name, module in named.items() if not any(name.startswith(f"{n}.") for n in named)}


@contextmanager
def _diverted(modules: dict[str, nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """In this thread, each one's `forward` becomes `call(name, forward, args, kwargs)`."""
    thread = threading.get_ident()

    def forward(name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(name, original, args, kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    with ExitStack() as scopes:
        for name, module in modules.items():
            held = vars(module)
            undo = partial(held.update, forward=held["forward"]) if "forward" in held else partial(held.pop, "forward")
            scopes.callback(undo)
            held["forward"] = partial(forward, name, module.forward)
        yield


def _trial_calls(source: Source) -> Iterator[list[Any]]:
    """Sizes that differ from each other, and values of several scales, so that what follows which can be told."""
    usual = {symbol.name: symbol.tuned for symbol in source.symbols}
    points = [usual]
    if source.symbols:
        domain = Domain(source.symbols, usual)
        for step in (1, 2):
            wish = {s.name: max(s.low, 1) + step * (index + 1) for index, s in enumerate(source.symbols)}
            points.append(domain.nearest(domain.where(True), wish))
        points.append({symbol.name: min(max(symbol.low, 1), symbol.high) for symbol in source.symbols})
    if source.example:
        yield [x.to(source.device, copy=True) if isinstance(x, Tensor) else x for x in source.example]
    for seed, (point, shift) in enumerate([*((point, 0) for point in points), (points[-1], 2), (points[-1], -2)]):
        leaves = [x.to(source.device) if isinstance(x, Tensor) else x for x in sample(source.signature, point, seed)]
        yield [x + shift if isinstance(x, Tensor) and x.is_floating_point() else x for x in leaves]


def _observed(source: Source, modules: dict[str, nn.Module]) -> list[_Callee]:
    callees: list[_Callee] = []
    try:
        copies = copy.deepcopy(modules)
    except Exception as error:
        raise _refusal(next(iter(modules)), f"cannot be copied ({summarize(error)})") from error

    def watch(name: str, forward: Any, args: Any, kwargs: Any) -> Any:
        module, (takes, tensors, numbers) = modules[name], _split((args, kwargs), numbers_vary=True)
        given, state = _sizes(tensors, numbers), Snapshot(module)
        with _unchanged(name, [*tensors, *module.parameters(), *module.buffers()]):
            result = forward(*args, **kwargs)
        gives, results, _ = _split(result, numbers_vary=False)
        if changed := [place.name for place in state.changed() if "random" not in place.name]:
            raise _refusal(name, f"keeps state, in {changed[0].removesuffix('.{}')}")
        if not tensors or not results or any(isinstance(leaf, type) for leaf in (*takes.leaves, *gives.leaves)):
            raise _refusal(name, "does not take and return tensors, with only plain values beside them")
        if (callee := _find(callees, name, takes)) is None:
            callees.append(callee := _Callee(name, copies[name], takes, gives))
        if gives != callee.gives:
            raise _refusal(name, "returns other ranks, dtypes or Python values from one call to the next")
        callee.seen.append((given, _sizes(results)))
        return result

    with isolated(source.device), _diverted(modules, watch):
        for leaves in _trial_calls(source):
            snapshot, sandbox = Snapshot(source.module), Sandbox(MAX_OPS)
            try:
                with suppress(Inconclusive), sandbox:
                    source.call(leaves)
            except StrettoError:
                raise
            except Exception:  # Made-up inputs may not suit the model.
                continue
            finally:
                sandbox.undo_writes()
                snapshot.restore()
    return callees


def _find(callees: list[_Callee], name: str, takes: _Form) -> _Callee | None:
    return next((callee for callee in callees if callee.name == name and callee.takes == takes), None)


def captured_around(source: Source, modules: dict[str, nn.Module], capture: Callable[[Source], Capture]) -> Capture:
    callees = _observed(source, modules)
    handles = {callee: Handle.of(callee) for callee in callees}

    def record(name: str, forward: Any, args: Any, kwargs: Any) -> Any:
        takes, tensors, numbers = _split((args, kwargs), numbers_vary=True)
        if (callee := _find(callees, name, takes)) is None:
            return forward(*args, **kwargs)  # It may export, and if not, the error says why.
        return _joined(callee.gives, SUBMODULE(int(handles[callee]), tensors, numbers), [])

    with _diverted(modules, record):
        captured = capture(source)
    by_number = {int(handle): handle for handle in handles.values()}

    def holding(graph: AtenGraph) -> AtenGraph:
        nodes = (replace(n, args=(by_number[n.args[0]], *n.args[1:])) if n.op is SUBMODULE else n for n in graph.nodes)
        return replace(graph, nodes=tuple(nodes))

    return replace(captured, paths=[replace(path, graph=path.graph.transformed(holding)) for path in captured.paths])
