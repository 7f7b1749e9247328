"""What the command runs in its child processes."""

import faulthandler
import os
import traceback

import torch

from stretto.targets.tensorrt import library
from tests.conformance.judge import Result, judge
from tests.conformance.samples import database
from tests.harness import GPU

DTYPES = ["float32", "float16", "bfloat16", "int64", "bool"]
SECONDS_PER_ENTRY = 600


def describe():
    """The software and hardware in words, and the names of all entries."""
    device = torch.cuda.get_device_name() if GPU else "reference evaluator"
    return f"PyTorch {torch.__version__}, {library.load(library.choose(GPU)).name}, {device}", list(database())


def run(name, dtypes, count, dynamic, fixed):
    database()
    faulthandler.dump_traceback_later(SECONDS_PER_ENTRY, exit=True)
    try:
        results = judge(name, [getattr(torch, dtype) for dtype in dtypes], count, dynamic, fixed)
    except Exception:
        results = [Result(name, "crashed", traceback.format_exc(-3))]
    faulthandler.cancel_dump_traceback_later()
    try:
        if GPU:
            torch.cuda.synchronize()
    except RuntimeError:  # A faulted CUDA context would fail every later entry too.
        traceback.print_exc()
        os._exit(1)
    return results
