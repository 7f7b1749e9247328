"""Stands in for one method of one module, and chooses for each call between a build and the original code."""

import copy
import enum
import functools
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from stretto import compat
from stretto.accelerator import gate, gradients
from stretto.accelerator.builds import Builds
from stretto.accelerator.calls import Call, foreign, positional_names
from stretto.accelerator.decoders import Decoders
from stretto.accelerator.modules import Wrapper
from stretto.accelerator.parts import Build, Part, Refusal
from stretto.errors import summarize
from stretto.program.tree import Tree

if TYPE_CHECKING:
    from stretto.accelerator.state import Acceleration
    from stretto.integrations.transformers.generation import Generation


class Mode(enum.Enum):
    """What the parts do that a thread calls next."""

    ACTIVE = enum.auto()
    RECORDING = enum.auto()
    """They only note their sizes, in case the part around them turns out not to compile."""
    OFF = enum.auto()


class _Thread(threading.local):
    mode = Mode.ACTIVE
    nested = False
    counted = 0
    recorded: set["Entry"] | None = None
    generating: Mapping[Module, "Generation"] = MappingProxyType({})
    """The models whose `generate` this thread is in."""


_thread = _Thread()


def _run(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], mode: Mode = Mode.OFF) -> Any:
    before = _thread.mode, _thread.nested
    _thread.mode, _thread.nested = mode, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.mode, _thread.nested = before


def _is_learning(top: Module) -> bool:
    """A container that was made around a model in eval mode is itself in training mode, to no effect."""
    training = (module for module in top.modules() if module.training)
    return any(weight.requires_grad for module in training for weight in module.parameters(recurse=False))


class Entry(Wrapper):
    def __init__(
        self, state: "Acceleration", part: Part, module: Module, original: Callable[..., Any], inherited: bool
    ) -> None:
        functools.update_wrapper(self, original, updated=())  # Libraries read the signature to choose arguments.
        self.state, self.part, self.module, self.original, self.inherited = state, part, module, original, inherited
        self.__self__ = module
        self.builds: Builds | None = Builds(state.shared, part, module, original)
        state.entries.add(self)

    @functools.cached_property
    def _names(self) -> tuple[list[str], str]:
        return positional_names(self.original)

    def remove(self) -> None:
        """Whoever still holds the entry, or has wrapped it, gets the original code from now on."""
        self.builds = None
        self.state.entries.discard(self)
        for name in [name for name, held in vars(self.module).items() if held is self]:
            if self.inherited and name == self.part.method:
                del vars(self.module)[name]
            else:
                vars(self.module)[name] = self.original

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Some libraries run a copy of the model that they were given, so a copy is accelerated too."""
        module, original = copy.deepcopy(self.module, memo), copy.deepcopy(self.original, memo)
        if id(self) in memo:
            return memo[id(self)]
        return type(self)(self.state, self.part, module, original, self.inherited) if self.builds else original

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds the original method, and loads without Stretto."""
        if isinstance(self.module, torch.fx.GraphModule):  # It is made from its attributes, and writes its `forward`.
            return bool, ()
        if self.inherited:
            return getattr, (self.module, self.part.method)
        return copy.copy, (self.original,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.original(*args, **kwargs)
        part, builds, mode = self.part, self.builds, _thread.mode
        if mode is Mode.OFF or builds is None or part.is_driver or compat.is_intercepted():
            return self.original(*args, **kwargs)
        generation = _thread.generating.get(self.module) if part.method == "forward" else None
        if (
            generation
            and (result := generation.forward(dict(zip(self._names[0], args, strict=False)) | kwargs)) is not None
        ):
            _thread.counted += 1
            return result
        try:
            call = Call(self._names, args, kwargs)
        except Exception as error:
            return self._refused(Refusal(f"its arguments cannot be read ({summarize(error)})"), args, kwargs)
        if mode is Mode.RECORDING or (call.problem and part.method != "forward"):
            if not call.problem:
                part.note(call)
            if _thread.recorded is not None:
                _thread.recorded.add(self)
            return self.original(*args, **kwargs)
        if call.problem:
            return self._refused(Refusal(call.problem), args, kwargs)
        try:
            choice = _run(self._choose, (builds, call, not _thread.nested), {})
        except Exception as error:
            choice = Refusal(summarize(error), descends=False)
        if isinstance(choice, Refusal):
            return self._refused(choice, args, kwargs)
        if isinstance(choice, str):
            return self._learn(builds, call, choice)
        part.count(compiled=1)
        _thread.counted += 1
        return choice[0]

    def _choose(self, builds: Builds, call: Call, outermost: bool) -> tuple[Any] | Refusal | str:
        """The compiled result, or why there can be none, or why there is none yet."""
        if compat.has_global_hooks():
            return Refusal("there is a global hook, which must run", descends=False)
        with_gradients = torch.is_grad_enabled()
        if with_gradients and (
            self.part.differentiated
            or (outermost and any(x.requires_grad for x in call.tensors))
            or (self.module.training and _is_learning(self.module))
        ):
            reason = "gradients are wanted. For inference, call `eval()` and use `torch.no_grad()`"
            return Refusal(reason, descends=False)
        if not isinstance(found := builds.find(call, outermost), Build):
            return found
        if not with_gradients:
            return (found.compiled.forward(*call.args, **call.kwargs),)
        return self._with_gradients(found, builds, call)

    def _with_gradients(self, build: Build, builds: Builds, call: Call) -> tuple[Any] | Refusal:
        def run_for_backward(*how: Any) -> Any:
            self.part.differentiated = True
            return _run(*how)

        wanted = (*(x.requires_grad for x in call.tensors), *builds.current().wanted_gradients())
        if any(wanted) and wanted not in build.gradients:
            with gate.running():
                build.gradients[wanted] = gradients.differentiable(_run, self.module, self.original, call)
        if (flags := build.gradients.get(wanted, [])) is None:
            return Refusal("it changes its arguments while gradients are on. Use `torch.no_grad()`", descends=False)
        with torch.no_grad():
            result = build.compiled.forward(*call.args, **call.kwargs)
        if any(flags):
            result = gradients.attached(result, flags, run_for_backward, self.module, self.original, call)
        return (result,)

    def _refused(self, refusal: Refusal, args: Any, kwargs: dict[str, Any]) -> Any:
        """It counts as an eager call unless parts inside it were counted, or it is such a part itself."""
        self.part.reason, before, outermost = refusal.reason, _thread.counted, not _thread.nested
        with gate.running():
            result = _run(self.original, args, kwargs, Mode.ACTIVE if refusal.descends else Mode.OFF)
        if outermost and _thread.counted == before:
            self.part.count(eager=1)
        return result

    def _learn(self, builds: Builds, call: Call, reason: str) -> Any:
        part, outer, recorded = self.part, _thread.recorded, set[Entry]()
        _thread.recorded = recorded
        try:
            with gate.running():
                before = builds.watch
                result = _run(self.original, *call.given, Mode.RECORDING)
                builds.ran_original(call, before)
        finally:
            _thread.recorded = outer
        part.reason = reason
        if part.method != "forward" and self._only_drives(recorded, result):
            part.is_driver, part.reason = True, ""
        if recorded or not part.is_driver:
            part.count(eager=1)
            _thread.counted += 1
        return result

    def _only_drives(self, recorded: set["Entry"], result: Any) -> bool:
        leaves: list[Any] = []
        try:
            Tree.of(result, leaves)
        except Exception:
            return True
        if foreign(leaves) or not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return True
        modules = {entry.module for entry in recorded if entry.part.method == "forward"}
        return not modules or self.module in modules


class GenerateEntry(Entry):
    """For transformers' `generate`. It stays Python, and a decoder serves the calls of `forward` that it can."""

    @functools.cached_property
    def decoders(self) -> Decoders:
        assert self.builds
        return Decoders(self.state.shared, self.part, self.module, self.builds.current)

    def remove(self) -> None:
        super().remove()
        vars(self).pop("decoders", None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_active = self.builds and _thread.mode is Mode.ACTIVE and self.module not in _thread.generating
        if torch.compiler.is_dynamo_compiling() or not is_active or compat.is_intercepted():
            return self.original(*args, **kwargs)
        from stretto.integrations.transformers.generation import Generation  # noqa: PLC0415 (transformers is optional)

        outer, generation = _thread.generating, Generation(self.module, self.decoders.find)
        _thread.generating = {**outer, self.module: generation}
        try:
            return self.original(*args, **generation.arguments(self.original, args, kwargs))
        finally:
            _thread.generating = outer
            generation.end()
            self.part.count(compiled=generation.steps)
            self.part.reason = generation.reason
            _thread.counted += generation.steps
