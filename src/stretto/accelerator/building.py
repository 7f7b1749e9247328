"""Compiles a part at a real call, and keeps the result only if it is right there and, on a GPU, faster."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from stretto import api
from stretto.accelerator import ranges
from stretto.accelerator.calls import Call, foreign
from stretto.accelerator.modules import Method, twin
from stretto.accelerator.options import SELECTIONS
from stretto.accelerator.watch import Watch
from stretto.compiled import CompiledModule, runner_of
from stretto.errors import StrettoError, summarize
from stretto.frontends.torch.snapshot import Snapshot
from stretto.graph.sizes import Size
from stretto.program.signature import dtype_name
from stretto.program.tree import Tree
from stretto.verification.compare import default_tolerance, difference

TIMED_CALLS, TIMED_SECONDS = 20, 1.0
LEAST_SECONDS = 50e-6
"""Checking and launching a compiled call takes about this long, so quicker code has nothing to gain."""


class NoFaster(StrettoError):
    """The part is best left as it is, and so are its children."""


def compares_speed() -> bool:
    """With no GPU there is only the evaluator, which is there for its results."""
    return torch.cuda.is_available()


class Fails(Exception):
    """The copy does not run this call, and the original may not either."""


class Trial:
    """A call, and a copy of the module on which to repeat it without the application noticing."""

    def __init__(self, module: Module, method: Method, watch: Watch, call: Call) -> None:
        self._module, self._method, self._watch, self._call = module, method, watch, call
        self._copy = twin(module, method, lambda x: x if isinstance(x, torch.nn.Parameter) else x.detach().clone())
        self._expected: dict[str, Any] = {}

    @contextmanager
    def _unnoticed(self) -> Iterator[Snapshot]:
        gpus = [self._call.device] if self._call.device.type == "cuda" else []
        snapshot = Snapshot(self._copy)
        try:
            with torch.random.fork_rng(gpus), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                yield snapshot
        finally:
            snapshot.restore()

    def _outcome(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The leaves of the result, and of the arguments as the call leaves them."""
        args, kwargs = self._call.copied()
        outcome: dict[str, Any] = {}
        for name, value in (("result", function(*args, **kwargs)), ("args", args), ("kwargs", kwargs)):
            leaves: list[Any] = []
            outcome |= zip(list(Tree.of(value, leaves).names(name)), leaves, strict=True)
        return outcome

    def rehearse(self) -> set[str]:
        """The attributes that a call sets. Refuses what a compile would lose, and what cannot gain from one."""
        with self._unnoticed() as snapshot:
            before, generators = Watch(self._copy), {n: g.clone_state() for n, g in self._call.generators.items()}
            try:
                self._expected = self._outcome(lambda *args, **kwargs: self._copy.forward(*args, **kwargs | generators))
            except Exception as error:
                raise Fails(f"a copy of it does not run ({summarize(error)})") from error
            for name, generator in self._call.generators.items():
                if not torch.equal(generator.get_state(), generators[name].get_state()):
                    raise StrettoError(f"it draws random numbers from '{name}'")
            volatile = Watch(self._copy).replaced_since(before) if before.moved() else set()
            after_one = snapshot.contents()
            self._outcome(self._copy.forward)
            kept = {name.removeprefix("self.") for name in snapshot.new_tensors(after_one)} - self._watch.recomputed
        if odd := foreign(self._expected.values()):
            raise StrettoError(f"it returns a {odd}")
        if kept:
            raise StrettoError(f"each call leaves a tensor in '{min(kept)}', where the application may read it")
        if compares_speed() and (seconds := self._seconds(self._copy.forward)) < LEAST_SECONDS:
            raise NoFaster(f"it takes only {seconds * 1e6:.0f} µs as it is")
        return volatile

    def works(self, cut: list[int]) -> bool:
        """Whether it runs on a corner of its inputs. Indices might then be out of range, which breaks a GPU."""
        call, leaves = self._call, list(self._call.leaves)
        if any(x.ndim and not x.is_floating_point() for x in call.tensors):
            return True
        for (index, axis), size in zip(call.places, cut, strict=True):
            leaves[index] = size if axis is None else leaves[index].narrow(axis, 0, size).clone()
        args, kwargs = call.rebuilt(leaves)
        with self._unnoticed():
            try:
                self._copy.forward(*args, **kwargs)
            except Exception:
                return False
        return True

    def compile(self, learnt: list[Size], options: dict[str, Any]) -> CompiledModule:
        model, shapes = twin(self._module, self._method), ranges.as_dynamic_shapes(self._call, learnt)
        try:
            # What a compile warns of are ranges that the user never asked for.
            with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
                compiled = api.compile(model, *self._call.copied(), dynamic_shapes=shapes, **options)
        except StrettoError as error:
            for option in SELECTIONS:  # They are for the whole application, and this part need not run them all.
                used = [name for name in options[option] if not str(error).startswith(f"`{option}` names '{name}'")]
                if used != options[option]:
                    return self.compile(learnt, options | {option: used})
            raise
        if state := runner_of(compiled).program.state:
            raise StrettoError(f"it updates '{min(state)}', which must stay in step with the original's")
        self._check(compiled)
        self.check_speed(compiled)
        return compiled

    def _check(self, compiled: CompiledModule) -> None:
        with self._unnoticed():
            actual = self._outcome(compiled.forward)
        if odd := actual.keys() ^ self._expected.keys():
            raise StrettoError(f"when it was tried, only one of it and the original gave {min(odd)}")
        tensors = [*self._watch.parameters, *(x for x in actual.values() if isinstance(x, torch.Tensor))]
        dtypes = {dtype_name(dtype) for dtype in (self._call.autocast, *(x.dtype for x in tensors)) if dtype}
        tolerance = default_tolerance(compiled.report.precision, dtypes, torch.cuda.is_available())
        for name, expected in self._expected.items():
            if problem := difference(name, actual[name], expected, tolerance)[1]:
                raise StrettoError(f"when it was tried, {problem}")

    def check_speed(self, compiled: CompiledModule) -> None:
        def checked(*args: Any, **kwargs: Any) -> Any:
            self._watch.moved()
            Call((self._call.positional, ""), args, kwargs)
            return compiled.forward(*args, **kwargs)

        if compares_speed() and (after := self._seconds(checked)) >= (before := self._seconds(self._copy.forward)):
            raise NoFaster(f"it is no faster compiled: {after * 1e3:.3g} ms against {before * 1e3:.3g} ms")

    def _seconds(self, function: Callable[..., Any]) -> float:
        def now() -> float:
            if torch.cuda.is_available():
                torch.cuda.current_stream(self._call.device if self._call.device.type == "cuda" else None).synchronize()
            return time.perf_counter()

        times: list[float] = []
        with self._unnoticed():
            while len(times) < TIMED_CALLS and (len(times) < 4 or sum(times[1:]) < TIMED_SECONDS):
                args, kwargs = self._call.copied()
                start = now()
                function(*args, **kwargs)
                times.append(now() - start)
        return statistics.median(times[len(times) // 2 :])  # The first half warms up.
