"""The option `kernels` reaches the program by every route, and Triton stays optional."""

import io
import subprocess
import sys

import pytest
import torch

import stretto
from stretto.compiled import runner_of
from stretto.integrations.dynamo import dispatch


@pytest.mark.parametrize(
    ("options", "allowed"), [({}, True), ({"kernels": False}, False), ({"fallback": False}, False)]
)
def test_it_survives_saving_and_a_swap(options, allowed):
    model = torch.nn.Linear(3, 2).eval()
    stretto.compile(model, (torch.ones(1, 3),), **options).save(file := io.BytesIO())
    loaded = stretto.load(io.BytesIO(file.getvalue()))
    assert runner_of(loaded).program.kernels is allowed
    loaded.swap_weights(model)
    assert runner_of(loaded).program.kernels is allowed


def test_the_back_end_takes_it(monkeypatch):
    programs, runner = [], dispatch.Runner
    monkeypatch.setattr(dispatch, "Runner", lambda program, **how: programs.append(program) or runner(program, **how))
    with torch.no_grad():
        torch.compile(lambda x: x + 1, backend="stretto", options={"kernels": False})(torch.ones(2))
    assert [program.kernels for program in programs] == [False]


def test_it_is_true_or_false():
    with pytest.raises(stretto.StrettoError, match="`kernels` is 'no'"):
        stretto.compile(torch.nn.ReLU(), (torch.ones(2),), kernels="no")
    with pytest.raises(stretto.StrettoError, match="`kernels` is 'no'"):
        stretto.accelerate(torch.nn.ReLU(), kernels="no")


def test_a_model_compiles_and_runs_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, stretto, stretto.targets.kernels as kernels\n"
        "assert not kernels.is_available()\n"
        "print(stretto.compile(torch.nn.ReLU().eval(), (torch.ones(2),))(torch.tensor([-1.0, 2.0])).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[0.0, 2.0]", result.stderr
