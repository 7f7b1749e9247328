"""Stretto against its peers, in fp16: five models at batch 1 and 32, or a set of six other architectures.

python -m benchmarks.speed [--set others] [--models bert gpt2] [--batches 1] [--contenders stretto onnx]
    [--also fp8 tensorrt_only] [--baseline PATH] [--at-once 4] [--deadline 500] [--json results.json]

`max_autotune`, `int8_weights` and `int4_weights` run on the transformers, `fp8` on those at the largest batch, and
`grouped_bf16` on the mixture of experts. Each row is printed as it is timed. With `--json`, that file and the tables
beside it are rewritten then too.
"""

import argparse
import dataclasses
import json
import math
import os
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from benchmarks import contenders, models
from benchmarks.race import race, shares
from benchmarks.timing import platform, worst

SETS = {
    "fixed": (models.STATIC, [1, 32]),
    "others": (models.OTHERS, [1, 16]),
    "convolutions": (models.OTHER_CONVOLUTIONAL, [8]),
}
TORCH_COMPILE = ["torch.compile", "max-autotune", "torch.compile, bf16"]
TORCH_TENSORRT = ["Torch-TensorRT", "Torch-TensorRT, graphs"]
TENSORRT_ROUTES = [*TORCH_TENSORRT, "ONNX, graph"]
PEERS = ["eager", *TORCH_COMPILE, *TENSORRT_ROUTES]
WRONG = 0.15
"""From this error on a result is not rounded but wrong. It is lax, so that no peer is left out for its rounding."""


def table(results, field, form):
    names = list(dict.fromkeys(name for row in results.values() for name in row))
    lines = [[field, *names], ["---"] * (len(names) + 1)]
    for row, by_name in results.items():
        lines.append([row, *(format(getattr(by_name[name], field), form) if name in by_name else "" for name in names)])
    return "".join("\n| " + " | ".join(cells) + " |" for cells in lines)


def tables(results):
    forms = {"milliseconds": ".3f", "error": ".1e", "cold_seconds": ".1f"}
    return "\n".join(table(results, field, form) for field, form in forms.items())


def ratios(results, field, peers, ours="Stretto"):
    """For each row, the best right one of `peers`, and its figure over that of `ours`."""
    found = {}
    for label, row in results.items():
        right = {peer: getattr(row[peer], field) for peer in peers if peer in row and row[peer].error < WRONG}
        if right and ours in row:
            best = min(right, key=right.get)
            found[label] = best, right[best] / getattr(row[ours], field)
    return found


def gains(title, found, name_peers=False):
    """Lines on ratios of which more is better."""
    if found:
        values = [ratio for _, ratio in found.values()]
        yield f"{title}: geometric mean {geometric_mean(values):.3f}, lowest {min(values):.3f}, {len(values)} rows"
        cells = (f"{row}: {ratio:.2f}" + f" ({peer})" * name_peers for row, (peer, ratio) in found.items())
        yield "    " + "; ".join(cells)


def costs(title, found):
    """Lines on the same ratios the other way up, where less is better."""
    if values := {row: 1 / ratio if ratio else math.inf for row, (_, ratio) in found.items()}:
        mean, highest = geometric_mean(values.values()), worst(values.values())
        yield f"{title}: geometric mean {mean:.3f}, worst {highest:.3f}, {len(values)} rows"
        yield "    " + "; ".join(f"{row}: {ratio:.2f}" for row, ratio in values.items())


def summary(results):
    speed = partial(ratios, results, "milliseconds")
    transformers = {row: found for row, found in results.items() if row.split(",")[0] not in models.CONVOLUTIONAL}
    yield tables(results) + "\n"
    yield from gains("Speed over the best right peer", speed(PEERS), name_peers=True)
    yield from gains("Speed over Torch-TensorRT's better mode", speed(TORCH_TENSORRT))
    yield from gains("Speed over Stretto with TensorRT only", speed(["TensorRT only"]))
    yield from gains("Speed over the baseline", speed(["baseline"]))
    yield from gains("FP8's speed over Stretto's fp16", speed(["Stretto"], ours="fp8"))
    yield from costs("Error over eager fp16's, on transformers", ratios(transformers, "error", ["eager"]))
    yield from costs("Error over the other TensorRT routes' least", ratios(results, "error", TENSORRT_ROUTES))
    yield from costs("Time to first result over Torch-TensorRT's", ratios(results, "cold_seconds", TORCH_TENSORRT))
    yield from costs("Time to first result over the baseline's", ratios(results, "cold_seconds", ["baseline"]))
    if ours := {label: row["Stretto"] for label, row in results.items() if "Stretto" in row}:
        added = (f"{label}: {x.check_seconds / (x.cold_seconds - x.check_seconds):.1%}" for label, x in ours.items())
        yield "What the check of the trace adds to a compile:\n    " + "; ".join(added)
    if wrong := [f"{label}, {name}" for label, row in results.items() for name in row if not row[name].error < WRONG]:
        yield f"Wrong, with an error of {WRONG} or more: " + "; ".join(wrong)
    if absent := [label for label in results if label not in ours]:
        yield "Rows without Stretto, which no figure above counts: " + "; ".join(absent)


def source_tree(path):
    """The folder that holds the package, given that or a checkout."""
    for folder in (Path(path, "src"), Path(path)):
        if (folder / "stretto" / "__init__.py").exists():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{path} holds neither stretto/ nor src/stretto/")


def takes_part(contender, model, largest_batch):
    transformer = model not in models.CONVOLUTIONAL
    return {
        contenders.max_autotune: transformer,
        contenders.int8_weights: transformer,
        contenders.int4_weights: transformer,
        contenders.fp8: transformer and largest_batch,
        contenders.grouped_bf16: model in models.WITH_EXPERTS,
    }.get(contender, True)


def parse():
    cores, usual = len(os.sched_getaffinity(0)), [contender.__name__ for contender in contenders.USUAL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="fixed", help="the models and batches, unless they are named")
    parser.add_argument("--models", nargs="+", choices=models.MODELS)
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--contenders", nargs="+", choices=contenders.BY_NAME, default=usual)
    parser.add_argument("--also", nargs="+", choices=contenders.BY_NAME, default=[], help="more contenders")
    parser.add_argument("--baseline", type=source_tree, metavar="PATH", help="also the Stretto of this checkout")
    parser.add_argument("--dynamic", nargs="+", choices=["bert", "gpt2"], default=[], help="also with dynamic shapes")
    parser.add_argument("--at-once", type=int, default=max(1, cores // 4), help="compiles side by side")
    parser.add_argument("--patience", type=float, default=600, help="seconds after which a compile is given up")
    parser.add_argument("--deadline", type=float, default=math.inf, help="seconds after which all compiles are")
    parser.add_argument("--report", action="store_true", help="print Stretto's report of each compile")
    parser.add_argument("--json", type=Path, help="for the results; the tables go beside it, with the suffix .md")
    options = parser.parse_args()
    if options.at_once < 1:
        parser.error("--at-once must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent}")
    options.models, options.batches = options.models or SETS[options.set][0], options.batches or SETS[options.set][1]
    return options


def main():
    options, began = parse(), time.monotonic()
    chosen = [contenders.BY_NAME[name] for name in dict.fromkeys([*options.contenders, *options.also])]
    if options.baseline:
        chosen.append(partial(contenders.baseline, folder=options.baseline))
    entries = [
        (f"{name}, batch {batch}", partial(models.make, name, batch), contender)
        for name in options.models
        for batch in options.batches
        for contender in (*chosen, *contenders.DYNAMIC * (name in options.dynamic))
        if takes_part(contender, name, batch == max(options.batches))
    ]
    heading = f"{platform()}; each compile is pinned to {len(shares(options.at_once)[0])} of the cores"
    print(heading, flush=True)
    results = {row: {} for row, *_ in entries}

    def keep(row, found):
        results[row] = found
        cells = (f"{name} {x.milliseconds:.3f} ms, {x.error:.1e}, {x.cold_seconds:.0f} s" for name, x in found.items())
        print(f"After {time.monotonic() - began:.0f} s, {row}:", "; ".join(cells), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
            options.json.with_suffix(".md").write_text("\n".join([heading, *summary(results), ""]))

    try:
        race(entries, options.at_once, options.patience, options.deadline, options.report, keep)
    finally:
        print(*summary(results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
