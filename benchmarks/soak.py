"""Many threads call one loaded model at mixed shapes. Checks every result, and follows memory.

python -m benchmarks.soak [--threads 8] [--calls 10000] [--json FILE]

Half of the threads have a CUDA stream of their own. Most calls use a few common shapes and the rest
are spread over the range, so that CUDA graphs are replayed, made and dropped. The model has an op
that is left to PyTorch. Exits with 1 on a wrong result, or if memory grows in the second half.
"""

import argparse
import array
import io
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import stretto
from benchmarks.timing import gpu_mebibytes

ROUNDS = 10
TOLERANCE = 1e-2
FLAT_MIB = 32
"""The growth that still counts as flat."""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def memory(gpu):
    """This process's own, in MiB. The device's figure also counts what TensorRT and CUDA hold."""
    resident = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return {
        "host": int(resident.split()[1]) / 1024,
        "device": gpu_mebibytes(),
        "tensors": torch.cuda.memory_allocated() / 2**20 if gpu else 0,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--shapes", type=int, default=200, help="how many distinct ones")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(1000, 128), Block(128), nn.Tanh(), Block(128)).eval().to(device)
    file = io.BytesIO()
    example = torch.randint(1000, (4, 32), device=device)
    stretto.compile(model, example, shapes=["1..8,1..128"], precision="fp16", in_pytorch="aten.tanh").save(file)
    fast = stretto.load(file)

    # Two inputs of each shape, so that a result meant for another thread cannot pass.
    shapes = random.Random(0).sample([(b, n) for b in range(1, 9) for n in range(1, 129)], options.shapes)
    inputs = [torch.randint(1000, shape, device=device) for shape in shapes for _ in range(2)]
    with torch.no_grad():
        cases = [(ids, model(ids)) for ids in inputs]
    streams = [torch.cuda.Stream() if gpu and thread % 2 else None for thread in range(options.threads)]
    if gpu:
        torch.cuda.synchronize()

    def work(thread, calls):
        errors = []
        with torch.cuda.stream(streams[thread]):
            for number in calls:
                rng = random.Random(number)
                ids, expected = rng.choice(cases[:24] if rng.random() < 0.7 else cases)
                result = fast(ids)
                assert result.shape == expected.shape
                errors.append(float((result - expected).abs().max() / expected.abs().max()))
        return errors

    rows, errors, began = [], array.array("f"), time.perf_counter()
    print(f"{'Calls':>7}{'Seconds':>9}{'Wrong':>7}{'Host MiB':>10}{'Device MiB':>12}{'Tensors MiB':>13}")
    with ThreadPoolExecutor(options.threads) as pool:
        for part in range(ROUNDS):
            calls = range(part * options.calls // ROUNDS, (part + 1) * options.calls // ROUNDS)
            shares = [calls[thread :: options.threads] for thread in range(options.threads)]
            errors.extend(error for share in pool.map(work, range(options.threads), shares) for error in share)
            wrong = sum(not error < TOLERANCE for error in errors)
            row = {"calls": len(errors), "seconds": time.perf_counter() - began, "wrong": wrong, **memory(gpu)}
            rows.append(row)
            print("{calls:7}{seconds:9.1f}{wrong:7}{host:10.1f}{device:12.1f}{tensors:13.1f}".format(**row), flush=True)
    growth = {kind: round(rows[-1][kind] - rows[ROUNDS // 2 - 1][kind], 1) for kind in ("host", "device", "tensors")}
    platform = f"{fast.report.tensorrt}, {torch.cuda.get_device_name() if gpu else 'no GPU (reference evaluator)'}"
    print(f"Largest error {max(errors):.1e}; growth in the second half, in MiB: {growth}; {platform}")
    if options.json:
        figures = {"rounds": rows, "growth": growth, "largest_error": max(errors), "platform": platform}
        options.json.write_text(json.dumps(figures, indent=2))
    sys.exit(bool(wrong or not all(grown <= FLAT_MIB for grown in growth.values())))


if __name__ == "__main__":
    main()
