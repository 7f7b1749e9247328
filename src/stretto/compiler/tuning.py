"""Times other ways to run a model on this GPU, and keeps those that are faster and as accurate."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from stretto import compat
from stretto.compiler.options import Options, selects
from stretto.compiler.pipeline import Compiler
from stretto.errors import StrettoError
from stretto.program.ports import as_call
from stretto.program.steps import Program
from stretto.runtime.calls import copied
from stretto.runtime.runner import Runner
from stretto.runtime.store import platform
from stretto.runtime.trial import relative_error

MIN_GAIN = 0.02
"""A smaller one may be noise."""
AT_ONCE = 4
"""How many candidates are built side by side. Each holds the weights again."""
BLOCKS = ("aten.scaled_dot_product_attention", "aten.linear", "aten.conv2d")
"""Ops for which PyTorch calls cuDNN or cuBLAS, which may beat TensorRT's own kernels."""


@dataclass(frozen=True)
class Change:
    flipped: tuple[str, ...] = ()
    in_pytorch: tuple[str, ...] = ()

    def on(self, options: Options) -> Options:
        return replace(options, flipped=self.flipped, in_pytorch=(*options.in_pytorch, *self.in_pytorch))

    def __add__(self, other: "Change") -> "Change":
        return Change(self.flipped + other.flipped, self.in_pytorch + other.in_pytorch)

    def words(self, made: dict[str, bool]) -> str:
        rewrites = (f"{'without' if made.get(name) else 'with'} {name}" for name in self.flipped)
        return ", ".join([*rewrites, *(f"{op} in PyTorch" for op in self.in_pytorch)])


class _Trial:
    def __init__(self, program: Program, compiler: Compiler, leaves: list[Any], device: torch.device) -> None:
        args, kwargs = as_call(program.signature, copied(leaves, device))
        # As TensorRT's buckets will run it.
        at_example = replace(program, listed=(program.signature.bind(leaves),), kernels=False)
        runner = Runner(at_example, device=device, store=compiler.store, adapt=False)
        self.call: Callable[[], Any] = lambda: runner(*args, **kwargs)

    def results(self) -> list[torch.Tensor]:
        return [x.clone() for x in compat.pytree.tree_leaves(self.call()) if isinstance(x, torch.Tensor)]


def _error(results: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    return max(map(relative_error, results, expected), default=0)


def _gain(base: _Trial, other: _Trial) -> float:
    """The share of the time that `other` saves. They take turns, so that a drift of the clocks falls on both."""
    times: tuple[list[float], list[float]] = [], []
    end = time.perf_counter() + 0.3
    while len(times[0]) < 30 or time.perf_counter() < end:
        for trial, own in zip((base, other), times, strict=True):
            start = time.perf_counter()
            trial.call()
            torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return 1 - statistics.median(times[1]) / statistics.median(times[0])


def _search(
    compiler: Compiler, options: Options, default: Program, made: dict[str, bool], leaves: list[Any]
) -> tuple[Change, list[str]]:
    device = torch.device("cuda", torch.cuda.current_device())
    nodes = [node for path in compiler.captured.paths for node in path.graph.walk()]
    blocks = [op for op in BLOCKS if options.fallback and any(selects([op], node) for node in nodes)]
    changes = [*(Change(flipped=(name,)) for name in made), *(Change(in_pytorch=(op,)) for op in blocks)]
    base = _Trial(default, compiler, leaves, device)
    eager = compiler.build(Options(in_pytorch=("",)), quiet=True)
    expected = _Trial(eager, compiler, leaves, device).results()
    allowed = 1.5 * _error(base.results(), expected) + 1e-3
    notes: list[str] = []

    def build(change: Change) -> _Trial | StrettoError:
        try:
            with torch.cuda.device(device):
                return _Trial(compiler.build(change.on(options), quiet=True), compiler, leaves, device)
        except StrettoError as error:
            return error

    def gains(candidates: list[Change]) -> Iterator[tuple[float, Change]]:
        for first in range(0, len(candidates), AT_ONCE):
            with ThreadPoolExecutor(AT_ONCE) as threads:
                trials = list(threads.map(build, batch := candidates[first : first + AT_ONCE]))
            for change, trial in zip(batch, trials, strict=True):
                if isinstance(trial, StrettoError):
                    notes.append(f"Tried {change.words(made)}: it does not build")
                elif not (error := _error(trial.results(), expected)) <= allowed:
                    notes.append(f"Tried {change.words(made)}: its error of {error:.1e} is too large")
                else:
                    gain = _gain(base, trial)
                    notes.append(f"Tried {change.words(made)}: {abs(gain):.0%} {'less' if gain > 0 else 'more'} time")
                    yield gain, change

    winners = [(gain, change) for gain, change in gains(changes) if gain > MIN_GAIN]
    if len(winners) > 1:
        winners += gains([sum((change for _, change in winners), Change())])
    best = max(winners, key=lambda pair: pair[0])[1] if winners else Change()
    return best, [*notes, f"Tuned: {best.words(made) or 'the defaults are fastest'}"]


def tune(compiler: Compiler, options: Options, leaves: list[Any]) -> tuple[Program, Options]:
    """The fastest program for the call with these leaves, and the options that give it."""
    default, made = compiler.build_with_rewrites(options)
    digests = [step.graph.digest for variant in default.variants for step in variant.engines()]
    at, store = default.signature.bind(leaves), compiler.store
    key = f"tuning; {platform(default.tensorrt, torch.cuda.current_device())}; {options}; {at}; {digests}"
    if known := store and store.get(key):
        flipped, in_pytorch, notes = json.loads(known)
        best = Change(tuple(flipped), tuple(in_pytorch))
    else:
        best, notes = _search(compiler, options, default, made, leaves)
        if store:
            store.put(key, json.dumps([best.flipped, best.in_pytorch, notes]).encode())
    program = default if best == Change() else compiler.build(best.on(options))
    return replace(program, report=replace(program.report, notes=(*program.report.notes, *notes))), best.on(options)
