"""The build process: reads layer graphs from its parent, and writes the plan or the kernels of each to a file.

TensorRT can crash while it builds, and cannot be interrupted, so it never builds in the user's
process. The pickles on these pipes pass only between a process and its own child.
"""

import io
import os
import pickle
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import stretto.targets.tensorrt.build.emitters  # noqa: F401 (registers them)
from stretto.errors import BuildError, StrettoError
from stretto.targets.tensorrt.build.network import Network
from stretto.targets.tensorrt.build.rows import by_rows
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from stretto.targets.tensorrt.library import Library, capability, load
from stretto.targets.tensorrt.quirks.fences import fenced


def build(library: Library, builder: Any, graph: Graph, file: BinaryIO) -> None:
    """Write the plan to `file`. Any logged error is fatal: TensorRT drops some calls and builds on."""
    library.errors.take()
    network = Network(library, builder)
    safe = fenced(by_rows(graph))
    try:
        network.add_graph(safe)
    except BuildError as error:
        if error.layer is not None and safe.layers != graph.layers:
            error.layer = [layer.origin for layer in graph.layers].index(safe.layers[error.layer].origin)
        raise
    config = library.new_config(builder, quantized=network.quantized)
    if graph.dynamic:
        config.add_optimization_profile(network.profile)

    class Writer(library.api.IStreamWriter):  # type: ignore[name-defined,misc]
        failure: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # TensorRT would swallow it.
                self.failure = error
                return 0

    built = builder.build_serialized_network_to_stream(network.trt, config, writer := Writer())
    if writer.failure:
        raise StrettoError(
            f"The engine cannot be written to a temporary file ({writer.failure}). Set TMPDIR elsewhere."
        )
    if (logged := library.errors.take()) or not built:
        raise BuildError(logged or "TensorRT gave no plan and no reason")


def write_kernels(library: Library, builder: Any, graph: Graph, gpu: int, file: BinaryIO) -> None:
    """Write the kernels that the graph's plan compiles to on that GPU."""
    from cuda.bindings import driver  # noqa: PLC0415 (a plain build needs none)

    def open_gpu() -> Any:
        driver.cuInit(0)
        failure, device = driver.cuDeviceGet(gpu)
        if not failure:
            failure, context = driver.cuDevicePrimaryCtxRetain(device)
        if failure:  # TensorRT would take the first GPU instead.
            raise StrettoError(f"GPU {gpu} does not open: {failure.name}")
        return context

    with ThreadPoolExecutor() as threads:
        opened = threads.submit(open_gpu)
        build(library, builder, graph, plan := io.BytesIO())
    driver.cuCtxSetCurrent(opened.result())
    Context(loaded := LoadedPlan(plan.getvalue(), library.api.__name__))
    file.write(loaded.kernel_bytes())


def _answer(library: Library, builder: Any, graph: Graph, gpu: int | None, *, file: BinaryIO) -> None:
    if gpu is None:
        build(library, builder, graph, file)
    else:
        write_kernels(library, builder, graph, gpu, file)


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(module: str, plans: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever native code prints must stay out of the replies.
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    library = load(module)
    builder = library.api.Builder(library.logger)
    capability()  # The driver starts now, while the parent is still tracing.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        reply: StrettoError | None = None
        try:
            with open(plans, "wb", closefd=False) as file:
                _answer(library, builder, *pickle.load(requests), file=file)
        except BuildError as error:
            reply = BuildError(str(error), error.layer)
        except StrettoError as error:
            reply = StrettoError(str(error))
        except Exception:
            reply = StrettoError(f"The build process failed:\n{traceback.format_exc()}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
