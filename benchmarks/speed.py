"""Stretto against its peers: five models in fp16, at batch 1 and 32.

python -m benchmarks.speed [--models bert gpt2] [--batches 1] [--contenders stretto onnx] [--baseline PATH]
    [--at-once 4] [--json results.json]

The contender `torch_compile` also times eager. The tables are printed again after each batch size.
"""

import argparse
import dataclasses
import json
import os
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import contenders, models
from benchmarks.race import race, shares
from benchmarks.timing import platform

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
    return {
        label: min(getattr(row[peer], field) for peer in peers) / getattr(row["Stretto"], field)
        for label, row in results.items()
        if all(name in row for name in ("Stretto", *peers))
    }


def summarize(results):
    for field, form in (("milliseconds", ".3f"), ("error", ".1e"), ("cold_seconds", ".1f")):
        table(results, field, form)
    print()
    for title, field, peers in (
        ("Speed over Torch-TensorRT's better mode", "milliseconds", TORCH_TENSORRT),
        ("Speed over the best peer", "milliseconds", PEERS),
        ("Speed over the baseline", "milliseconds", ["baseline"]),
        ("Torch-TensorRT's time to first result over ours", "cold_seconds", TORCH_TENSORRT),
        ("The baseline's time to first result over ours", "cold_seconds", ["baseline"]),
        ("The other TensorRT routes' least error over ours", "error", TENSORRT_ROUTES),
        ("Eager's error over ours", "error", ["eager"]),
        ("torch.compile's error over ours", "error", ["torch.compile"]),
    ):
        if found := ratios(results, field, peers):
            print(f"{title}: geometric mean {geometric_mean(found.values()):.3f}, lowest {min(found.values()):.3f}")
            print("   ", "; ".join(f"{row}: {ratio:.2f}" for row, ratio in found.items()))
    ours = {label: row["Stretto"] for label, row in results.items() if "Stretto" in row}
    added = (f"{label}: {x.check_seconds / (x.cold_seconds - x.check_seconds):.1%}" for label, x in ours.items())
    print("What the check of the trace adds to a compile:\n   ", "; ".join(added))


def source_tree(path):
    """The folder that holds the package, given that or a checkout."""
    for folder in (Path(path, "src"), Path(path)):
        if (folder / "stretto" / "__init__.py").exists():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{path} holds neither stretto/ nor src/stretto/")


def main():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.STATIC)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--contenders", nargs="+", choices=contenders.BY_NAME, default=list(contenders.BY_NAME))
    parser.add_argument("--baseline", type=source_tree, metavar="PATH", help="also the Stretto of this checkout")
    parser.add_argument("--dynamic", nargs="+", choices=["bert", "gpt2"], default=[], help="also with dynamic shapes")
    parser.add_argument("--at-once", type=int, default=max(1, cores // 4), help="compiles side by side")
    parser.add_argument("--patience", type=float, default=600, help="seconds after which a compile is given up")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.at_once < 1:
        parser.error("--at-once must be at least 1")
    chosen = [contenders.BY_NAME[name] for name in options.contenders]
    if options.baseline:
        chosen.append(partial(contenders.baseline, folder=options.baseline))
    print(f"{platform()}; each compile is pinned to {len(shares(options.at_once)[0])} of the cores", flush=True)
    results = {}
    for batch in options.batches:
        entries = [
            (f"{name}, batch {batch}", partial(models.make, name, batch), contender)
            for name in options.models
            for contender in (*chosen, *contenders.DYNAMIC * (name in options.dynamic))
        ]
        results |= race(entries, options.at_once, options.patience)
        if options.json:
            options.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
        summarize(results)


if __name__ == "__main__":
    main()
