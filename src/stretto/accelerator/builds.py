"""The builds of one module's method: finds the one for a call, drops those that are stale, and makes new ones."""

import enum
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from stretto.accelerator import building, gate, ranges
from stretto.accelerator.building import Fails, NoFaster, Trial
from stretto.accelerator.calls import Call
from stretto.accelerator.modules import Method
from stretto.accelerator.options import Choices
from stretto.accelerator.parts import MAX_FORMS, Build, Part, Refusal
from stretto.accelerator.saving import SavedBuild, SavedDecoder
from stretto.accelerator.watch import Facts, Watch, differing
from stretto.errors import StrettoError, StrettoWarning, summarize
from stretto.frontends.torch.trace import ExportError
from stretto.graph.sizes import Shape
from stretto.program.signature import Input, Signature

MAX_FIXED = 4
"""How many sizes get a build each, in a part that does not compile for a range."""


class Phase(enum.Enum):
    WATCHING_SAMPLE = enum.auto()
    COMPILING_SAMPLE = enum.auto()
    SAMPLED = enum.auto()
    UNSAMPLED = enum.auto()


@dataclass
class Shared:
    """What all the parts of one application have in common."""

    choices: Choices
    cover: Callable[[str, Module], None]
    """Gives entries to the submodules that a module has gained."""
    phase: Phase = Phase.UNSAMPLED
    saved: list[SavedBuild] = field(default_factory=list)
    decoders: list[SavedDecoder] = field(default_factory=list)
    """The latest trace of each form of each `generate`, from the file or from this process."""
    live: weakref.WeakKeyDictionary[Build, Part] = field(default_factory=weakref.WeakKeyDictionary)


class Builds:
    def __init__(self, shared: Shared, part: Part, module: Module, method: Method) -> None:
        self._shared, self._part, self._module, self._method = shared, part, module, method
        self.watch: Watch | None = None
        self.by_form: dict[Any, list[Build]] = {}
        self._facts: Facts = {}
        """What the builds were made from."""
        self._valid_for: Watch | None = None
        self._stale: set[str] = set()
        """The forms whose builds were dropped. Their ranges are known, so they need no more learning."""
        self._copy_failed: tuple[weakref.ref[Call], str] | None = None
        self._fitting: dict[Any, Build] = {}
        self._lock = threading.RLock()

    def current(self) -> Watch:
        if (watch := self.watch) is None or watch.moved():
            with self._lock:
                self._shared.cover(self._part.path, self._module)
                watch = self.watch = Watch(self._module)
        return watch

    def ran_original(self, call: Call, before: Watch | None) -> None:
        """Learn from a call that worked. What it did to plain attributes is no change of the user's."""
        self._part.note(call)
        with self._lock, suppress(Exception):
            if self._copy_failed and self._copy_failed[0]() is call:
                self._part.refusals[repr(call.form)] = Refusal(self._copy_failed[1])
                self._stale.discard(repr(call.form))
            if before is None or before is not self.watch or (after := self.current()) is before:
                return
            replaced = after.replaced_since(before)
            self._part.volatile |= replaced
            if self.by_form and self._valid_for is before and differing(after.facts, self._facts) <= replaced:
                self._facts, self._valid_for = after.facts, after

    def find(self, call: Call, outermost: bool) -> Build | Refusal | str:
        """A build that takes the call, or why there can be none, or why there is none yet."""
        if not self.by_form and self._part.refusals and (refusal := self._refusal(call)):
            return refusal
        watch = self.current()
        if watch.training or watch.hooked or watch.unloaded:
            reason = watch.training or watch.unloaded or watch.hooked
            return Refusal(reason, descends=not watch.training and not watch.unloaded)
        if watch is not self._valid_for:
            self._drop_stale(watch)
        if build := self._taking(call):
            return build
        if not isinstance(wanted := self._wanted(call, watch, outermost), Mapping):
            return wanted
        with gate.compiling():
            if watch is not self.watch or watch.moved():
                return "another thread changed it"
            return self._taking(call) or self._refusal(call) or self._build(call, watch, wanted)

    def _is_saved(self, form: str) -> bool:
        return any(saved.is_for(self._part, form) for saved in self._shared.saved)

    def _refusal(self, call: Call) -> Refusal | None:
        """One may be of a wider range only, and then does not hold for the builds that there were."""
        form = repr(call.form)
        return None if form in self._stale or self._is_saved(form) else self._part.refusals.get(form)

    def _drop_stale(self, watch: Watch) -> None:
        with self._lock:
            if self.by_form and watch.facts != self._facts:
                self._stale |= {build.form for builds in self.by_form.values() for build in builds}
                self.by_form, self._fitting = {}, {}
            self._valid_for = watch

    def _taking(self, call: Call) -> Build | None:
        key, fitting = (call.form, call.device, call.sizes), self._fitting
        if key not in fitting:
            if not (build := next((b for b in self.by_form.get(key[:2], ()) if b.takes(call)), None)):
                return None
            if len(fitting) > 4096:
                self._fitting = {}
            fitting[key] = build
        return fitting[key]

    def _keep(self, call: Call, watch: Watch, build: Build, alone: bool) -> Build:
        with self._lock:
            key = call.form, call.device
            if watch is self._valid_for:
                self.by_form = self.by_form | {key: [build, *([] if alone else self.by_form.get(key, []))]}
                self._facts, self._fitting = watch.facts, {}
            self._shared.live[build] = self._part
            self._stale.discard(build.form)
            self._part.reason = ""
        return build

    def _wanted(self, call: Call, watch: Watch, outermost: bool) -> Mapping[int, Shape] | Refusal | str:
        """If it is time to build, the ranges that the user gave."""
        part, shared, form = self._part, self._shared, repr(call.form)
        if refusal := self._refusal(call):
            return refusal
        if shared.choices.selected("in_pytorch", part.path) == [""]:
            return Refusal("`in_pytorch` names it", descends=False)
        try:
            declared = shared.choices.declared(part.name, call, outermost)
            inputs = tuple(Input(call.names[i], call.leaves[i].dtype, shape) for i, shape in declared.items())
            Signature((), {}, {}, inputs).bind([call.leaves[index] for index in declared])
        except StrettoError as error:
            return Refusal(f"a call is outside `shapes`: {first_sentence(error)}", descends=False)
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            return Refusal("a CUDA graph was being captured", descends=False)
        if shared.phase is Phase.WATCHING_SAMPLE and not shared.saved:
            return "it is learning its ranges"
        if self._is_saved(form) or self._from_copy(call, watch):
            return declared
        if part.has_too_many_forms:
            return Refusal(f"its plain arguments take more than {MAX_FORMS} combinations of values")
        if not self._is_due(form, bool(declared)):
            return "a call was outside its ranges" if self.by_form else "it is learning its ranges"
        return declared

    def _is_due(self, form: str, declared: bool) -> bool:
        phase = self._shared.phase
        if phase in (Phase.WATCHING_SAMPLE, Phase.COMPILING_SAMPLE):
            return phase is Phase.COMPILING_SAMPLE
        at_once = form in self._stale or (declared and not self.by_form and self._part.method == "forward")
        return self._part.is_due(form, at_once, phase is Phase.SAMPLED)

    def _differences(self, facts: Facts, watch: Watch) -> set[str]:
        return differing(facts, watch.facts) - self._part.volatile

    def _from_copy(self, call: Call, watch: Watch) -> Build | None:
        """A build that a deep copy of the module has, and that is right for this one too."""
        for build, part in list(self._shared.live.items()):
            fits = part is self._part and build.form == repr(call.form) and build.device == call.device
            if fits and build.takes(call) and not self._differences(build.facts, watch):
                return build
        return None

    def _from_file(self, call: Call, watch: Watch) -> Build | None:
        part, form = self._part, repr(call.form)
        candidates = [saved for saved in self._shared.saved if saved.is_for(part, form)]
        fitting = [saved for saved in candidates if not self._differences(saved.facts, watch)]
        self._shared.saved = [saved for saved in self._shared.saved if saved not in candidates]
        if candidates and not fitting:
            differs = min(self._differences(candidates[0].facts, watch)) or "the class's code"
            _warn(f"'{part.name}' was saved for other weights or settings ({differs} differs). It is built anew.")
            self._stale.add(form)
        for saved in fitting:
            try:
                compiled = saved.load(call.device, self._shared.choices.for_loading)
            except StrettoError as error:
                _warn(f"'{part.name}' is built anew. {error}")
                self._stale.add(form)
                continue
            if not saved.timed and Build(compiled, form, call.device, watch.facts, False).takes(call):
                Trial(self._module, self._method, watch, call).check_speed(compiled)
            timed = saved.timed or building.compares_speed()
            self._keep(call, watch, Build(compiled, form, call.device, watch.facts, timed), alone=False)
        return self._taking(call)

    def _build(self, call: Call, watch: Watch, declared: Mapping[int, Shape]) -> Build | Refusal | str:
        part, form = self._part, repr(call.form)
        try:
            if build := self._from_copy(call, watch):
                return self._keep(call, watch, build, alone=False)
            if build := self._from_file(call, watch):
                return build
            if not self._is_due(form, bool(declared)):
                return "a call was outside its ranges"
            return self._compile(call, watch, declared)
        except Fails as error:  # If the original fails too, the call is at fault and not the part.
            self._copy_failed = weakref.ref(call), str(error)
            return str(error)
        except Exception as error:
            self._stale.discard(form)
            part.refusals[form] = Refusal(first_sentence(error), descends=not isinstance(error, NoFaster))
            return part.refusals[form]

    def _compile(self, call: Call, watch: Watch, declared: Mapping[int, Shape]) -> Build:
        """For ranges with room if it can, or else for just those that were seen, or else for this call's sizes."""
        part, form = self._part, repr(call.form)
        trial, facts = Trial(self._module, self._method, watch, call), watch.facts
        part.volatile |= trial.rehearse()
        part.built(call)
        seen = part.sizes_like(call)

        def attempt(learnt: list[Any]) -> Build:
            compiled = trial.compile(learnt, self._shared.choices.for_compiling(part.path))
            return Build(compiled, form, call.device, facts, building.compares_speed())

        roomy, failure = ranges.learn(call, seen, declared, trial.works), None
        if form not in part.fixed:
            try:
                return self._keep(call, watch, attempt(roomy), alone=True)
            except Exception as error:
                if isinstance(error, NoFaster) or not ranges.varies(roomy):
                    raise
                failure = error
        elif len(seen) > MAX_FIXED:
            raise StrettoError(f"it compiles only for fixed sizes, and has had more than {MAX_FIXED}")
        fixed = attempt(list(call.sizes))  # If this fails too, no range will do.
        if failure and (narrow := ranges.learn(call, seen, declared, None)) != roomy:
            with suppress(Exception):
                return self._keep(call, watch, attempt(narrow), alone=True)
        if failure and len(seen) > MAX_FIXED:
            raise failure
        part.fixed.add(form)
        return self._keep(call, watch, fixed, alone=False)


def first_sentence(error: Exception) -> str:
    """The cause. The cure that follows it is for those who call `compile`."""
    if not isinstance(error, StrettoError):
        return summarize(error)
    if isinstance(error, ExportError):
        return f"it does not export: {error.cause}"
    return str(error).partition(". ")[0].partition("\n")[0].rstrip(".")


def _warn(message: str) -> None:
    with suppress(StrettoWarning):  # Where warnings are errors, the call must still work.
        warnings.warn(message, StrettoWarning, stacklevel=2)
