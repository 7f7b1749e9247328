"""Each way of serving a stream of mixed shapes. A server takes a model and its workload, and gives a call."""

import itertools
import statistics

import torch
import torch.nn.functional as F

from benchmarks.contenders import with_inductor
from benchmarks.timing import DEVICE
from benchmarks.workloads import Axis

LENGTH_STEP = 32


def _examples(workload):
    """Requests that are in no stream. The first is of a typical size, and its sizes differ, so no tracer ties them."""
    drawn = [workload.request("example", number) for number in range(16)]
    typical = statistics.mean(inputs[0].numel() for inputs in drawn)
    return sorted(drawn, key=lambda inputs: (-len(set(inputs[0].shape) - {1}), abs(inputs[0].numel() - typical)))


def eager(model, workload):
    torch.backends.cuda.enable_cudnn_sdp(False)  # It makes a plan at each new shape, which takes longer than a call.
    if not workload.in_float32:
        return model.half().to(memory_format=torch.channels_last)
    torch.backends.cudnn.enabled = False  # On this model it takes seconds at each new shape.
    # A flat graph does not pay for interpreting Paddle's ops.
    graph = exported(torch.nn.Sequential(model), workload, _examples(workload)[0]).module(check_guards=False).half()
    return lambda x: graph(x.half())


def eager_seen(model, workload, requests):
    call, seen = eager(model, workload), set()
    for inputs in itertools.starmap(workload.request, requests):
        if inputs[0].shape not in seen:
            seen.add(inputs[0].shape)
            call(*inputs)
    return call


def torch_compile(model, workload):
    compiled = with_inductor(eager(model, workload), dynamic=True)
    for inputs in _examples(workload):  # Some sizes, such as a batch of 1, are compiled again.
        compiled(*inputs)
    return compiled


def torch_compile_buckets(model, workload):
    """For texts: a CUDA graph for each batch that is a power of 2 and each length that is a multiple of 32."""
    compiled = with_inductor(eager(model, workload), dynamic=True, mode="reduce-overhead")

    def bucket(batch, length):
        return 1 << (batch - 1).bit_length(), -(-length // LENGTH_STEP) * LENGTH_STEP

    def call(ids, mask):
        batch, length = ids.shape
        rows, columns = bucket(batch, length)
        padding = 0, columns - length, 0, rows - batch
        return compiled(F.pad(ids, padding), F.pad(mask, padding))[:batch]

    sizes = itertools.product(*(range(axis.low, axis.high + 1) for axis in workload.sizes))
    for shape in sorted(set(itertools.starmap(bucket, sizes)), reverse=True):
        for _ in range(3):  # A graph is warmed up, then recorded, and then replayed.
            call(*(torch.ones(shape, dtype=torch.int64, device=DEVICE) for _ in range(2)))
    return call


def exported(model, workload, example):
    axes = {index: size for index, size in enumerate(workload.sizes) if isinstance(size, Axis)}
    dims = {index: torch.export.Dim(axis.name, min=axis.low, max=axis.high) for index, axis in axes.items()}
    return torch.export.export(
        model, example, dynamic_shapes=[dims] * len(example), prefer_deferred_runtime_asserts_over_guards=True
    )


def torch_tensorrt(model, workload):
    """Without CUDA graphs, as it would record one again at each change of shape."""
    import torch_tensorrt as peer

    example = _examples(workload)[0]
    low, high = ([getattr(size, end, size) for size in workload.sizes] for end in ("low", "high"))
    inputs = [peer.Input(min_shape=low, opt_shape=list(x.shape), max_shape=high, dtype=x.dtype) for x in example]
    return peer.dynamo.compile(exported(model, workload, example), inputs, use_explicit_typing=True)


def stretto(model, workload):
    import stretto

    example = _examples(workload)[0]
    first, others = map(str, workload.sizes), (str(getattr(size, "name", size)) for size in workload.sizes)
    shapes = [",".join(first)] + [",".join(others)] * (len(example) - 1)
    return stretto.compile(model, example, shapes=shapes, precision="fp16" if workload.in_float32 else None)
