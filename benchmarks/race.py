"""Compiles contenders side by side, each in its own process, and then times them one at a time."""

import os
import queue
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.timing import latency, relative_error, synchronize, worst
from benchmarks.workers import pin, workers

ROUNDS = 3
ROUND_SECONDS = 30
"""After which a contender counts as hung."""


@dataclass(frozen=True)
class Result:
    milliseconds: float
    error: float
    """Relative to the same model in float32."""
    cold_seconds: float
    """From the model to its first result, with every cache empty."""
    check_seconds: float
    """The part of that in which Stretto checks its trace."""


class _Entry:
    def __init__(self, make, contender):
        torch.backends.cudnn.allow_tf32 = False
        exact, inputs = make(dtype=torch.float32)
        self.expected = exact(*inputs)
        self.model, self.inputs = exact.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
        self.contender = contender
        torch.cuda.empty_cache()

    def compile(self, cores):
        """The cold seconds, and the names of the contender's calls."""
        everywhere = os.sched_getaffinity(0)
        pin(cores)
        start = time.perf_counter()
        self.calls = self.contender(self.model, self.inputs)
        next(iter(self.calls.values()))(*self.inputs)
        synchronize()
        cold = time.perf_counter() - start
        for call in self.calls.values():
            latency(call, self.inputs, 0)
        pin(everywhere)
        return cold, list(self.calls)

    def time(self, name):
        call = self.calls[name]
        milliseconds = latency(call, self.inputs, 0.1, 3)
        error = relative_error(call(*(x.clone() for x in self.inputs)), self.expected)
        return milliseconds, error, getattr(call, "check_seconds", 0.0)


def shares(at_once):
    """Disjoint sets of cores of equal size, one for each compile that runs at once."""
    cores = sorted(os.sched_getaffinity(0))
    count = min(at_once, len(cores))
    size = len(cores) // count
    return [cores[index * size : (index + 1) * size] for index in range(count)]


def race(entries, at_once=None, patience=600):
    """For `(row, make, contender)` entries, the results by row and name.

    With `at_once`, that many compile at a time, each on its own cores; otherwise all share all the cores.
    One that fails, or takes more than `patience` seconds to compile, is left out.
    """
    free = queue.SimpleQueue()
    for cores in shares(at_once) if at_once else [os.sched_getaffinity(0)] * len(entries):
        free.put(cores)

    def compile_on_free_cores(worker):
        cores = free.get()
        outcome = worker.ask("compile", cores, seconds=patience)
        free.put(cores)
        return outcome

    with ThreadPoolExecutor(free.qsize()) as turns, workers() as start:
        running = [
            start(f"{row}, {getattr(contender, 'func', contender).__name__}", partial(_Entry, make, contender))
            for row, make, contender in entries
        ]
        for worker in running:  # No compile shares the host with another's start.
            worker.wait()
        rounds = {}
        for (row, *_), worker, outcome in zip(entries, running, turns.map(compile_on_free_cores, running), strict=True):
            if outcome:
                cold, names = outcome
                print(f"{worker.label}: compiled in {cold:.1f} s", flush=True)
                rounds |= {(row, name, cold, worker): [] for name in names}
        for _ in range(ROUNDS):  # Interleaved, so that a drift of the clocks falls on all alike.
            for (_, name, _, worker), figures in rounds.items():
                figures.append(worker.ask("time", name, seconds=ROUND_SECONDS))
    results = {}
    for (row, name, cold, _), figures in rounds.items():
        if all(figures):
            times, errors, checks = zip(*figures, strict=True)
            results.setdefault(row, {})[name] = Result(statistics.median(times), worst(errors), cold, checks[0])
    return results
