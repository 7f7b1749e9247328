"""Where the time of one call goes, kernel by kernel.

python -m benchmarks.profiler bert:32 bert:32:kernels=False vit:32:precision=fp8 [--top 15] [--in-order] [--report]

A row is `model:batch`, and then any options of `stretto.compile`. The rows compile side by side, and are profiled in
turn. Figures are for one call, as the mean of several.
"""

import argparse
import ast
import collections
import contextlib
import os
import re
import time
from functools import partial

from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks import models
from benchmarks.race import Entry
from benchmarks.timing import GPU, latency, platform, relative_error, synchronize
from benchmarks.workers import workers

CALLS = 5
PROFILE_SECONDS = 30


def with_options(model, inputs, options):
    import stretto

    calibration = {"calibration": [inputs]} if options.get("precision") in ("fp8", "int8") else {}
    return {"Stretto": stretto.compile(model, inputs, **calibration, **options)}


class _Profiled(Entry):
    def profile(self):
        """A call's wall time in microseconds, its error, and the name and microseconds of each kernel of `CALLS`."""
        call = self.calls["Stretto"]
        wall = latency(call, self.inputs, 0.2) * 1e3  # First, since the profiler leaves launches slower.
        error = relative_error(call(*self.inputs), self.expected)
        fresh = [[x.clone() for x in self.inputs] for _ in range(CALLS)]
        synchronize()
        with profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU]) as recorded:
            for inputs in fresh:
                call(*inputs)
                synchronize()
        events = [event for event in recorded.events() if event.device_type == DeviceType.CUDA or not GPU]
        events.sort(key=lambda event: event.time_range.start)
        return wall, error, [(event.name, event.time_range.elapsed_us()) for event in events]


def shortened(name, width):
    """Without namespaces, parameters, or the hash by which TensorRT tells one fusion from another."""
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::|_0x[0-9a-f]+|(?<=\S)\(.*\)$", "", name)
    return name if len(name) <= width else name[: width - 1] + "…"


def show(wall, error, kernels, options):
    total = sum(microseconds for _, microseconds in kernels) / CALLS
    print(f"{len(kernels) / CALLS:g} kernels sum to {total:.0f} µs; a call takes {wall:.0f} µs; error {error:.1e}")
    by_name = collections.defaultdict(list)
    for name, microseconds in kernels:
        by_name[shortened(name, options.width)].append(microseconds)
    ranked = sorted(by_name.items(), key=lambda item: -sum(item[1]))
    if rest := ranked[options.top :]:
        ranked[options.top :] = [(f"{len(rest)} others", [each for _, times in rest for each in times])]
    print(f"{'Count':>6} {'µs':>8} {'Each':>7} {'Share':>6}  Kernel")
    for name, times in ranked:
        spent = sum(times) / CALLS
        print(f"{len(times) / CALLS:6g} {spent:8.1f} {sum(times) / len(times):7.1f} {spent / total:6.1%}  {name}")
    for name, microseconds in kernels[len(kernels) - len(kernels) // CALLS :][: options.in_order]:
        print(f"{microseconds:15.1f}  {shortened(name, options.width)}")


def row(text):
    """The text, and what makes its entry."""
    name, batch, *settings = text.split(":")
    if name not in models.MODELS:
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(models.MODELS)}")
    options = dict(setting.split("=", 1) for setting in settings)
    for key, value in options.items():
        with contextlib.suppress(ValueError, SyntaxError):  # A bare word is a string.
            options[key] = ast.literal_eval(value)
    return text, partial(_Profiled, partial(models.make, name, int(batch)), partial(with_options, options=options))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=row, metavar="model:batch[:option=value...]")
    parser.add_argument("--top", type=int, default=15, help="kernels to list; the others share a line")
    parser.add_argument("--width", type=int, default=80, help="of a kernel's name")
    parser.add_argument("--in-order", type=int, nargs="?", default=0, const=40, help="also list the first launches")
    parser.add_argument("--report", action="store_true", help="print Stretto's report of each compile")
    parser.add_argument("--patience", type=float, default=180, help="seconds after which compiles are given up")
    options = parser.parse_args()
    print(platform(), flush=True)
    with workers() as start:
        started = [start(*each) for each in options.rows]
        running = [worker for worker in started if worker.wait()]
        for worker in running:
            worker.send("compile", os.sched_getaffinity(0))
        end = time.monotonic() + options.patience
        for worker in [worker for worker in running if worker.wait("compile", end - time.monotonic())]:
            print(f"\n{worker.label}", flush=True)
            if options.report:
                print(*worker.ask("report", seconds=PROFILE_SECONDS) or [], sep="\n")
            if found := worker.ask("profile", seconds=PROFILE_SECONDS):
                show(*found, options)
            worker.close()


if __name__ == "__main__":
    main()
