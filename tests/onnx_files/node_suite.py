"""Runs the `onnx` package's node tests through Stretto.

    python -m tests.onnx_files.node_suite [--eager] [--match REGEX] [--part I/N]

Each case is saved as a file, unchanged. It is compiled by `stretto.compile` with its own inputs as the example, and
then called with them. A case counts unless `left_out` gives a reason. The verdicts are:

    passed      the dtypes and shapes are as expected, and the values are within the case's own tolerances
    rounding    not passed, but the excess is under one rounding of the result's largest element
    refused     a `StrettoError` names an op of the case
    wrong, crashed

The exit status is 1 if any case is wrong or crashes, or if under 90% pass.
"""

import argparse
import collections
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.backend.test.loader import load_model_tests

import stretto
from stretto.frontends import onnx as front_end
from stretto.frontends.onnx.dtypes import CARRIED
from stretto.frontends.onnx.registry import RANDOM

BFLOAT16_RTOL = 2**-6
"""What ONNX's own runner allows for that type."""


def all_cases():
    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    np.random.set_state(state)
    return cases


def left_out(case):
    graph = case.model.graph
    if any(value.type.tensor_type.elem_type not in CARRIED for value in (*graph.input, *graph.output)):
        return "types that Stretto does not carry"
    if "training" in case.name or any("training" in node.domain for node in graph.node):
        return "training"
    return "random results" if any(node.op_type in RANDOM for node in graph.node) else None


def as_tensor(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value, order="C")
    return torch.tensor(array.astype(np.float32)).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


def mismatch(pairs, case, roundings=0):
    for actual, wanted in pairs:
        rtol = atol = 0
        if wanted.is_floating_point():
            largest = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
            rtol = max(case.rtol, BFLOAT16_RTOL) if wanted.dtype == torch.bfloat16 else case.rtol
            atol = case.atol + (roundings * torch.finfo(wanted.dtype).eps * largest if case.atol else 0)
        try:
            torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError as error:
            return str(error)
    return None


def outcome(case, folder, eager=False):
    """A verdict, and the details."""
    path = Path(folder, "case.onnx")
    onnx.save(case.model, path)
    try:
        calls = [([*map(as_tensor, inputs)], [*map(as_tensor, outputs)]) for inputs, outputs in case.data_sets]
        with warnings.catch_warnings(action="ignore"):
            model = front_end.load(path) if eager else stretto.compile(path, calls[0][0], buckets=False, cache=False)
            results = [model(*inputs) for inputs, _ in calls]
    except stretto.StrettoError as error:
        named = any(node.op_type in str(error) for node in case.model.graph.node)
        return "refused" if named else "crashed", str(error)
    except Exception as error:
        return "crashed", repr(error)
    pairs = [
        pair
        for result, (_, expected) in zip(results, calls, strict=True)
        for pair in zip(result if isinstance(result, tuple) else [result], expected, strict=True)
    ]
    if problem := mismatch(pairs, case):
        return "wrong" if mismatch(pairs, case, roundings=1) else "rounding", problem
    return "passed", "with fallbacks" if not eager and model.report.fallbacks else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--eager", action="store_true", help="run only the translation, which is much quicker")
    parser.add_argument("--match", default="", help="only the cases whose names match")
    parser.add_argument("--part", default="1/1", help="only every Nth case, from the Ith")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    tally, skipped = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for case in [case for case in all_cases() if re.search(options.match, case.name)][part - 1 :: parts]:
            if reason := left_out(case):
                skipped[reason] += 1
                continue
            verdict, details = outcome(case, folder, options.eager)
            tally[verdict] += 1
            print(verdict, case.name, " ".join(details.split())[:400], flush=True)
    print(f"onnx {onnx.__version__}: {dict(tally)} of {tally.total()}. Left out: {dict(skipped)}.")
    return int(bool(tally["wrong"] or tally["crashed"]) or tally["passed"] < 0.9 * tally.total())


if __name__ == "__main__":
    sys.exit(main())
