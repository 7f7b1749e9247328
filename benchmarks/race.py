"""Compiles contenders side by side, each in its own process, and then times them one at a time."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from benchmarks.timing import latency, relative_error

ROUNDS = 3
CACHES = ("STRETTO_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
"""Through the last, the driver's, one contender would get the kernels that another has compiled."""


@dataclass(frozen=True)
class Result:
    milliseconds: float
    error: float
    """Relative to the same model in float32."""
    cold_seconds: float
    """From the model to its first result, with every cache empty."""


def _contend(contender, make, pipe):
    with tempfile.TemporaryDirectory() as empty, torch.no_grad():
        os.environ.update(dict.fromkeys(CACHES, empty))
        torch.set_num_threads(2)
        try:
            torch.backends.cudnn.allow_tf32 = False
            exact, inputs = make(dtype=torch.float32)
            expected = exact(*inputs)
            model, inputs = exact.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
            torch.cuda.empty_cache()
            pipe.send("made")
            pipe.recv()
            start = time.perf_counter()
            calls = contender(model, inputs)
            next(iter(calls.values()))()
            torch.cuda.synchronize()
            cold = time.perf_counter() - start
            for call in calls.values():
                latency(call, 0)
            pipe.send((cold, list(calls)))
            while name := pipe.recv():
                pipe.send((latency(calls[name], 0.1, 3), relative_error(calls[name](), expected)))
        except Exception:
            traceback.print_exc()


def _compile(pipe):
    """The cold seconds and the names of the contender's calls, or None if it has failed."""
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send("compile")
        return pipe.recv()
    return None


def race(entries, at_once=None):
    """For `(row, make, contender)` entries, the results by row and name. One that fails is left out.

    With `at_once`, no more than that many compile at a time.
    """
    spawn, running = multiprocessing.get_context("spawn"), []
    for row, make, contender in entries:
        ours, theirs = spawn.Pipe()
        process = spawn.Process(target=_contend, args=(contender, make, theirs))
        process.start()
        theirs.close()
        running.append((row, contender, ours, process))
    pipes = [pipe for _, _, pipe, _ in running]
    for pipe in pipes:  # No compile shares the host with another's start.
        with contextlib.suppress(EOFError):
            pipe.recv()
    with ThreadPoolExecutor(at_once or len(pipes)) as turns:
        compiled = list(turns.map(_compile, pipes))
    ready = []
    for (row, contender, pipe, _), outcome in zip(running, compiled, strict=True):
        if outcome is None:
            print(f"{row}: {contender} failed")
        else:
            cold, names = outcome
            ready += [(row, name, cold, pipe) for name in names]
    rounds = {}
    for _ in range(ROUNDS):  # Interleaved, so that a drift of the clocks falls on all alike.
        for row, name, _, pipe in ready:
            pipe.send(name)
            rounds.setdefault((row, name), []).append(pipe.recv())
    for pipe in {pipe for *_, pipe in ready}:
        pipe.send(None)
    for *_, process in running:
        process.join()
    results = {}
    for row, name, cold, _ in ready:
        times, errors = zip(*rounds[row, name], strict=True)
        results.setdefault(row, {})[name] = Result(statistics.median(times), max(errors), cold)
    return results
