"""Times one ONNX file through Stretto, and through TensorRT's own parser.

    python -m benchmarks.onnx_parser [model.onnx] [--shape NAME=SIZES ...]

With no file, it exports a ResNet-50 in float16 with seeded random weights. `--shape` is as in `stretto compile`. Both
sides build for the sizes that it is tuned for, in the file's own dtypes. The parser's engine is replayed from a bare
CUDA graph, which copies the inputs in and checks nothing. Errors are against the translated model in eager PyTorch.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import stretto
from benchmarks.timing import DEVICE, GPU, latency, platform, relative_error, worst
from stretto.cli import models
from stretto.frontends import onnx
from stretto.graph import sizes


def exported(folder):
    import torchvision

    path, model = Path(folder, "resnet50.onnx"), torchvision.models.resnet50().eval().half()
    torch.onnx.export(model.to(DEVICE), (torch.zeros(8, 3, 224, 224, device=DEVICE).half(),), path, dynamo=False)
    return path


def example(path, words):
    """Noise for floats, and ones, which are valid tokens and masks, for the rest."""
    model = models.load(str(path))
    shapes = models.parse_shapes(words, model) if words else None
    inputs = {}
    for spec in onnx.prepare(model.source, (), None, None, shapes).signature.inputs:
        make = torch.randn if spec.dtype.is_floating_point else torch.ones
        inputs[spec.name] = make([sizes.tuned(size) for size in spec.shape], dtype=spec.dtype, device=DEVICE)
    return inputs


def parsed_plan(path, inputs):
    """The plan, its logger, and the names of the outputs."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise SystemExit(f"TensorRT's parser refuses the file: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(tensor.name, *[tuple(inputs[tensor.name].shape)] * 3)
    config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise SystemExit("TensorRT does not build what its parser read.")
    return plan, logger, [network.get_output(index).name for index in range(network.num_outputs)]


def with_parser(path, inputs, expected):
    import tensorrt_rtx as trt

    plan, logger, names = parsed_plan(path, inputs)
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    buffers = [x.clone() for x in inputs.values()]
    outputs = tuple(torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in expected)
    for name, x in inputs.items():
        context.set_input_shape(name, tuple(x.shape))
    for name, x in zip([*inputs, *names], [*buffers, *outputs], strict=True):
        context.set_tensor_address(name, x.data_ptr())
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    if not context.execute_async_v3(stream.cuda_stream):
        raise SystemExit("The parser's engine does not run.")
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)

    def call(*given, keep_alive=(logger, runtime, engine, context)):
        for buffer, x in zip(buffers, given, strict=True):
            buffer.copy_(x)
        graph.replay()
        return outputs

    return call


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--shape", "-s", action="append", default=[])
    options = parser.parse_args()
    if not GPU:
        parser.error("This benchmark needs a GPU.")
    torch.manual_seed(0)
    print(platform())
    with tempfile.TemporaryDirectory() as folder:
        path = options.model or exported(folder)
        inputs = example(path, options.shape)
        given = tuple(inputs.values())
        expected = as_tuple(onnx.load(path).to(DEVICE)(*given))
        calls = {"Stretto": stretto.compile(path, given), "TensorRT's parser": with_parser(path, inputs, expected)}
    print(path.name, {name: list(x.shape) for name, x in inputs.items()})
    for label, call in calls.items():
        error = worst(map(relative_error, as_tuple(call(*given)), expected))
        print(f"{label:18} {latency(call, given, seconds=1):7.3f} ms, error {error:.1e}")


if __name__ == "__main__":
    main()
