"""Draws the README's chart from the results of `benchmarks.speed --json`.

python -m benchmarks.chart results.json docs/speed.svg
"""

import json
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.speed import TORCH_COMPILE, TORCH_TENSORRT, WRONG

BARS = {
    "Torch-TensorRT, its better mode": (TORCH_TENSORRT, "#c6cbd1"),
    "ONNX into TensorRT, bare CUDA graph": (["ONNX, graph"], "#8d96a0"),
    "torch.compile, its best mode": (TORCH_COMPILE, "#57606a"),
    "Stretto": (["Stretto"], "#0969da"),
}


def fastest(row, names):
    """Infinite, and so no bar, if none of them gave a right result."""
    right = [row[name] for name in names if name in row and row[name]["error"] < WRONG]
    return min((result["milliseconds"] for result in right), default=math.inf)


def main(source, target):
    rows = json.loads(Path(source).read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "stretto", "font.size": 9}
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for index, (label, (names, colour)) in enumerate(BARS.items()):
        speeds = [row["Stretto"]["milliseconds"] / fastest(row, names) for row in rows.values()]
        axes.bar([place + (index - 1.5) / 5 for place in range(len(rows))], speeds, 0.2, label=label, color=colour)
    axes.set_xticks(range(len(rows)), [name.replace(", ", "\n") for name in rows])
    axes.set_ylabel("Speed, as a share of Stretto's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
