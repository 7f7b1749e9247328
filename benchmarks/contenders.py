"""Each way of running a model. A contender takes a model and inputs, and gives named calls that take such inputs."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch


class AllExperts(torch.nn.Module):
    """A mixture of experts as two dense products, in which the experts that a token did not choose weigh nothing."""

    def __init__(self, experts):
        super().__init__()
        self.count, self.activation = len(experts.down_proj), experts.act_fn
        gate, up = experts.gate_up_proj.chunk(2, dim=1)
        self.gate_up = torch.nn.Parameter(torch.cat([gate, up]).flatten(0, 1))
        self.down = torch.nn.Parameter(experts.down_proj.transpose(0, 1).flatten(1))

    def forward(self, x, chosen, weights):
        hits = chosen[..., None] == torch.arange(self.count, device=x.device)
        shares = (hits.to(x.dtype) * weights[..., None].to(x.dtype)).sum(1)
        gate, up = torch.nn.functional.linear(x, self.gate_up).chunk(2, dim=1)
        hidden = (self.activation(gate) * up).unflatten(1, (self.count, -1)) * shares[..., None]
        return torch.nn.functional.linear(hidden.flatten(1), self.down)


def with_dense_experts(model):
    """For peers in fp16. TensorRT has no grouped product, and PyTorch's reads the groups' sizes on the host."""
    for module in list(model.modules()):
        if hasattr(getattr(module, "experts", None), "gate_up_proj"):
            module.experts = AllExperts(module.experts)
    return model


def with_inductor(model, freezing=True, **options):
    from torch._inductor import config

    config.freezing = freezing
    config.compile_threads = min(4, len(os.sched_getaffinity(0)))  # Other compiles share the host.
    return torch.compile(model, **options)


def eager(model, inputs):
    return {"eager": model}


def torch_compile(model, inputs):
    return {"torch.compile": with_inductor(with_dense_experts(model), mode="reduce-overhead")}


def max_autotune(model, inputs):
    return {"max-autotune": with_inductor(with_dense_experts(model), mode="max-autotune")}


def grouped_bf16(model, inputs):
    """For a mixture of experts: bf16 is the only dtype in which PyTorch's grouped product can join a CUDA graph."""
    for parameter in model.parameters():  # Not the buffers, as rotary frequencies need their digits.
        parameter.data = parameter.data.bfloat16()
    return {"torch.compile, bf16": with_inductor(model, mode="reduce-overhead")}


def torch_tensorrt(model, inputs):
    import torch_tensorrt as peer

    exported = torch.export.export(with_dense_experts(model), inputs)
    compiled = peer.dynamo.compile(exported, list(inputs), use_explicit_typing=True)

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
        torch.onnx.export(with_dense_experts(model), inputs, path, dynamo=True, verbose=False)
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

    check, spans = stretto.api.checked, []

    def timed_check(*arguments):
        start = time.monotonic()
        result = check(*arguments)
        spans.append((start, time.monotonic()))
        return result

    with mock.patch.object(stretto.api, "checked", timed_check):
        fast = stretto.compile(model, inputs)
    fast.check_spans = spans
    return {"Stretto": fast}


def tensorrt_only(model, inputs):
    import stretto

    return {"TensorRT only": stretto.compile(model, inputs, kernels=False)}


def baseline(model, inputs, folder):
    """The Stretto whose package is in `folder`."""
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    import stretto

    fast = stretto.compile(model, inputs)
    if not Path(found := stretto.__file__).is_relative_to(folder):
        raise RuntimeError(f"The baseline is to come from {folder}, but {found} was imported.")
    return {"baseline": fast}


def stretto_in(model, inputs, precision):
    import stretto

    fast = stretto.compile(model, inputs, precision=precision, calibration=[inputs])
    return {precision: fast}


def fp8(model, inputs):
    return stretto_in(model, inputs, "fp8")


def with_small_weights(model, inputs, name, config):
    """Its error includes that of the rounded weights."""
    from torchao.quantization import quantize_

    import stretto

    quantize_(model.requires_grad_(False), config)
    alone = stretto.compile(model, inputs, kernels=False)
    return {name: stretto.compile(model, inputs), f"{name}, TensorRT only": alone}


def int8_weights(model, inputs):
    from torchao.quantization import Int8WeightOnlyConfig

    return with_small_weights(model, inputs, "int8 weights", Int8WeightOnlyConfig())


def int4_weights(model, inputs):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    return with_small_weights(model, inputs, "int4 weights", IntxWeightOnlyConfig(torch.int4, PerGroup(128)))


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
    fast = stretto.compile(model, inputs, shapes=shapes, specialize=specialize)
    return {"Stretto, dynamic" + ", listed" * listed: fast}


DYNAMIC = [partial(stretto_dynamic, listed=False), partial(stretto_dynamic, listed=True)]
USUAL = [eager, torch_compile, max_autotune, grouped_bf16, torch_tensorrt, onnx, stretto]
BY_NAME = {contender.__name__: contender for contender in (*USUAL, tensorrt_only, fp8, int8_weights, int4_weights)}
EFFORT = {"eager": 0, "torch_compile": 3, "max_autotune": 10, "grouped_bf16": 4, "int8_weights": 6, "int4_weights": 6}
"""A guess at how long each compiles, where any other takes 2. It only decides who starts first."""
