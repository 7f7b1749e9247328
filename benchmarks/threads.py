"""Calls a second of one BERT-base at batch 1: from one thread, and from several that each have a CUDA stream.

python -m benchmarks.threads [--dynamic] [--threads 4] [--json FILE]

A thread waits for its own stream after each call. The length is 128, or with `--dynamic` any from 32 to 128.
Exits with 1 on a wrong result.
"""

import argparse
import itertools
import json
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import stretto
from benchmarks import models, workloads
from benchmarks.timing import DEVICE, GPU, KEPT_INPUTS, platform, relative_error, synchronize, worst

ROUNDS, ROUND_SECONDS = 3, 1.0
SHORTEST, LONGEST = 32, 128
TOLERANCE = workloads.WORKLOADS["texts"].tolerance


class Client:
    """One thread's stream and requests. No two requests are alike, so another thread's result cannot pass."""

    def __init__(self, exact, lengths):
        self.stream = torch.cuda.Stream() if GPU else None
        self.requests = [models.tokens(1, length, DEVICE) for length in lengths]
        self.expected = [exact(*inputs) for inputs in self.requests]
        self.results = {}

    def work(self, fast, seconds, barrier):
        """Calls for that long, and with each request at least once. Gives the count, the start and the end."""
        with torch.cuda.stream(self.stream):
            barrier.wait()
            start = time.perf_counter()
            for calls in itertools.count():
                if calls >= len(self.requests) and (end := time.perf_counter()) > start + seconds:
                    return calls, start, end
                index = calls % len(self.requests)
                self.results[index] = fast(*self.requests[index])
                if self.stream is not None:
                    self.stream.synchronize()

    def error(self):
        """Over the latest result for each request."""
        return worst(relative_error(result, self.expected[index]) for index, result in self.results.items())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic", action="store_true", help="compile for a range of lengths, and mix them")
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--tiny", action="store_true", help="a small model, to try without a GPU")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if options.threads < 2:
        parser.error("--threads must be at least 2")
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = workloads.bert(options.tiny).eval().half().float()
    lengths = torch.randint(SHORTEST if options.dynamic else LONGEST, LONGEST + 1, (KEPT_INPUTS,)).tolist()
    clients = [Client(model, lengths) for _ in range(options.threads)]
    shapes = [f"1,length={SHORTEST}..{LONGEST}", "1,length"] if options.dynamic else None
    fast = stretto.compile(model.half(), models.tokens(1, LONGEST, DEVICE), shapes=shapes)
    synchronize()
    errors = []

    def rate(callers, seconds):
        barrier = threading.Barrier(len(callers))
        jobs = [pool.submit(client.work, fast, seconds, barrier) for client in callers]
        calls, starts, ends = zip(*(job.result() for job in jobs), strict=True)
        errors.extend(client.error() for client in callers)
        return sum(calls) / (max(ends) - min(starts))

    rates = {1: [], options.threads: []}
    with ThreadPoolExecutor(options.threads) as pool:
        for client in clients:
            rate([client], ROUND_SECONDS / 4)
        rate(clients, ROUND_SECONDS)  # What a model makes only when calls overlap is made here.
        for _ in range(ROUNDS):
            for count, found in rates.items():
                found.append(rate(clients[:count], ROUND_SECONDS))
                print(f"{count} at once: {found[-1]:.0f} calls a second", flush=True)
    one, several = map(statistics.median, rates.values())
    error = worst(errors)
    print(f"{'Dynamic' if options.dynamic else 'Static'}: {one:.0f} calls a second from one thread, ", end="")
    print(f"{several:.0f} from {options.threads}, or {several / one:.2f}x; largest error {error:.1e}\n{platform()}")
    if options.json:
        figures = {"calls_a_second": rates, "ratio": several / one, "error": error, "platform": platform()}
        options.json.write_text(json.dumps(figures, indent=1))
    sys.exit(not error < TOLERANCE)


if __name__ == "__main__":
    main()
