"""How every benchmark times a call."""

import statistics
import time

import torch


def latency(call, seconds=0.3, warm_up=10):
    """The median wall time of `call()` plus a synchronise, in milliseconds."""
    for _ in range(warm_up):
        call()
    torch.cuda.synchronize()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 20 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
