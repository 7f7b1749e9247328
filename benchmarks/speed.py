"""Stretto against its peers: five models in fp16, at batch 1 and 32.

python -m benchmarks.speed [--models bert gpt2] [--batches 1] [--at-once 4] [--json results.json]
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks import contenders, models
from benchmarks.race import race

TORCH_TENSORRT = ["Torch-TensorRT", "Torch-TensorRT, graphs"]
TENSORRT_ROUTES = [*TORCH_TENSORRT, "ONNX, graph"]
PEERS = ["eager", "torch.compile", *TENSORRT_ROUTES]


def table(results, field, form):
    names = list(dict.fromkeys(name for row in results.values() for name in row))
    print("\n| " + " | ".join([field, *names]) + " |\n|" + " --- |" * (len(names) + 1))
    for row, by_name in results.items():
        cells = [format(getattr(by_name[name], field), form) if name in by_name else "" for name in names]
        print("| " + " | ".join([row, *cells]) + " |")


def ratios(results, field, peers):
    """For each row, the best of `peers` over Stretto."""
    return [
        min(getattr(row[peer], field) for peer in peers) / getattr(row["Stretto"], field)
        for row in results.values()
        if all(name in row for name in ("Stretto", *peers))
    ]


def summarize(results):
    for field, form in (("milliseconds", ".3f"), ("error", ".1e"), ("cold_seconds", ".1f")):
        table(results, field, form)
    print()
    for title, field, peers in (
        ("Speed over Torch-TensorRT's better mode", "milliseconds", TORCH_TENSORRT),
        ("Speed over the best peer", "milliseconds", PEERS),
        ("Torch-TensorRT's time to first result over ours", "cold_seconds", TORCH_TENSORRT),
        ("The other TensorRT routes' least error over ours", "error", TENSORRT_ROUTES),
    ):
        if found := ratios(results, field, peers):
            rows = " ".join(f"{ratio:.2f}" for ratio in found)
            print(f"{title}: geometric mean {geometric_mean(found):.3f}, lowest {min(found):.3f} ({rows})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.STATIC)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--dynamic", nargs="+", choices=["bert", "gpt2"], default=[], help="also with dynamic shapes")
    parser.add_argument("--at-once", type=int, default=max(1, os.cpu_count() // 4), help="compiles side by side")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    results = {}
    for batch in options.batches:
        results |= race(
            [
                (f"{name}, batch {batch}", partial(models.make, name, batch), contender)
                for name in options.models
                for contender in (
                    *contenders.PEERS,
                    contenders.stretto,
                    *contenders.DYNAMIC * (name in options.dynamic),
                )
            ],
            options.at_once,
        )
        if options.json:
            options.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
    packages = ("torch", "tensorrt_rtx", "torch_tensorrt_rtx", "transformers")
    print(torch.cuda.get_device_name(), *(f"{name} {importlib.metadata.version(name)}" for name in packages), sep="; ")
    summarize(results)


if __name__ == "__main__":
    main()
