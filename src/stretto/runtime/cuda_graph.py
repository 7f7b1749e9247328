"""CUDA graphs, straight from the driver.

PyTorch's own would capture on a stream from its shared pool and lock its random generator
meanwhile, which breaks other threads.
"""

import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from stretto.errors import StrettoError


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise StrettoError(f"CUDA failed with {result[0].name}. If this recurs, compile with `cuda_graphs=False`.")
    return result[-1]


class CudaGraph:
    """What `enqueue(stream)` launches, recorded and not run. Needs a current CUDA context."""

    def __init__(self, enqueue: Callable[[int], None]) -> None:
        stream = _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            _checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue(int(stream))
            finally:
                ended = driver.cuStreamEndCapture(stream)
        finally:
            driver.cuStreamDestroy(stream)
        graph = _checked(ended)
        instantiated = driver.cuGraphInstantiate(graph, 0)
        driver.cuGraphDestroy(graph)
        self._executable = _checked(instantiated)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def launch(self, stream: int) -> None:
        _checked(driver.cuGraphLaunch(self._executable, stream))
