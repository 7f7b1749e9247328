"""Each way of running a model. A contender takes a model and inputs, and gives named calls that take such inputs."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.timing import timed


def with_inductor(model, freezing=True, **options):
    from torch._inductor import config

    config.freezing = freezing
    config.compile_threads = min(4, len(os.sched_getaffinity(0)))  # Other compiles share the host.
    return torch.compile(model, **options)


def torch_compile(model, inputs):
    return {"torch.compile": with_inductor(model, mode="reduce-overhead"), "eager": model}


def torch_tensorrt(model, inputs):
    import torch_tensorrt as peer

    compiled = peer.dynamo.compile(torch.export.export(model, inputs), list(inputs), use_explicit_typing=True)

    def call(cuda_graphs, *given):
        if peer.runtime.get_cudagraphs_mode() != cuda_graphs:
            peer.runtime.set_cudagraphs_mode(cuda_graphs)
        return compiled(*given)

    return {"Torch-TensorRT": partial(call, False), "Torch-TensorRT, graphs": partial(call, True)}


def onnx(model, inputs):
    """ONNX into the same TensorRT, replayed from a bare CUDA graph. It copies inputs in, and checks nothing."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(model, inputs, path, dynamo=True, verbose=False)
        if not parser.parse_from_file(path):
            raise RuntimeError(str(parser.get_error(0)))
        plan = builder.build_serialized_network(network, builder.create_builder_config())
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    output = torch.empty(tuple(network.get_output(0).shape), dtype=torch.float16, device="cuda")
    buffers = [x.clone() for x in inputs]
    for index, tensor in enumerate(buffers):
        context.set_tensor_address(network.get_input(index).name, tensor.data_ptr())
    context.set_tensor_address(network.get_output(0).name, output.data_ptr())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    context.execute_async_v3(stream.cuda_stream)
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)

    def call(*given, keep_alive=(runtime, engine, context)):
        for buffer, x in zip(buffers, given, strict=True):
            buffer.copy_(x)
        graph.replay()
        return output

    return {"ONNX, graph": call}


def stretto(model, inputs):
    """It also times the check of the trace, which is part of every compile."""
    import stretto.api

    check, spent = stretto.api.checked, []

    def timed_check(*arguments):
        result, milliseconds = timed(check, arguments)
        spent.append(milliseconds / 1e3)
        return result

    with mock.patch.object(stretto.api, "checked", timed_check):
        fast = stretto.compile(model, inputs, fallback=False)
    fast.check_seconds = sum(spent)
    return {"Stretto": fast}


def baseline(model, inputs, folder):
    """The Stretto whose package is in `folder`."""
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    import stretto

    fast = stretto.compile(model, inputs, fallback=False)
    if not Path(found := stretto.__file__).is_relative_to(folder):
        raise RuntimeError(f"The baseline is to come from {folder}, but {found} was imported.")
    return {"baseline": fast}


def stretto_in(model, inputs, precision):
    import stretto

    fast = stretto.compile(model, inputs, precision=precision, calibration=[inputs], fallback=False)
    return {precision: fast}


def stretto_tuned(model, inputs):
    import stretto

    fast = stretto.compile(model, inputs, tune=True)
    print(*fast.report.notes, sep="\n", flush=True)
    return {"tuned": fast}


def stretto_dynamic(model, inputs, listed):
    """For a text model: any batch and length, with or without a static engine for the size in hand."""
    import stretto

    batch, length = inputs[0].shape
    specialize = [{"batch": batch, "length": length}] if listed else False
    shapes = ["batch=1..32,length=2..512", "batch,length"]
    fast = stretto.compile(model, inputs, shapes=shapes, specialize=specialize, fallback=False)
    return {"Stretto, dynamic" + ", listed" * listed: fast}


DYNAMIC = [partial(stretto_dynamic, listed=False), partial(stretto_dynamic, listed=True)]
BY_NAME = {contender.__name__: contender for contender in (torch_compile, torch_tensorrt, onnx, stretto)}
