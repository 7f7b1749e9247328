"""What a build process can be asked to do. Each job takes a `Bench`, and may write a large result to its file."""

import io
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import stretto.targets.tensorrt.build.emitters  # noqa: F401 (registers them)
from stretto.errors import BuildError, StrettoError, Unsupported
from stretto.graph.sizes import Expr
from stretto.targets.tensorrt.build.network import Network
from stretto.targets.tensorrt.build.rows import by_rows
from stretto.targets.tensorrt.execution import Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph, MalformedLayer
from stretto.targets.tensorrt.library import Library, capability
from stretto.targets.tensorrt.padding import NoRule, padded
from stretto.targets.tensorrt.padding.weights import with_weights_as_inputs
from stretto.targets.tensorrt.quirks.fences import fenced, kept_apart
from stretto.targets.tensorrt.quirks.lost_copies import with_no_lost_copy
from stretto.targets.tensorrt.quirks.rounding import with_rounded_operands
from stretto.targets.tensorrt.quirks.widening import widened_in_turn
from stretto.targets.tensorrt.step import Bucket, SharedWeight


@dataclass(frozen=True)
class Bench:
    library: Library
    builder: Any
    file: BinaryIO


def write_plan(
    bench: Bench,
    graph: Graph,
    shared: Sequence[SharedWeight] = (),
    workarounds: bool = True,
    names: Mapping[str, str] | None = None,
) -> None:
    """A logged error is fatal: TensorRT drops some calls and builds on. Only the self-test omits `workarounds`."""
    library = bench.library
    for index, layer in enumerate(graph.layers):
        if reason := library.cannot_run(layer, capability()):
            raise BuildError(reason, index)
    library.errors.take()
    network = Network(library, bench.builder, workarounds)
    safe = with_weights_as_inputs(fenced(widened_in_turn(by_rows(graph))) if workarounds else graph, shared)
    try:
        network.add_graph(safe, names)
    except BuildError as error:
        if error.layer is not None and safe.layers != graph.layers:
            error.layer = [layer.origin for layer in graph.layers].index(safe.layers[error.layer].origin)
        raise
    config = library.new_config(bench.builder, quantized=network.quantized)
    if graph.dynamic:
        config.add_optimization_profile(network.profile)

    class Writer(library.api.IStreamWriter):  # type: ignore[name-defined,misc]
        failure: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return bench.file.write(data)
            except OSError as error:  # TensorRT would swallow it.
                self.failure = error
                return 0

    built = bench.builder.build_serialized_network_to_stream(network.trt, config, writer := Writer())
    if writer.failure:
        raise StrettoError(
            f"The engine cannot be written to a temporary file ({writer.failure}). Set TMPDIR elsewhere."
        )
    if (logged := library.build_error(built)) or not built:
        raise BuildError(logged or "TensorRT gave no plan and no reason")


def _plan(bench: Bench, graph: Graph, shared: Sequence[SharedWeight] = ()) -> bytes:
    write_plan(replace(bench, file=(plan := io.BytesIO())), graph, shared)
    return plan.getvalue()


def _open_gpu() -> Any:
    """The one that this process was started for, which is the first that it sees."""
    from cuda.bindings import driver  # noqa: PLC0415 (a plain build needs none)

    driver.cuInit(0)
    failure, device = driver.cuDeviceGet(0)
    if not failure:
        failure, context = driver.cuDevicePrimaryCtxRetain(device)
    if failure:
        raise StrettoError(f"The GPU does not open: {failure.name}")
    return lambda: driver.cuCtxSetCurrent(context)


def _kernels(bench: Bench, plan: bytes) -> bytes:
    Context(loaded := LoadedPlan(plan, bench.library.api.__name__))
    return loaded.kernel_bytes()


def compile_kernels(bench: Bench, graph: Graph) -> bytes:
    """The kernels that the graph's plan compiles to on the GPU."""
    with ThreadPoolExecutor() as threads:
        opened = threads.submit(_open_gpu)
        plan = _plan(bench, graph)
    opened.result()()
    return _kernels(bench, plan)


def build_bucket(
    bench: Bench,
    graph: Graph,
    shared: Sequence[SharedWeight],
    true: Sequence[Expr],
    bucket: Bucket,
    on_gpu: bool,
    cautious: bool,
) -> Bucket:
    """The bucket with its plan, and `on_gpu`, with its kernels too. A `cautious` one has fewer fusions."""
    with ThreadPoolExecutor() as threads:
        opened = threads.submit(_open_gpu) if on_gpu else None
        try:
            if bucket.plan:
                plan = zlib.decompress(bucket.plan)
            else:
                static = with_rounded_operands(padded(graph, bucket.ranges, true) if true else graph)
                plan = with_no_lost_copy(
                    partial(_plan, bench, shared=shared), kept_apart(static) if cautious else static
                )
        except (NoRule, Unsupported, MalformedLayer, ZeroDivisionError) as error:
            raise BuildError(f"its layers do not fit together at these sizes ({error})") from error
    if opened:
        opened.result()()
    kernels = _kernels(bench, plan) if opened else b""
    return Bucket(bucket.ranges, bucket.listed, bucket.plan or zlib.compress(plan, 1), kernels)
