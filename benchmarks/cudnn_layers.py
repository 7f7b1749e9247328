"""ResNet-50's convolutions with their epilogues through cuDNN's graph API, in fp16, INT8 and FP8, beside their floors.

python -m benchmarks.cudnn_layers [--batch 32] [--seconds 20]

It needs the package nvidia-cudnn-frontend. Processes build plans side by side for `--seconds`. Then each plan is
checked against float32 and timed alone, and the fastest right one counts. The sums flatter cuDNN: they leave out
the pools, the classifier and the first cast, a residual needs no scale of its own, and a layer that is replayed by
itself finds more in the cache than it would in the net.
"""

import argparse
import collections
import itertools
import math
import os
import time
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.convolutions import Fused, channels_last, with_epilogues
from benchmarks.timing import DEVICE, platform, relative_error, replayed_microseconds
from benchmarks.workers import workers

DTYPES = {"fp16": torch.float16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
FORMS = {
    "fp16": [(None, "FLOAT")],
    "int8": [("channel", "FLOAT"), ("channel", "INT32"), ("tensor", "FLOAT")],
    "fp8": [("channel", "FLOAT"), ("tensor", "FLOAT")],
}
"""What has a scale of its own, and the type in which sums leave the convolution. Engines differ in what they take."""
SPREAD = 16
"""The standard deviation of inputs and outputs, which fits all three types."""
WRONG = 0.08
"""FP8's rounding of the output alone is about a third of that."""
MOST_PLANS = 12
CELL_SECONDS = 10


class Layer(NamedTuple):
    batch: int
    side: int
    inputs: int
    outputs: int
    window: int
    stride: int
    bias: bool
    residual: bool
    relu: bool

    def __str__(self):
        epilogue = "".join(f", {name}" for name in ("bias", "residual", "relu") if getattr(self, name))
        return f"{self.inputs} to {self.outputs} at {self.side}, {self.window}x{self.window}/{self.stride}{epilogue}"

    @property
    def output_shape(self):
        return self.batch, self.outputs, self.side // self.stride, self.side // self.stride

    @property
    def operations(self):
        return 2 * math.prod(self.output_shape) * self.inputs * self.window**2

    @property
    def elements(self):
        """Those that must be read or written."""
        pixels = (self.side // self.stride if self.window == 1 else self.side) ** 2
        operands = self.inputs * (self.batch * pixels + self.outputs * self.window**2)
        return operands + math.prod(self.output_shape) * (1 + self.residual)


def resnet_layers(batch):
    """Each distinct convolution, and how often it occurs."""
    import torchvision

    found = collections.Counter()

    def note(fused, x, residual):
        c = fused.convolution
        sizes = batch, x.shape[2], c.in_channels, c.out_channels, c.kernel_size[0], c.stride[0]
        found[Layer(*sizes, c.bias is not None, residual is not None, fused.activation == "relu")] += 1
        return c(x)

    net = with_epilogues(torchvision.models.resnet50().eval())
    for module in net.modules():
        if isinstance(module, Fused):
            module.form = partial(note, module)
    net(torch.zeros(1, 3, 224, 224))
    return found


def rounded(x, dtype):
    return channels_last(x if dtype.is_floating_point else x.round().clamp(-128, 127)).to(dtype)


class Cell:
    """One layer in one precision: its tensors, and the plans built so far."""

    def __init__(self, layer, precision, handle):
        self.layer, self.precision, self.handle, dtype = layer, precision, handle, DTYPES[precision]
        random, eight_bits = partial(torch.randn, device=DEVICE), dtype.itemsize == 1
        multiple = 16 if eight_bits else 4  # Tensor cores take no fewer channels, so the stem's are padded.
        inputs = -(-layer.inputs // multiple) * multiple
        self.scale = 1 / (SPREAD * math.sqrt(inputs) * layer.window) if eight_bits else 1.0
        weight = random(layer.outputs, inputs, layer.window, layer.window) / (math.sqrt(inputs) * layer.window)
        self.x = rounded(random(layer.batch, inputs, layer.side, layer.side) * SPREAD, dtype)
        self.weight = rounded(weight / self.scale, dtype)
        self.bias = random(1, layer.outputs, 1, 1).to(torch.float32 if eight_bits else dtype) * SPREAD
        self.residual = rounded(random(layer.output_shape) * SPREAD, dtype) if layer.residual else None
        self.y = torch.empty(layer.output_shape, dtype=dtype, device=DEVICE, memory_format=torch.channels_last)
        self.plans, self.failure, self.untried = [], "no plan was built in time", self.candidates()

    def expected(self):
        y = torch.conv2d(self.x.float(), self.weight.float(), None, self.layer.stride, self.layer.window // 2)
        y = y * self.scale + self.bias.float() * self.layer.bias + (self.residual.float() if self.layer.residual else 0)
        return y.relu() if self.layer.relu else y

    def describe(self, scaled, sums):
        """A graph, and the tensor behind each of its inputs and its output."""
        import cudnn

        layer, types, bound = self.layer, cudnn.data_type, {}
        graph = cudnn.pygraph(intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=self.handle)

        def strides(x):  # PyTorch's own are arbitrary on axes of size 1, from which cuDNN reads the layout.
            _, channels, height, width = x.shape
            return [height * width * channels, 1, width * channels, channels]

        def given(x):
            bound[tensor := graph.tensor(dim=list(x.shape), stride=strides(x), data_type=x.dtype)] = x
            return tensor

        y = graph.conv_fprop(
            image=given(self.x),
            weight=given(self.weight),
            padding=[layer.window // 2] * 2,
            stride=[layer.stride] * 2,
            dilation=[1, 1],
            compute_data_type=types.INT32 if self.precision == "int8" else types.FLOAT,
        )
        y.set_data_type(getattr(types, sums))
        if scaled:
            shape = 1, layer.outputs if scaled == "channel" else 1, 1, 1
            y = graph.mul(a=y, b=given(torch.full(shape, self.scale, device=DEVICE)))
        if layer.residual:
            y = graph.add(a=y, b=given(self.residual))
        if layer.bias:
            y = graph.bias(input=y, bias=given(self.bias))
        if layer.relu:
            y = graph.relu(input=y)
        y.set_output(True).set_dim(list(self.y.shape)).set_stride(strides(self.y)).set_data_type(self.y.dtype)
        graph.validate()
        return graph, bound | {y: self.y}

    def candidates(self):
        """Each form's first choice, then each form's second, and so on."""
        import cudnn

        by_form = []
        for form in FORMS[self.precision]:
            try:
                graph, bound = self.describe(*form)
                graph.build_operation_graph()
                graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
                graph.check_support()
                by_form.append([(graph, bound, index) for index in range(graph.get_execution_plan_count())])
            except Exception as error:
                self.failure = repr(error)
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_form)))

    def build_another(self):
        """Whether there was one to try."""
        if len(self.plans) == MOST_PLANS or not (plan := next(self.untried, None)):
            return False
        graph, _, index = plan
        try:
            graph.build_plan_at_index(index)
            self.plans.append(plan)
        except Exception as error:
            self.failure = repr(error)
        return True

    def run(self, graph, bound, index, workspace):
        import cudnn

        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute_plan_at_index(bound, workspace, index, handle=self.handle)

    def fastest(self):
        """The microseconds of the fastest right plan, or why there is none."""
        times, expected = [], self.expected()
        for graph, bound, index in self.plans:
            try:
                size = max(graph.get_workspace_size_plan_at_index(index), 1)
                run = partial(self.run, graph, bound, index, torch.zeros(size, dtype=torch.uint8, device=DEVICE))
                self.y.copy_(torch.zeros_like(expected))
                run()
                if (error := relative_error(self.y.float(), expected)) < WRONG:
                    times.append(replayed_microseconds(run))
                else:
                    self.failure = f"an error of {error:.1e}"
            except Exception as error:
                self.failure = repr(error)
        return min(times) if times else self.failure


class _Share:
    """The cells of one process."""

    def __init__(self, keys):
        import cudnn

        torch.backends.cudnn.allow_tf32 = False
        torch.zeros(1, device=DEVICE)  # The handle needs a context.
        handle = cudnn.create_handle()
        self.cells = {key: Cell(*key, handle) for key in keys}

    def build(self, seconds):
        end, cells = time.monotonic() + seconds, list(self.cells.values())
        while cells:
            cells = [cell for cell in cells if time.monotonic() < end and cell.build_another()]
        return True

    def time(self, key):
        return self.cells[key].fastest(), len(self.cells[key].plans)


def measure(layers, seconds):
    """Microseconds by layer and precision. Precisions share no process, so that a crash in one spares the others."""
    each = max(1, min(len(os.sched_getaffinity(0)), 16) // len(DTYPES))
    shares = [[(layer, precision) for layer in layers[first::each]] for precision in DTYPES for first in range(each)]
    times, plans, failures = {}, collections.Counter(), collections.Counter()
    with workers() as start:
        running = [start(f"{keys[0][1]}, from {keys[0][0]}", partial(_Share, keys)) for keys in shares]
        started = [worker for worker in running if worker.wait()]
        for worker in started:
            worker.send("build", seconds)
        end = time.monotonic() + seconds + CELL_SECONDS
        for worker in started:
            worker.wait("build", end - time.monotonic())
        for worker, keys in zip(running, shares, strict=True):
            for key in keys:
                outcome, built = worker.ask("time", key, seconds=CELL_SECONDS) or (worker.failure, 0)
                plans[key[1]] += built
                if isinstance(outcome, str):
                    failures[f"{key[1]}: {outcome[:300]}"] += 1
                else:
                    times[key] = outcome
    print(f"Plans tried: {dict(plans)}", *(f"{count} layers in {why}" for why, count in failures.items()), sep="\n")
    return times


def rates():
    """This GPU's fp16 operations and bytes in a microsecond, from a large product and a large copy."""
    square = torch.randn(8192, 8192, dtype=torch.float16, device=DEVICE)
    source, target = torch.zeros(2, 2**30, dtype=torch.uint8, device=DEVICE)
    product, copy = (replayed_microseconds(work, 3) for work in (lambda: square @ square, lambda: target.copy_(source)))
    return 2 * len(square) ** 3 / product, 2 * source.nbytes / copy


def show(counts, times, operations, traffic):
    print(f"Floors are at {operations / 1e6:.0f} TFLOP/s, twice that in 8 bits, and {traffic / 1e6:.2f} TB/s.\n")
    print("| Layer, µs | Count | fp16 | INT8 | FP8 | fp16's arithmetic | fp16's memory |\n|" + " --- |" * 7)
    floors = {layer: (layer.operations / operations, 2 * layer.elements / traffic) for layer in counts}
    for layer, count in counts.items():
        figures = *(times.get((layer, precision), math.nan) for precision in DTYPES), *floors[layer]
        print(f"| {layer} | {count} | " + " | ".join(f"{figure:.1f}" for figure in figures) + " |")

    def total(figure):
        return sum(count * figure(layer) for layer, count in counts.items())

    def better(layer, precision):
        return min(times.get((layer, precision), math.inf), times.get((layer, "fp16"), math.inf))

    print("\n| Sum, µs | Layers timed | Those | With fp16 where better | Arithmetic | Memory | The larger of each |")
    print("|" + " --- |" * 7)
    for precision, dtype in DTYPES.items():
        timed = {layer: microseconds for (layer, kind), microseconds in times.items() if kind == precision}
        sums = [sum(counts[layer] * timed[layer] for layer in timed), total(partial(better, precision=precision))]
        for pick in (lambda layer: floors[layer][0], lambda layer: floors[layer][1], lambda layer: max(floors[layer])):
            sums.append(total(pick) * dtype.itemsize / 2)
        cells = [precision, f"{sum(counts[layer] for layer in timed)} of {counts.total()}", *(f"{x:.0f}" for x in sums)]
        print("| " + " | ".join(cells) + " |")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20, help="for building plans")
    options = parser.parse_args()
    print(f"{platform()}; cuDNN {torch.backends.cudnn.version()}", flush=True)
    counts = resnet_layers(options.batch)
    show(counts, measure(list(counts), options.seconds), *rates())


if __name__ == "__main__":
    main()
