"""Each way of running a model. A contender takes a model and inputs, and gives named calls."""

import tempfile
from functools import partial
from pathlib import Path

import torch


def torch_compile(model, inputs):
    from torch._inductor import config

    config.freezing = True
    config.compile_threads = 2  # A dozen compiles share the host.
    compiled = torch.compile(model, mode="reduce-overhead")
    return {"torch.compile": lambda: compiled(*inputs), "eager": lambda: model(*inputs)}


def torch_tensorrt(model, inputs):
    import torch_tensorrt as peer

    compiled = peer.dynamo.compile(torch.export.export(model, inputs), list(inputs), use_explicit_typing=True)

    def call(cuda_graphs):
        if peer.runtime.get_cudagraphs_mode() != cuda_graphs:
            peer.runtime.set_cudagraphs_mode(cuda_graphs)
        return compiled(*inputs)

    return {"Torch-TensorRT": lambda: call(False), "Torch-TensorRT, graphs": lambda: call(True)}


def onnx(model, inputs):
    """ONNX into the same TensorRT, replayed from a bare CUDA graph: no checks and no copies."""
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
    for index, tensor in enumerate(inputs):
        context.set_tensor_address(network.get_input(index).name, tensor.data_ptr())
    context.set_tensor_address(network.get_output(0).name, output.data_ptr())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    context.execute_async_v3(stream.cuda_stream)
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)

    def call(keep_alive=(runtime, engine, context, inputs)):
        graph.replay()
        return output

    return {"ONNX, graph": call}


def stretto(model, inputs):
    import stretto

    fast = stretto.compile(model, inputs, fallback=False)
    return {"Stretto": lambda: fast(*inputs)}


def stretto_in(model, inputs, precision):
    import stretto

    fast = stretto.compile(model, inputs, precision=precision, calibration=[inputs], fallback=False)
    return {precision: lambda: fast(*inputs)}


def stretto_tuned(model, inputs):
    import stretto

    fast = stretto.compile(model, inputs, tune=True)
    print(*fast.report.notes, sep="\n", flush=True)
    return {"tuned": lambda: fast(*inputs)}


def stretto_dynamic(model, inputs, listed):
    """For a text model: any batch and length, with or without a static engine for the size in hand."""
    import stretto

    batch, length = inputs[0].shape
    specialize = [{"batch": batch, "length": length}] if listed else False
    shapes = ["batch=1..32,length=2..512", "batch,length"]
    fast = stretto.compile(model, inputs, shapes=shapes, specialize=specialize, fallback=False)
    return {"Stretto, dynamic" + ", listed" * listed: lambda: fast(*inputs)}


DYNAMIC = [partial(stretto_dynamic, listed=False), partial(stretto_dynamic, listed=True)]
PEERS = [torch_compile, torch_tensorrt, onnx]
