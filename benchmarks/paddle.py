"""Times Paddle's text detector and object detector: compiled, in eager PyTorch, and under `torch.compile`.

    python -m benchmarks.paddle [--precision fp16|fp32]

The architectures are real and the weights are not trained. Each contender compiles in its own process,
and then they are timed one at a time.
"""

import argparse
import multiprocessing
import traceback

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import stretto
from benchmarks.contenders import with_inductor
from benchmarks.timing import latency, relative_error
from tests.paddle.calibrated import calibrated, pictures

MODELS = ["ppocrv5_mobile_det", "ppyoloe_small"]
SIZE = 1, 640, 640
RANGES = ["batch=1..4@1,3,320..960/32@640,320..960/32@640", "batch,2"]


def with_stretto(module, inputs, half):
    fast = stretto.compile(module, inputs, precision="fp16" if half else None)
    return {"Stretto": fast}


def with_ranges(module, inputs, half):
    fast = stretto.compile(module, shapes=RANGES[: len(inputs)], precision="fp16" if half else None)
    return {"Stretto, dynamic": fast}


def with_pytorch(module, inputs, half):
    """As a flat graph of ATen calls, so that PyTorch does not pay for interpreting Paddle's ops."""
    module = module.half() if half else module
    with torch.autocast(inputs[0].device.type, torch.float16, enabled=half):
        graph = make_fx(lambda *args: module(*args))(*inputs)
    # With freezing, PyTorch 2.11 folds a bias into a transposed convolution wrongly, and fails.
    transposed = any(node.target is torch.ops.aten.convolution.default and node.args[6] for node in graph.graph.nodes)
    return {"torch.compile": with_inductor(graph, freezing=not transposed, mode="reduce-overhead"), "eager": graph}


CONTENDERS = [with_pytorch, with_ranges, with_stretto]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def contend(name, precision, contender, ready, turn):
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    calls = {}
    try:
        module = calibrated(name).cuda()
        inputs = tuple(x.cuda() for x in pictures(module, *SIZE, seed=1))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = as_tuple(module(*inputs))
        torch.backends.cudnn.benchmark = True
        for label, call in contender(module, inputs, precision == "fp16").items():
            latency(call, inputs, 0)
            calls[label] = call
    except Exception:
        traceback.print_exc()
    ready.wait()
    with turn:
        for label, call in calls.items():
            error = max(map(relative_error, as_tuple(call(*inputs)), expected))
            print(f"{name:20} {precision} {label:18} {latency(call, inputs):7.3f} ms, error {error:.1e}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    precision = parser.parse_args().precision
    entries = [(name, precision, contender) for name in MODELS for contender in CONTENDERS]
    spawn = multiprocessing.get_context("spawn")
    shared = spawn.Barrier(len(entries), timeout=1800), spawn.Lock()
    processes = [spawn.Process(target=contend, args=(*entry, *shared)) for entry in entries]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
