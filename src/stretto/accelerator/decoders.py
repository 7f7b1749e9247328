"""The decoders of one model's `generate`: finds the one for a step, follows the weights, and makes new ones."""

import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.nn import Module

from stretto import compat
from stretto.accelerator import gate
from stretto.accelerator.builds import Shared, first_sentence
from stretto.accelerator.modules import twin
from stretto.accelerator.options import SELECTIONS
from stretto.accelerator.parts import FREE_BUILDS, Part
from stretto.accelerator.saving import SavedDecoder
from stretto.accelerator.watch import Facts, Watch
from stretto.archive.cache import open_cache
from stretto.compiler.decoder import plain_parameters
from stretto.compiler.options import HALF_TYPES
from stretto.errors import StrettoError

if TYPE_CHECKING:
    from stretto.integrations.transformers.building import Served
    from stretto.integrations.transformers.calls import Step


def _facts(module: Module, watch: Watch) -> Facts:
    """A trace does not rest on how tokens are chosen, nor on the values of plain parameters."""
    facts = {path: fact for path, fact in watch.settings.items() if not path.startswith("generation_config")}
    first: dict[int, str] = {}
    for path, x in plain_parameters(module).items():
        facts[path] = f"{x.dtype}{list(x.shape)} as {first.setdefault(id(x), path)}"
    return facts | {path: tracked.digest() for path, tracked in watch.tensors.items() if path not in facts}


class Decoders:
    def __init__(self, shared: Shared, part: Part, module: Module, current: Callable[[], Watch]) -> None:
        self._shared, self._part, self._module, self._current = shared, part, module, current
        self._found: dict[str, Served | str] = {}
        """By form: the decoder, or why there is none."""
        self._watch: Watch | None = None
        self._facts: Facts = {}
        self._weights: list[object] = []
        self._traces = 0
        self._lock = threading.Lock()

    def described(self) -> list[str]:
        return [str(found) for found in list(self._found.values()) if not isinstance(found, str)]

    def _obstacle(self, watch: Watch) -> str:
        choices = self._shared.choices
        if off := [name for name in ("kernels", "fallback", "cuda_graphs") if not choices.others.get(name, True)]:
            return f"`{off[0]}` is False"
        if choices.precision in ("fp8", "int8"):
            return f"`precision` is {choices.precision}"
        if named := [option for option in SELECTIONS if choices.selected(option, self._part.path)]:
            return f"`{named[0]}` names a part of it"
        if compat.has_global_hooks():
            return "there is a global hook, which must run"
        return watch.training or watch.unloaded or watch.hooked

    def _follow(self, watch: Watch) -> bool:
        """Drops what is stale. Returns whether a new trace would be needed."""
        facts, self._watch = _facts(self._module, watch), watch
        parameters = list(plain_parameters(self._module).values())
        weights = [compat.versions(parameters), *(x.data_ptr() for x in parameters)]
        weights += [tracked.hidden_writes() for tracked in watch.tensors.values()]
        if is_new := facts != self._facts:
            self._found = {}
        elif weights != self._weights:
            self._found = {form: found for form, found in self._found.items() if isinstance(found, str)}
        self._facts, self._weights = facts, weights
        return is_new

    def find(self, step: "Step") -> "Served":
        """Raises `StrettoError` with the reason if there is none."""
        if obstacle := self._obstacle(watch := self._current()):
            raise StrettoError(obstacle)
        with self._lock:
            if watch is not self._watch and self._follow(watch) and self._traces >= FREE_BUILDS:
                raise StrettoError("its settings have changed again")
            found = self._found.get(step.form)
        if found is None:
            with gate.compiling(), warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
                found = self._found[step.form] = self._found.get(step.form) or self._build(step)
        if isinstance(found, str):
            raise StrettoError(found)
        return found

    def _build(self, step: "Step") -> "Served | str":
        from stretto.integrations.transformers import building  # noqa: PLC0415 (transformers is optional)

        shared, key = self._shared, (self._part.path, step.form)
        saved = next((x for x in shared.decoders if (x.path, x.form) == key and x.facts == self._facts), None)
        try:
            if saved is None:
                self._traces += 1
                half = HALF_TYPES.get(shared.choices.precision or "")
                unbound = building.trace(twin(self._module, self._module.forward), step, half)
                saved = SavedDecoder(*key, self._facts, unbound)
                shared.decoders = [saved, *(x for x in shared.decoders if (x.path, x.form) != key)]
            store = open_cache(shared.choices.others.get("cache", True))
            return building.serve(twin(self._module, self._module.forward), step, saved.unbound, store)
        except Exception as error:
            return first_sentence(error)
