"""Times each layer of an engine, as TensorRT has fused them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stretto.targets.tensorrt.execution import Context, LoadedPlan


def layer_times(
    plan: LoadedPlan,
    context: Context,
    buffers: tuple[Sequence[int], Sequence[int], tuple[int, int]],
    stream: int,
    runs: int,
) -> dict[str, list[float]]:
    """Each layer's milliseconds in each run. `buffers` are as for `launch`; the context is of no use afterwards."""
    times: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    run = 0

    class Profiler(plan.library.api.IProfiler):  # type: ignore[name-defined,misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            times[name][run] += milliseconds

    context.launch(*buffers, stream)  # The first run may compile kernels.
    profiler: Any = Profiler()
    context.profile_with(profiler)
    while run < runs:
        context.launch(*buffers, stream)  # With a profiler, this waits for the GPU.
        run += 1
    return dict(times)
