"""The first few random graphs. `-m slow` runs ten times as many seeds."""

import pytest
import torch

from tests.harness import check
from tests.layout.random_graphs import judge, reproduction


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 110))])
def test_a_random_graph_is_right(seed):
    print(reproduction(seed))
    verdict, details = judge(seed)
    assert verdict.startswith("right"), f"{verdict}\n{details}"
    assert "The bucket for" not in details


def test_a_remainder_beside_a_dynamic_reduction():
    """With a deep chain of layers for the remainder, TensorRT's build of this never ends."""
    check(lambda x: x % 3 + x.amax(), torch.randn(2, 3) * 9, torch.randn(6, 3) * 9, shapes=["1..6,3"])
