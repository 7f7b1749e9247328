"""What `stretto.acceleration` returns."""

import io
import threading
import warnings
import weakref
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text
from torch.nn import Module

from stretto.accelerator import saving, writes
from stretto.accelerator.builds import Shared
from stretto.accelerator.entry import Entry, GenerateEntry
from stretto.accelerator.modules import entry_points, generates
from stretto.accelerator.options import Choices
from stretto.accelerator.parts import Build, Part
from stretto.archive.format import File
from stretto.errors import StrettoError, StrettoWarning
from stretto.graph.sizes import Expr
from stretto.program.report import as_text, table

MAX_INPUTS_SHOWN = 6


class Acceleration:
    """What has been compiled of an accelerated object, and how its calls have run. Print it to see each part."""

    def __init__(self, roots: dict[str, Module], choices: Choices, saved: saving.Saved | None) -> None:
        self.shared = Shared(choices, self._cover)
        self.entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self._roots = weakref.WeakValueDictionary(roots)
        self._models = [saving.architecture(root) for root in roots.values()]
        self._parts: dict[tuple[str, str], Part] = {}
        self._lock = threading.RLock()
        if saved:
            self._parts = {(part.path, part.method): part for part in saved.parts}
            self._models += saved.models
            self.shared.saved, self.shared.decoders = saved.builds, saved.decoders
        for path, root in roots.items():
            for module in root.modules():  # A second `accelerate` takes the place of the first.
                for entry in entries_of(module):
                    entry.remove()
            self._cover(path, root, is_root=True)

    def _cover(self, path: str, top: Module, is_root: bool = False) -> None:
        with self._lock:
            for name, module, method in entry_points(path, top, is_root):
                kind = GenerateEntry if method == "generate" and generates(module) else Entry
                if is_root or not any(entry.part.method == method for entry in entries_of(module)):
                    if isinstance(original := getattr(module, method), Entry) or not callable(original):
                        continue
                    part = self._parts.setdefault((name, method), Part(name, method, type(module).__name__))
                    vars(module)[method] = kind(self, part, module, original, method not in vars(module))

    @property
    def parts(self) -> list[Part]:
        with self._lock:
            return list(self._parts.values())

    @property
    def compiled_calls(self) -> int:
        """How many calls of parts have run compiled since `accelerate` returned."""
        return sum(part.compiled_calls for part in self.parts)

    @property
    def eager_calls(self) -> int:
        """How many have run the original code. One whose children are parts in its place is not counted itself."""
        return sum(part.eager_calls for part in self.parts)

    def _builds(self) -> dict[Build, Part]:
        held = [(entry.part, entry.builds.by_form) for entry in list(self.entries) if entry.builds]
        return {build: part for part, by_form in held for builds in by_form.values() for build in builds}

    def save(self, path: File) -> None:
        """Write the engines and the ranges to one file, for `accelerate(thing, saved=path)` in another process."""
        builds = list(self.shared.saved)
        for build, part in self._builds().items():
            try:
                build.compiled.save(content := io.BytesIO())
            except StrettoError as error:
                warnings.warn(f"'{part.name}' is left out of the file. {error}", StrettoWarning, stacklevel=2)
                continue
            key = part.path, part.method
            builds.append(saving.SavedBuild(key, build.form, build.facts, build.timed, content.getbuffer()))
        models = sorted({*self._models, *map(saving.architecture, self._roots.values())})
        parts = [part.copy() for part in self.parts if part.seen or part.refusals]
        saving.write(path, saving.Saved(models, self.shared.choices.precision, parts, builds, self.shared.decoders))

    def restore(self) -> None:
        """Give the object and its deep copies their own methods back, and free the engines."""
        with self._lock:
            for entry in list(self.entries):
                entry.remove()
            self.shared.saved, self.shared.decoders = [], []
        writes.stop_if_idle()

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        yield Text(f"{self.compiled_calls} compiled and {self.eager_calls} eager calls")
        builds, rows = self._builds(), list[list[object]]()
        for part in self.parts:
            ranges = list(dict.fromkeys(_ranges(build) for build, owner in builds.items() if owner is part))
            generating = (x for x in list(self.entries) if isinstance(x, GenerateEntry) and x.part is part)
            ranges += dict.fromkeys(text for entry in generating for text in entry.decoders.described())
            if not ranges and any(saved.part == (part.path, part.method) for saved in self.shared.saved):
                ranges = ["saved, and not called yet"]
            if ranges or part.reason:
                rows.append([part.name, "\n".join(ranges), part.compiled_calls, part.eager_calls, part.reason])
        headings = ["Part", "Compiled for", "Compiled calls", "Eager calls", "Why it ran the original code"]
        yield table(headings, rows) if rows else Text("No part has been called yet.")

    def __repr__(self) -> str:
        return as_text(self)


def entries_of(module: Module) -> list[Entry]:
    return [held for held in list(vars(module).values()) if isinstance(held, Entry) and held.builds]


def _ranges(build: Build) -> str:
    inputs = [str(spec) for spec in build.signature.inputs if spec.dtype or isinstance(spec.value, Expr)]
    more = len(inputs) - MAX_INPUTS_SHOWN
    return "; ".join(inputs[:MAX_INPUTS_SHOWN]) + f"; and {more} more" * (more > 0)
