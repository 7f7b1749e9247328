"""Holds the reference evaluator to what a real TensorRT computed."""

import numpy as np
import pytest
import torch

from stretto.targets.tensorrt import reference
from stretto.targets.tensorrt.layers.graph import Op
from stretto.targets.tensorrt.selftest.cases import CASES, POINT, RECORDED, ROUNDING, key


@pytest.fixture(scope="module")
def recorded():
    with np.load(RECORDED) as file:
        return dict(file)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_gives_what_tensorrt_gave(recorded, name):
    case = CASES[name]
    for index, ours in enumerate(reference.evaluate(case.graph, case.inputs, POINT)):
        assert key(name, index) in recorded, "Record this case on a GPU: python -m tests.recordings.record"
        data = recorded[key(name, index)]
        theirs = torch.from_numpy(data).view(ours.dtype) if data.size else ours.new_empty(0)
        allowed = ROUNDING.get(ours.dtype, 0) if case.tolerance is None else case.tolerance
        defined = [place for place in range(ours.numel()) if place not in case.undefined]
        assert ours.numel() == theirs.numel()
        torch.testing.assert_close(ours.flatten()[defined], theirs[defined], rtol=allowed, atol=allowed, equal_nan=True)


def kinds(base=Op):
    """Those that TensorRT is given. A decoder's graph has two more, and never reaches it."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("stretto.targets.tensorrt.") and kind.infer is not Op.infer:
            yield kind
        yield from kinds(kind)


def test_every_kind_of_layer_has_a_recording(recorded):
    covered = {type(case.graph.layers[-1].op) for name, case in CASES.items() if key(name, 0) in recorded}
    assert set(kinds()) <= covered
