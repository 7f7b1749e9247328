"""The two kinds of model that only Paddle itself can read."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import stretto
from tests.harness import TF32, assert_same
from tests.paddle.conftest import HAS_PADDLE
from tests.paddle.recipes import DATA

pytestmark = pytest.mark.skipif(not HAS_PADDLE, reason="needs Paddle")


def test_legacy_format(oracle):
    saved = oracle("legacy")
    assert (saved.folder / "inference.pdmodel").exists() and not (saved.folder / "inference.json").exists()
    fast = stretto.compile(saved.folder, shapes=saved.shapes, fallback=False)
    for inputs, expected in saved.calls:
        assert_same(list(fast(*inputs)), expected, TF32)


@pytest.mark.parametrize("name", ["split", "branch"])
def test_files_that_paddle_2_saved(name):
    arrays = {key: torch.from_numpy(x) for key, x in np.load(DATA / "legacy" / name / "reference_io.npz").items()}
    fast = stretto.compile(DATA / "legacy" / name, shapes=["1..4,2..20,16"], fallback=False)
    for call in range(2):
        assert_same(fast(arrays[f"in{call}_0"]), arrays[f"out{call}_0"], TF32)


def test_damaged_legacy_file(tmp_path):
    (tmp_path / "model.pdmodel").write_bytes(b"not a protobuf")
    with pytest.raises(stretto.StrettoError, match=r"Paddle cannot read .*model.pdmodel"):
        stretto.from_paddle(tmp_path)


LIVE = """
import numpy as np, paddle, stretto

class Gated(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = paddle.nn.Linear(3, 4), paddle.nn.Dropout(0.5)

    def forward(self, x, gate, offset=1.0):
        y = self.drop(self.linear(x))
        if gate.sum() > 0:
            y[:, 0] = 7
        half = y  # Without this, `paddle.jit.save` itself fails now and then. test_models.py has such a program.
        for _ in range(x.shape[0]):
            half = y * 0.5
            y = half + offset
        steps = paddle.zeros([x.shape[0], 4, 4])
        for step in range(paddle.to_tensor(4)):
            y = y + y[:, step].unsqueeze(1).tanh()
            steps[:, step, 1:] = y[:, 1:]
            if y.sum() > 30:
                break
        return steps * gate + half.unsqueeze(1)

layer = Gated()
fast = stretto.compile(layer, (paddle.ones([2, 3]),), {"gate": paddle.ones([4])}, shapes={"x": "1..5,3"})
assert not fast.report.fallbacks, fast.report
assert layer.training and layer.forward.__func__ is Gated.forward
layer.eval()
for rows, sign in ((1, 1), (5, -1)):
    x, gate = paddle.randn([rows, 3]), paddle.full([4], sign, "float32")
    np.testing.assert_allclose(fast(x.numpy(), gate=gate.numpy()), layer(x, gate).numpy(), atol=5e-3)
assert isinstance(result := fast(x, gate=gate), paddle.Tensor)
np.testing.assert_allclose(result.numpy(), layer(x, gate).numpy(), atol=5e-3)
"""


def test_live_layer(tmp_path):
    (tmp_path / "live.py").write_text(LIVE)  # Paddle reads a layer's source.
    done = subprocess.run([sys.executable, "live.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
