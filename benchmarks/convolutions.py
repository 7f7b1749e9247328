"""cuDNN's fused convolutions against Stretto, on ResNet-50 and MobileNetV3 in fp16.

python -m benchmarks.convolutions [--models resnet50] [--batches 1 32]

Batch norms are folded, tensors are channels-last, cuDNN times its algorithms, and the whole net is one CUDA graph.
Each convolution takes the faster of two forms: cuDNN's own epilogue, which PyTorch offers for bias, residual and ReLU,
or a bare convolution and one Triton kernel. `benchmarks.cudnn_layers` tries 8 bits.
"""

import argparse
import collections
import copy
import math
import operator
from functools import partial

import torch
import triton
import triton.language as tl
from torch.fx.experimental.optimization import fuse

from benchmarks import contenders, models
from benchmarks.race import race
from benchmarks.speed import gains, ratios, tables
from benchmarks.timing import platform, replayed_microseconds

ACTIVATIONS = {torch.nn.ReLU: "relu", torch.nn.Hardswish: "hardswish", torch.nn.Hardsigmoid: "hardsigmoid"}
BLOCK = 1024


@triton.jit
def _epilogue(y, bias, residual, size, channels: tl.constexpr, activation: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(y + at, at < size).to(tl.float32) + tl.load(bias + at % channels).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, at < size).to(tl.float32)
    if activation == "relu":
        value = tl.maximum(value, 0.0)
    elif activation == "hardswish":
        value *= tl.minimum(tl.maximum(value / 6 + 0.5, 0.0), 1.0)
    elif activation == "hardsigmoid":
        value = tl.minimum(tl.maximum(value / 6 + 0.5, 0.0), 1.0)
    tl.store(y + at, value, at < size)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


class Fused(torch.nn.Module):
    """A convolution, its bias, a residual and an activation. The first call chooses how they run."""

    def __init__(self, convolution, activation):
        super().__init__()
        self.convolution, self.activation, self.form = convolution, activation, None
        self.geometry = convolution.stride, convolution.padding, convolution.dilation, convolution.groups

    def in_cudnn(self, x, residual):
        weight, bias = self.convolution.weight, self.convolution.bias
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, bias, *self.geometry)

    def in_triton(self, x, residual):
        y, bias = channels_last(torch.conv2d(x, self.convolution.weight, None, *self.geometry)), self.convolution.bias
        if bias is not None:
            _epilogue[(triton.cdiv(y.numel(), BLOCK),)](y, bias, residual, y.numel(), len(bias), self.activation, BLOCK)
        return y

    def choose(self, x, residual):
        if self.activation != "relu":
            return self.in_triton
        times = {}
        for form in (self.in_cudnn, self.in_triton):
            try:
                times[form] = replayed_microseconds(partial(form, x, residual))
            except RuntimeError as error:
                print(f"{self.convolution} fails {form.__name__}: {str(error)[:200]}", flush=True)
                times[form] = math.inf
        return min(times, key=times.get)

    def forward(self, x, residual=None):
        residual = None if residual is None else channels_last(residual)
        self.form = self.form or self.choose(x, residual)
        return self.form(x, residual)


def with_epilogues(model):
    """A float32 copy in which each convolution is a `Fused`, with its batch norm and whatever else it can take in."""
    net = fuse(copy.deepcopy(model).float(), inplace=True)

    def module(node):
        return net.get_submodule(node.target) if node and node.op == "call_module" else None

    def only_user(node):
        return next(iter(node.users)) if len(node.users) == 1 else None

    # Backwards, so that where two convolutions meet in a sum, the later one takes it.
    for node in reversed([node for node in net.graph.nodes if isinstance(module(node), torch.nn.Conv2d)]):
        convolution, last, arguments = module(node), node, [node.args[0]]
        user = only_user(node)
        if user and user.target in (operator.add, operator.iadd):
            arguments += [other for other in user.args if other is not node]
            last, user = user, only_user(user)
        elif isinstance(taker := module(user), Fused) and user.args[1:] == (node,):
            taker.convolution.bias.data += convolution.bias
            convolution.bias = None
        if activation := ACTIVATIONS.get(type(module(user))):
            last = user
        net.add_submodule(name := f"fused_{node.name}", Fused(convolution, activation or "none"))
        with net.graph.inserting_after(last):
            last.replace_all_uses_with(net.graph.call_module(name, tuple(arguments)))
        for old in dict.fromkeys([last, only_user(node) if last is not node else node, node]):
            net.graph.erase_node(old)
    net.delete_all_unused_submodules()
    net.recompile()
    return net


def cudnn(model, inputs):
    """As the ONNX peer does, a call copies its input in and checks nothing. That copy also changes the layout."""
    torch.backends.cudnn.benchmark = True
    net = with_epilogues(model).half().to(memory_format=torch.channels_last)
    buffer = inputs[0].clone(memory_format=torch.channels_last)
    net(buffer)
    forms = collections.Counter(each.form.__name__ for each in net.modules() if isinstance(each, Fused))
    print(f"{type(model).__name__}, batch {len(buffer)}: epilogues {dict(forms)}", flush=True)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        net(buffer)
    with torch.cuda.graph(graph, stream=stream):
        output = net(buffer)

    def call(x, keep_alive=net):
        buffer.copy_(x)
        graph.replay()
        return output

    return {"cuDNN, graph": call}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["resnet50", "mobilenet_v3"]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--patience", type=float, default=45, help="seconds after which a compile is given up")
    options = parser.parse_args()
    print(f"{platform()}; cuDNN {torch.backends.cudnn.version()}", flush=True)
    entries = [
        (f"{name}, batch {batch}", partial(models.make, name, batch), contender)
        for name in options.models
        for batch in options.batches
        for contender in (cudnn, contenders.stretto)
    ]
    results = race(entries, patience=options.patience)
    speeds = gains("Stretto's speed over cuDNN's", ratios(results, "milliseconds", ["cuDNN, graph"]))
    print(tables(results), "", *speeds, sep="\n")


if __name__ == "__main__":
    main()
