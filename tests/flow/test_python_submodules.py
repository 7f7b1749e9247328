"""`in_pytorch` on a submodule that does not export."""

import gc
import io

import numpy as np
import pytest
import torch
from torch import nn

import stretto
from tests.harness import TF32, assert_same, check


class Stubborn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, nn.Linear(4, 4)

    def forward(self, x, count, flag=False):
        return self.function(self, x) if x.sum() > -1e9 and count == len(x) and flag else None


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.middle, self.last = Stubborn(function), nn.Linear(4, 2)
        self.eval()

    def forward(self, x):
        return self.last(self.middle(x * 2, x.shape[0], flag=True)["rows"])


def by_numpy(self, x):
    return {"rows": self.inner(torch.from_numpy(np.sort(x.numpy(), 0))), "note": "sorted"}


def compiled(model, *calls):
    calls = calls or (torch.randn(3, 4), torch.randn(1, 4), torch.randn(9, 4))
    return check(model, *calls, shapes=["1..9,4"], in_pytorch=["middle", "middle.inner"], fallback=True, float32=TF32)


def test_it_runs_between_two_engines_on_its_own_copy():
    model, x = Around(by_numpy), torch.randn(5, 4)
    fast = compiled(model)
    assert (len(fast.report.engines), len(fast.report.fallbacks)) == (2, 1)
    assert "forward" not in vars(model.middle)
    with torch.no_grad():
        expected = model(x)
        model.middle.inner.weight.zero_()
    gc.collect()
    with torch.inference_mode():
        assert_same(fast(x), expected, TF32)
    with pytest.raises(stretto.StrettoError, match="submodule 'middle' runs as Python, and a saved file holds no code"):
        fast.save(io.BytesIO())
    with pytest.raises(stretto.StrettoError, match="a swap does not reach"):
        fast.swap_weights(model)


def test_the_data_may_decide_its_sizes():
    compiled(Around(lambda self, x: {"rows": x[x[:, 0] > 0]}), torch.randn(6, 4), -torch.ones(2, 4))


def test_a_size_that_no_trial_showed_is_refused():
    fast = compiled(Around(lambda self, x: {"rows": x[x[:, 0] < 1000]}), torch.randn(3, 4))
    with pytest.raises(stretto.StrettoError, match="trial calls did not show"):
        fast(torch.full((3, 4), 1000.0))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: {"rows": x.add_(1)}, "writes to an argument"),
        (lambda self, x: {"rows": x, "": setattr(self, "last", x)}, "keeps state"),
        (lambda self, x: {"rows": x, "total": x.sum().item()}, "from one call to the next"),
    ],
)
def test_what_one_op_cannot_stand_for_is_refused(function, reason):
    with pytest.raises(stretto.StrettoError, match=reason):
        compiled(Around(function))
