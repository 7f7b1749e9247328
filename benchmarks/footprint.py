"""Measures a model's file, the host memory that loading it takes, and its GPU memory, beside its weights.

python -m benchmarks.footprint [--megabytes 1024] [--json FILE]

The model is a few wide fp16 layers with dynamic batch and length, compiled with two `specialize` sizes. A new
process with an empty cache loads it. Memory is counted from when that has imported PyTorch and Stretto and
started CUDA, so it includes TensorRT itself. Exits with 1 on a wrong result.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

LAYERS = 8
FEATURES = 64
SHAPES = ["batch=1..8,length=1..128,64"]
LISTED = [{"batch": 1, "length": 16}, {"batch": 8, "length": 128}]
CALLS = [(1, 16), (1, 1), (3, 7), (2, 50), (5, 100), (8, 128)]
ERROR_RATIO = 1.5
"""A call's error over that of an engine of fixed shape. Both add up thousands of terms in fp16."""


def compile_model(folder: Path, megabytes: int) -> dict:
    import torch
    from torch import nn

    import stretto

    torch.manual_seed(0)
    gpu = torch.cuda.is_available()
    width = max(64, round(math.sqrt(megabytes * 2**20 / 2 / LAYERS) / 64) * 64)
    with torch.device("cuda" if gpu else "cpu"), torch.no_grad():
        hidden = [module for _ in range(LAYERS) for module in (nn.Linear(width, width), nn.GELU())]
        model = nn.Sequential(nn.Linear(FEATURES, width), *hidden, nn.Linear(width, FEATURES)).eval()
        for layer in hidden[::2]:  # So that the input still shows in the result.
            nn.init.kaiming_normal_(layer.weight)
        inputs = [torch.randn(*sizes, FEATURES).half() for sizes in (CALLS if gpu else CALLS[:3])]
        torch.save(calls := [(x.cpu(), model(x.float()).cpu()) for x in inputs], folder / "calls.pt")
    fast = stretto.compile(model.half(), inputs[2], shapes=SHAPES, specialize=LISTED, cache=folder / "cache")
    fast.save(path := folder / "model.stretto")
    x, expected = calls[-1]
    fixed = float((stretto.compile(model, inputs[-1], cache=False)(x).float() - expected).norm() / expected.norm())
    weights = sum(p.nbytes for p in model.parameters())
    return {"weights": weights / 2**20, "file": path.stat().st_size / 2**20, "fixed_error": fixed}


def load_model(folder: Path, megabytes: int) -> dict:
    import torch

    from benchmarks.soak import memory
    from stretto import load

    gpu = torch.cuda.is_available()
    calls = [(x.to("cuda" if gpu else "cpu"), expected) for x, expected in torch.load(folder / "calls.pt")]
    before, free = memory(gpu), torch.cuda.mem_get_info()[0] if gpu else 0

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before["host"]

    def error(x: torch.Tensor, expected: torch.Tensor) -> float:
        return float((fast(x).cpu().float() - expected).norm() / expected.norm())

    fast = load(folder / "model.stretto", cache=folder / "empty")
    figures = {"load": peak(), "errors": [error(*calls[0])], "first_call": peak()}
    figures["errors"] += [error(*call) for call in calls * 3]
    after = memory(gpu)
    figures |= {"resident": after["host"] - before["host"], "buckets": len(fast.report.buckets)}
    if gpu:
        figures["tensors"] = after["tensors"] - before["tensors"]
    if gpu and math.isnan(after["device"]):  # A container may hide which process is which.
        figures["whole_device"] = (free - torch.cuda.mem_get_info()[0]) / 2**20
    elif gpu:
        figures["device"] = after["device"] - before["device"]
    where = torch.cuda.get_device_name() if gpu else "no GPU (reference evaluator)"
    return figures | {"platform": f"{fast.report.tensorrt}, {where}"}


STAGES = {"compile": compile_model, "load": load_model}
ROWS = {
    "weights": "Weights",
    "file": "Portable file",
    "load": "Peak host memory of loading",
    "first_call": "The same, with a first call",
    "resident": "Host memory after all calls",
    "device": "GPU memory after all calls",
    "tensors": "Of that, weights and scratch memory",
    "whole_device": "GPU memory after all calls, of any process",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="about how many MiB of weights")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        stage, folder = options.stage
        Path(folder, "figures.json").write_text(json.dumps(STAGES[stage](Path(folder), options.megabytes)))
        return

    # A process inherits its parent's peak memory, so this one stays small and imports no PyTorch.
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for stage in STAGES:
            arguments = ["--megabytes", str(options.megabytes), "--stage", stage, folder]
            subprocess.run([sys.executable, "-m", "benchmarks.footprint", *arguments], check=True)
            figures |= json.loads(Path(folder, "figures.json").read_text())
    print(f"{'':44}{'MiB':>8}{'/ weights':>11}")
    for key, label in ROWS.items():
        if key in figures:
            print(f"{label:44}{figures[key]:8.0f}{figures[key] / figures['weights']:11.2f}")
    print(f"Largest error {max(figures['errors']):.1e}, against {figures['fixed_error']:.1e} at a fixed shape")
    print(f"{figures['buckets']} buckets; {figures['platform']}")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2))
    sys.exit(not all(error < ERROR_RATIO * figures["fixed_error"] for error in figures["errors"]))


if __name__ == "__main__":
    main()
