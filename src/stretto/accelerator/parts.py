"""What has been learnt and built for each part. A module and its deep copies have one `Part` between them."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from stretto.accelerator.calls import Call
from stretto.accelerator.watch import Facts
from stretto.compiled import CompiledModule, runner_of
from stretto.errors import StrettoError
from stretto.program.signature import Signature

LEARNING_CALLS = 3
"""With no sample, how many calls run the original code before the first compile."""
MAX_FORMS = 8
MAX_SIZES = 256
FREE_BUILDS, WORTHWHILE_CALLS = 6, 16
"""After so many builds in a row that each served fewer calls than this, each waits four times longer than the last."""


@dataclass(frozen=True)
class Refusal:
    reason: str
    descends: bool = True
    """Whether the part's children are tried in its place."""


@dataclass(eq=False)
class Build:
    compiled: CompiledModule
    form: str
    device: torch.device
    facts: Facts
    timed: bool
    gradients: dict[Any, list[bool] | None] = field(default_factory=dict)
    """Which leaves of the result have gradients, by which inputs and weights want them."""

    @property
    def signature(self) -> Signature:
        return runner_of(self.compiled).program.signature

    def takes(self, call: Call) -> bool:
        try:
            self.signature.bind(self.signature.flatten(call.args, call.kwargs))
        except StrettoError:
            return False
        return True


class Part:
    def __init__(self, path: str, method: str, kind: str) -> None:
        self.path, self.method, self.kind = path, method, kind
        self.name = (path or kind) if method == "forward" else f"{path}.{method}".lstrip(".")
        self.seen: defaultdict[str, set[tuple[int, ...]]] = defaultdict(set)
        """The sizes of its calls, by their outline."""
        self.refusals: dict[str, Refusal] = {}
        self.fixed: set[str] = set()
        """The forms that compile only for one size at a time."""
        self.volatile: set[str] = set()
        """The attributes that its own calls set, such as counters and cached tables. No build rests on them."""
        self.is_driver = False
        """Whether it is a method that only prepares for `forward` or calls it, as `generate` does."""
        self.differentiated = False
        self.compiled_calls = self.eager_calls = 0
        self.reason = ""
        """Why a call last ran the original code."""
        self._waiting: Counter[str] = Counter()
        self._noted = self._wasted = self._served_before = self._noted_before = 0
        self._lock = threading.Lock()

    def count(self, compiled: int = 0, eager: int = 0) -> None:
        with self._lock:
            self.compiled_calls += compiled
            self.eager_calls += eager

    def note(self, call: Call) -> None:
        """Learn from a call that runs the original code."""
        with self._lock:
            self._noted += 1
            if (form := repr(call.form)) in self._waiting or len(self._waiting) <= MAX_FORMS:
                self._waiting[form] += 1
            if call.outline in self.seen or len(self.seen) <= MAX_FORMS:
                seen = self.seen[call.outline]
                columns = zip(call.sizes, zip(*seen, strict=True), strict=False)
                if len(seen) < MAX_SIZES or any(not min(old) <= size <= max(old) for size, old in columns):
                    seen.add(call.sizes)

    def sizes_like(self, call: Call) -> list[tuple[int, ...]]:
        with self._lock:
            return sorted(self.seen.get(call.outline, ()))

    @property
    def has_too_many_forms(self) -> bool:
        return len(self._waiting) > MAX_FORMS

    def is_due(self, form: str, at_once: bool, sampled: bool) -> bool:
        """Whether to compile for a call that no build takes. One odd call alone is never worth a compile."""
        wasted = 0 if self.compiled_calls - self._served_before >= WORTHWHILE_CALLS else self._wasted
        if wasted >= FREE_BUILDS and self._noted - self._noted_before < 4 ** (wasted - FREE_BUILDS + 1):
            return False
        return at_once or (self._waiting[form] > 0 and (sampled or self._noted >= LEARNING_CALLS))

    def built(self, call: Call) -> None:
        self.note(call)
        with self._lock:
            worthwhile = self.compiled_calls - self._served_before >= WORTHWHILE_CALLS
            self._wasted = 1 if worthwhile else self._wasted + 1
            self._served_before, self._noted_before = self.compiled_calls, self._noted
            self._waiting[repr(call.form)] = 0

    def start_counting(self) -> None:
        with self._lock:
            self.compiled_calls = self.eager_calls = self._served_before = self._wasted = 0

    def copy(self) -> "Part":
        """What has been learnt so far, which other threads will not add to."""
        new = Part(self.path, self.method, self.kind)
        with self._lock:
            new.seen.update({outline: set(seen) for outline, seen in self.seen.items()})
        new.refusals, new.fixed, new.volatile = dict(self.refusals), set(self.fixed), set(self.volatile)
        new.is_driver = self.is_driver
        return new
