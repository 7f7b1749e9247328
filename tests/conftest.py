import gc

import pytest
import torch

from stretto.runtime import bucketing

gc.set_threshold(20_000)  # Tracing makes millions of objects, and each full collection walks all of PyTorch.


def pytest_collection_modifyitems(config, items):
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRETTO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _short_ladders(monkeypatch):
    """On a GPU every dynamic model gets buckets, and a few show as much as two dozen."""
    monkeypatch.setattr(bucketing, "MAX_FIRST", 3)
