import pytest
import torch

from stretto import api
from stretto.accelerator import building


@pytest.fixture(autouse=True)
def _inference(request, monkeypatch):
    """On a GPU, models as small as these would be left alone."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(building, "compares_speed", lambda: False)
    with torch.no_grad():
        yield


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one with each compile."""
    started, real = [], api.trace_sparing
    monkeypatch.setattr(api, "trace_sparing", lambda *args: started.append(1) or real(*args))
    return started
