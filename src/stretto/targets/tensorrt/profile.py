"""Times each layer of an engine, as TensorRT has fused them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from stretto.targets.tensorrt.execution import Context
from stretto.targets.tensorrt.library import Library


def layer_times(context: Context, library: Library, launch: Callable[[], object], runs: int) -> dict[str, list[float]]:
    """Each layer's milliseconds in each `launch` of a context that has run once. It is of no use afterwards."""
    times: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    run = 0

    class Profiler(library.api.IProfiler):  # type: ignore[name-defined,misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            times[name][run] += milliseconds

    profiler: Any = Profiler()
    context.profile_with(profiler)
    while run < runs:
        launch()  # With a profiler, this waits for the GPU.
        run += 1
    return dict(times)
