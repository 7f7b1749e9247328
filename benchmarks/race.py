"""Compiles contenders side by side, each in its own process, and times each row as soon as it is compiled.

Whenever a row is timed or processes start, the compiles under way are stopped, and so are their clocks.
"""

import contextlib
import itertools
import math
import multiprocessing.connection
import os
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from benchmarks.contenders import EFFORT
from benchmarks.timing import latency, relative_error, synchronize, worst
from benchmarks.workers import START_SECONDS, Worker, pin, workers

ROUNDS = 3
ROUND_SECONDS = 15
"""After which a contender counts as hung."""
DRAIN_SECONDS = 0.2
"""For the GPU to finish what the stopped compiles have launched."""


@dataclass(frozen=True)
class Result:
    milliseconds: float
    error: float
    """Relative to the same model in float32."""
    cold_seconds: float
    """From the model to its first result, with every cache empty."""
    check_seconds: float
    """The part of that in which Stretto checks its trace."""


class Entry:
    """A contender and its model, inside a worker."""

    def __init__(self, make, contender):
        torch.backends.cudnn.allow_tf32 = False
        exact, inputs = make(dtype=torch.float32)
        self.expected = exact(*inputs)
        self.model, self.inputs = exact.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
        self.contender = contender
        torch.cuda.empty_cache()

    def compile(self, cores):
        """When it began and had its first result, when Stretto checked its trace, and the calls that work."""
        everywhere = os.sched_getaffinity(0)
        pin(cores)
        start = time.monotonic()
        self.calls = self.contender(self.model, self.inputs)
        first = next(iter(self.calls.values()))
        first(*self.inputs)
        synchronize()
        cold = start, time.monotonic()
        for name, call in list(self.calls.items()):
            try:
                latency(call, self.inputs, 0)
            except Exception:
                traceback.print_exc()
                del self.calls[name]
        pin(everywhere)
        return cold, getattr(first, "check_spans", []), list(self.calls)

    def report(self):
        lines = (line for call in self.calls.values() for line in str(getattr(call, "report", "")).splitlines())
        return [line for line in lines if line.strip(" ─")]

    def time(self, name):
        call = self.calls[name]
        milliseconds = latency(call, self.inputs, 0.1, 3)
        return milliseconds, relative_error(call(*(x.clone() for x in self.inputs)), self.expected)


def shares(at_once):
    """Disjoint sets of cores of equal size, one for each compile that runs at once."""
    cores = sorted(os.sched_getaffinity(0))
    count = min(at_once, len(cores))
    size = len(cores) // count
    return [cores[index * size : (index + 1) * size] for index in range(count)]


@dataclass(eq=False)
class _Job:
    row: str
    make: Callable
    contender: Callable
    worker: Worker | None = None
    cores: list[int] = field(default_factory=list)
    began: float = 0.0
    outcome: tuple | None = None

    @property
    def name(self):
        return getattr(self.contender, "func", self.contender).__name__

    @property
    def effort(self):
        return EFFORT.get(self.name, 2)


def _in_order(rows, at_once):
    """Row by row, but long compiles start early enough to end with the rest of their row."""
    ends = itertools.accumulate(sum(job.effort for job in jobs) / at_once for jobs in rows)
    starts = {job: end - job.effort for jobs, end in zip(rows, ends, strict=True) for job in jobs}
    return sorted(starts, key=starts.get)


class _Race:
    def __init__(self, entries, at_once, patience, start):
        self.patience, self.start = patience, start
        self.rows = {}
        for entry in entries:
            self.rows.setdefault(entry[0], []).append(_Job(*entry))
        self.free = shares(at_once) if at_once else [os.sched_getaffinity(0)] * len(entries)
        self.waiting = _in_order(self.rows.values(), len(self.free))
        self.compiling, self.pauses = [], []

    def seconds(self, start, end):
        """The time between two readings of the clock in which compiles could run."""
        return end - start - sum(max(0, min(end, resumed) - max(start, paused)) for paused, resumed in self.pauses)

    @contextlib.contextmanager
    def paused(self):
        began = time.monotonic()
        for job in self.compiling:
            job.worker.pause()
        yield
        for job in self.compiling:
            job.worker.resume()
        self.pauses.append((began, time.monotonic()))

    def start_processes(self):
        """One for each core. All at once would hold every model in memory, and put off the first results."""
        jobs = self.waiting[: max(len(os.sched_getaffinity(0)), len(self.free))]
        if len(self.waiting) < 1.5 * len(jobs):
            jobs = self.waiting
        with self.paused():
            for job in jobs:
                job.worker = self.start(f"{job.row}, {job.name}", partial(Entry, job.make, job.contender))
            end = time.monotonic() + START_SECONDS
            for job in jobs:
                job.worker.wait(seconds=end - time.monotonic())

    def fill_cores(self):
        while self.free and self.waiting:
            if not self.waiting[0].worker:
                self.start_processes()
            job = self.waiting.pop(0)
            if not job.worker.failure:
                job.cores, job.began = self.free.pop(), time.monotonic()
                job.worker.send("compile", job.cores)
                self.compiling.append(job)

    def collect(self, out_of_time):
        answered = multiprocessing.connection.wait([job.worker for job in self.compiling], timeout=0.2)
        for job in list(self.compiling):
            if job.worker in answered or out_of_time or self.seconds(job.began, time.monotonic()) > self.patience:
                job.outcome = job.worker.wait("compile", 0)
                self.compiling.remove(job)
                self.free.append(job.cores)

    def compiled_rows(self):
        return [row for row, jobs in self.rows.items() if not {*jobs} & {*self.waiting, *self.compiling}]

    def time(self, row, reports):
        jobs = [job for job in self.rows.pop(row) if job.outcome]
        rounds = {(job, name): [] for job in jobs for name in job.outcome[2]}
        time.sleep(DRAIN_SECONDS)
        for _ in range(ROUNDS):  # Interleaved, so that a drift of the clocks falls on all alike.
            for (job, name), figures in rounds.items():
                figures.append(job.worker.ask("time", name, seconds=ROUND_SECONDS))
        for job in jobs:
            if reports and (lines := job.worker.ask("report", seconds=ROUND_SECONDS)):
                print(f"{job.worker.label}:", *lines, sep="\n  ", flush=True)
            job.worker.close()
        results = {}
        for (job, name), figures in rounds.items():
            if all(figures):
                (times, errors), (cold, checks, _) = zip(*figures, strict=True), job.outcome
                checking = sum(self.seconds(*span) for span in checks)
                results[name] = Result(statistics.median(times), worst(errors), self.seconds(*cold), checking)
        return results


def race(entries, at_once=None, patience=600, deadline=math.inf, reports=False, on_row=None):
    """For `(row, make, contender)` entries, the results by row and name. `on_row(row, results)` gets each at once.

    With `at_once`, that many compile at a time, each on its own cores; otherwise all share all the cores.
    One that fails, or takes more than `patience` seconds to compile, is left out. So are all that have not compiled
    after `deadline` seconds. With `reports`, Stretto's report of each compile is printed.
    """
    end, results = time.monotonic() + deadline, {row: {} for row, *_ in entries}
    with workers() as start:
        state = _Race(entries, at_once, patience, start)
        while state.rows:
            if out_of_time := time.monotonic() > end:
                state.waiting.clear()
            state.fill_cores()
            state.collect(out_of_time)
            for row in state.compiled_rows():
                with state.paused():
                    results[row] = state.time(row, reports)
                if on_row:
                    on_row(row, results[row])
    return results
