"""Runs the cases that have no recording on a GPU, and keeps what TensorRT gives.

    python -m tests.recordings.record [FILE]

Run it after adding a kind of layer or changing a case, and commit the file. Delete the file first
to record every case afresh.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.selftest.cases import CASES, RECORDED, key
from stretto.targets.tensorrt.selftest.checks import attempt, batches
from stretto.targets.tensorrt.selftest.children import Children


def main(path=RECORDED):
    known = dict(np.load(RECORDED)) if RECORDED.exists() else {}
    wanted = {key(name, index) for name, case in CASES.items() for index in range(len(case.graph.outputs))}
    results = {label: result for label, result in known.items() if label in wanted}
    origin = f"{library.load(library.choose(gpu=True)).name} on {torch.cuda.get_device_name()}"
    results["origin"] = sorted({origin, *np.ravel(known.get("origin", [])).tolist()})
    names = [name for name in CASES if key(name, 0) not in results]
    with ThreadPoolExecutor(min(8, os.cpu_count())) as threads, Children() as children:
        for batch in threads.map(partial(attempt, children), batches(names)):
            for name, outputs in batch.items():
                if isinstance(outputs, StrettoError):
                    print(f"{name}: {outputs}", file=sys.stderr, flush=True)
                else:
                    results |= {key(name, index): output for index, output in enumerate(outputs)}
            np.savez_compressed(path, **results)
    missing = [name for name in names if key(name, 0) not in results]
    print(f"Recorded {len(names) - len(missing)} of {len(names)} new cases with {origin}.")
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
