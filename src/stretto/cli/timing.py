"""`stretto bench`, and the time of each layer for `stretto inspect --profile`."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.progress import track

from stretto import compat
from stretto.cli import arrays, models
from stretto.cli.commands import load
from stretto.cli.console import Output, table
from stretto.compiled import CompiledModule, runner_of
from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Point
from stretto.program.ports import as_call
from stretto.runtime.calls import copied
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.loading import EngineCall, Loader
from stretto.runtime.mixed import PartsContext
from stretto.runtime.plans import Plan, Runnable
from stretto.runtime.staging import Route, Staged
from stretto.runtime.stopwatch import seconds_of
from stretto.runtime.workspace import Workspace
from stretto.targets.kernels.kernel import name_of
from stretto.targets.tensorrt.execution import Context
from stretto.targets.tensorrt.profile import layer_times
from stretto.targets.tensorrt.step import EngineStep
from stretto.verification import samples
from stretto.verification.source import runnable

WARM_UP_CALLS = 10
PROFILE_RUNS = 20


def need_gpu(what: str) -> None:
    if not torch.cuda.is_available():
        raise StrettoError(f"{what} times engines on a GPU, and there is no usable one. `stretto doctor` says why.")


def _latency(call: Callable[[], object], count: int) -> dict[str, float]:
    """Milliseconds from a call until the GPU has finished it."""
    times = []
    for _ in range(WARM_UP_CALLS + count):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    median, p90, p99 = np.percentile(times[WARM_UP_CALLS:], [50, 90, 99]).tolist()
    return {"median_ms": median, "p90_ms": p90, "p99_ms": p99}


def bench_model(
    out: Output, file: Path, inputs: Sequence[str], count: int, against: str | None, allow_ops: Sequence[str]
) -> None:
    need_gpu("`stretto bench`")
    fast = load(out, file, allow_ops)
    signature = runner_of(fast).program.signature
    source = against and runnable(models.load(against).source, signature).module.to(runner_of(fast).device)
    if inputs:
        calls = {"given": arrays.read_call(out, signature, inputs)}
    else:
        calls = {
            label: samples.sample(signature, point) for label, point in samples.points(runner_of(fast).program).items()
        }
    rows = []
    quiet = not out.stderr.is_terminal
    for label, leaves in track(calls.items(), "Timing", console=out.stderr, transient=True, disable=quiet):
        args, kwargs = as_call(signature, copied(leaves, runner_of(fast).device))
        row = {"label": label, "inputs": samples.describe_call(signature, leaves)}
        with torch.no_grad():
            times = _latency(partial(fast, *args, **kwargs), count)
            if isinstance(source, torch.nn.Module):
                times["pytorch_median_ms"] = _latency(partial(source, *args, **kwargs), count)["median_ms"]
        rows.append(row | times)
    gpu, headings = torch.cuda.get_device_name(runner_of(fast).device), ["Shapes", "Inputs", "Median", "p90", "p99"]
    shown = ([f"{cell:.3f} ms" if isinstance(cell, float) else cell for cell in row.values()] for row in rows)
    out.result(
        {"gpu": gpu, "tensorrt": fast.report.tensorrt, "calls": count, "results": rows},
        f"{gpu}; {fast.report.tensorrt}; {count} calls at each shape",
        table(headings + ["PyTorch median"] * bool(against), shown),
    )


def _layer_times(staged: Staged, workspace: Workspace) -> dict[str, float]:
    def medians(context: Runnable, enqueue: Callable[[], object]) -> dict[str, float]:
        assert isinstance(context, Context)
        times = layer_times(context, staged.plan.loaded.library, enqueue, PROFILE_RUNS)
        return {name: statistics.median(runs) for name, runs in times.items()}

    def on_current_stream(enqueue: Callable[[int], object], count: int = 1) -> Callable[[], object]:
        return lambda: [enqueue(compat.raw_stream(workspace.index)) for _ in range(count)]

    if not isinstance(context := staged.context, PartsContext):
        return medians(context, staged.enqueue)
    found: dict[str, float] = {}
    for number, (part, enqueue) in enumerate(context.steps(staged.reads, staged.writes, staged.scratch)):
        if isinstance(part, Plan):
            found |= medians(context.engines[part], on_current_stream(enqueue))
        else:
            graph = CudaGraph(on_current_stream(enqueue, PROFILE_RUNS), workspace.capture_stream)
            found[f"Own kernel {number}: {name_of(part)}"] = 1e3 * seconds_of([graph])[0] / PROFILE_RUNS
    return found


def profile(fast: CompiledModule, leaves: list[Any]) -> dict[EngineStep, dict[str, float]]:
    """For each engine that a call runs, the median milliseconds of each layer of the bucket that takes the call."""
    program, device = runner_of(fast).program, runner_of(fast).device
    point = program.signature.bind(leaves)
    variant = next((v for v in program.variants if sizes.evaluate(v.condition, point)), None)
    if variant is None:
        raise StrettoError(f"The model cannot run at {point}. Give inputs of other sizes.")
    found: dict[EngineStep, dict[str, float]] = {}

    def start(step: EngineStep) -> EngineCall:
        def call(inputs: Sequence[torch.Tensor], at: Point, key: object) -> list[torch.Tensor]:
            plan = runner_of(fast).tables[step].plan_for(at)
            staged = Staged(plan, plan.context(), at, workspace := Workspace(device))
            results = Route(staged, at)(inputs)
            found[step] = _layer_times(staged, workspace)
            torch.cuda.synchronize(device)
            return results

        return call

    Loader(runner_of(fast).state, device)(variant, start)(copied(leaves, device), point, None)
    return found
