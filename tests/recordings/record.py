"""Runs the cases that have no recording on a GPU, and keeps what TensorRT gives.

    python -m tests.recordings.record [FILE]

Run it after adding a kind of layer or changing a case, and commit the file. Delete the file first
to record every case afresh.
"""

import os
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.graph.sizes import evaluate_shape
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.execution import ALIGNMENT, Context, LoadedPlan
from stretto.targets.tensorrt.layers.graph import Graph
from tests.conformance.processes import Processes
from tests.recordings.cases import CASES, POINT, as_bytes

RECORDED = Path(__file__).with_name("recorded.npz")
CASES_PER_ENGINE = 4


def key(name, index):
    return f"{name}; {CASES[name].digest}; {index}"


def run(graph, inputs):
    """Build an engine and launch it once, with none of the runtime in between."""
    module = library.choose(gpu=True)
    context = Context(plan := LoadedPlan(processes.build(graph, module), module))
    inputs = [x.contiguous().cuda() for x in inputs]
    outputs = [
        torch.empty(evaluate_shape(t.shape, POINT), dtype=getattr(torch, t.dtype), device="cuda") for t in graph.outputs
    ]
    context.set_shapes([tuple(x.shape) for x in inputs])
    size = plan.scratch_bytes + ALIGNMENT
    scratch = torch.empty(size, dtype=torch.uint8, device="cuda")
    reads, writes = ([x.data_ptr() or scratch.data_ptr() for x in side] for side in (inputs, outputs))
    context.launch(reads, writes, (scratch.data_ptr(), size), torch.cuda.current_stream().cuda_stream)
    return [x.cpu() for x in outputs]


def record(names):
    """The results of some cases. They share an engine, since each engine takes a second to start."""
    graphs = [CASES[name].graph for name in names]
    joined = Graph(*(sum((getattr(graph, part) for graph in graphs), ()) for part in ("inputs", "layers", "outputs")))
    try:
        results = iter(run(joined, [x for name in names for x in CASES[name].inputs]))
    except torch.AcceleratorError:
        os._exit(1)  # Nothing more would run in this process.
    return {key(name, i): as_bytes(next(results)) for name in names for i in range(len(CASES[name].graph.outputs))}


def main(path=RECORDED):
    known = dict(np.load(RECORDED)) if RECORDED.exists() else {}
    wanted = {key(name, index) for name, case in CASES.items() for index in range(len(case.graph.outputs))}
    results = {label: result for label, result in known.items() if label in wanted}
    origin = f"{library.load(library.choose(gpu=True)).name} on {torch.cuda.get_device_name()}"
    results["origin"] = sorted({origin, *np.ravel(known.get("origin", [])).tolist()})
    names, processes = [name for name in CASES if key(name, 0) not in results], Processes()

    def attempt(batch):
        try:
            results.update(processes.call(record, batch))
        except (StrettoError, BrokenExecutor) as error:
            print(f"{batch}: {error}", file=sys.stderr, flush=True)
            for name in batch if len(batch) > 1 else ():
                attempt([name])

    batches = [names[start : start + CASES_PER_ENGINE] for start in range(0, len(names), CASES_PER_ENGINE)]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as threads:
        for _ in threads.map(attempt, batches):
            np.savez_compressed(path, **results.copy())
    missing = [name for name in names if key(name, 0) not in results]
    print(f"Recorded {len(names) - len(missing)} of {len(names)} new cases with {origin}.")
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
