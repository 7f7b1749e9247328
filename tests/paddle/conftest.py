import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

HAS_PADDLE = importlib.util.find_spec("paddle") is not None
MADE = os.environ.get("PADDLE_ORACLE")
"""A folder that `python -m tests.paddle.oracle` filled, to run these tests on a machine without Paddle."""


@dataclass
class Saved:
    folder: Path
    calls: list
    """Inputs, and the outputs that Paddle gives for them."""
    shapes: list | None
    labels: list | None = None


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    """Gives, by name, a model that Paddle has saved and run."""
    root = Path(MADE or tmp_path_factory.mktemp("paddle"))
    if not MADE:
        if not HAS_PADDLE:
            pytest.skip("needs Paddle, or PADDLE_ORACLE")
        command = [sys.executable, "-m", "tests.paddle.oracle", str(root)]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-3000:]

    def saved(name):
        if MADE and not (root / name).exists():
            pytest.skip(f"PADDLE_ORACLE holds no {name}")
        arrays = np.load(root / name / "expected.npz")

        def side(prefix):
            return [torch.from_numpy(arrays[key]) for key in arrays if key.startswith(prefix)]

        calls = [
            (side(f"in{call}_"), side(f"out{call}_")) for call in range(sum(k[:2] + k[-2:] == "in_0" for k in arrays))
        ]
        return Saved(root / name, calls, **json.loads((root / name / "about.json").read_text()))

    return saved


@pytest.fixture
def without_paddle(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
