"""How every benchmark times a call, and measures its error and memory."""

import collections
import functools
import importlib.metadata
import math
import os
import statistics
import subprocess
import time

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
KEPT_INPUTS = 32
"""How many calls pass before the allocator may give an input's address out again."""


def synchronize():
    if GPU:
        torch.cuda.synchronize()


def timed(call, inputs):
    """The result of `call(*inputs)`, and the wall time of that plus a synchronise, in milliseconds."""
    synchronize()
    start = time.perf_counter()
    result = call(*inputs)
    synchronize()
    return result, (time.perf_counter() - start) * 1e3


def latency(call, inputs, seconds=0.3, warm_up=10):
    """The median of `timed`, with new copies of `inputs` for each call."""
    recent = collections.deque(maxlen=KEPT_INPUTS)

    def once():
        recent.append([x.clone() for x in inputs])
        return timed(call, recent[-1])[1]

    for _ in range(warm_up):
        once()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 20 or time.perf_counter() < end:
        times.append(once())
    return statistics.median(times)


@functools.cache
def _side_stream():
    return torch.cuda.Stream()


def replayed_microseconds(work, repeats=10):
    """The GPU's time for `work()` inside a CUDA graph. It is the least of several, as others may share the GPU."""
    graph, times = torch.cuda.CUDAGraph(), []
    synchronize()
    with torch.cuda.stream(_side_stream()):
        work()
        with torch.cuda.graph(graph, stream=_side_stream()):
            for _ in range(repeats):
                work()
        for _ in range(5):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # The GPU is busy with this one while the host launches the next.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return min(times) * 1e3 / repeats


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def worst(errors):
    """The largest, where `max` would pass over a NaN."""
    return max(errors, key=lambda error: math.inf if math.isnan(error) else error, default=math.nan)


def gpu_mebibytes():
    """All that this process holds on the GPU, TensorRT's and CUDA's share included. NaN if a container hides it."""
    if not GPU:
        return 0
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    try:
        used = dict(map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    except (OSError, ValueError, subprocess.CalledProcessError):
        return math.nan
    return used.get(os.getpid(), math.nan)


def platform():
    packages = ("torch", "tensorrt_rtx", "torch_tensorrt_rtx", "transformers")
    found = [f"{name} {each.version}" for name in packages for each in importlib.metadata.distributions(name=name)]
    card = torch.cuda.get_device_name() if GPU else "No GPU, so the times mean nothing"
    return "; ".join([card, f"{len(os.sched_getaffinity(0))} cores", *found])
