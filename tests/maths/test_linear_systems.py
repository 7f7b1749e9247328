"""Small inverses, solutions and determinants."""

import pytest
import torch

import stretto
from tests.harness import Fn, check, sample


def shuffled(*shape):
    """Well conditioned matrices, whose pivots are not on the diagonal."""
    size = shape[-1]
    return (sample(*shape) * 0.2 + 2 * torch.eye(size))[..., torch.randperm(size), :]


@pytest.mark.oldest
@pytest.mark.parametrize("size", [1, 3, 8])
def test_inverses_solutions_and_determinants(size):
    def f(a, b):
        solved = torch.linalg.solve(a, b), torch.linalg.solve(a, b[0, :, 0]), torch.linalg.solve(a[0], b.mT, left=False)
        return a.inverse(), torch.linalg.det(a), *solved[: 3 if size < 8 else 1]

    calls = [(shuffled(n, size, size), sample(n, size, 2)) for n in (10, 9, 12)]
    check(f, *calls, shapes=[f"n=9..12,{size},{size}", f"n=9..12,{size},2"])


def test_zeros_on_the_diagonal_and_scales_far_apart():
    camera = torch.tensor([[0, 1200.0, 640], [1100, 0, 360], [0, 0, 1]])
    x = torch.stack([camera, camera * 1e-15, camera * 1e15, torch.eye(3).roll(1, 0)])
    fast = stretto.compile(Fn(lambda x: torch.linalg.inv(x)), (x,), fallback=False)
    torch.testing.assert_close(fast(x), torch.linalg.inv(x), rtol=1e-6, atol=0)


def test_a_singular_matrix_gives_nan_and_is_reported():
    x = torch.tensor([[[1.0, 2], [2, 4]], [[0, 1], [0, 2]], [[1, 2], [3, 4]]])
    check(lambda x: (torch.linalg.inv_ex(x).info, x.det()), x)
    inverse = stretto.compile(Fn(lambda x: x.inverse()), (x,))(x)
    assert inverse.isnan().flatten(1).all(1).tolist() == [True, True, False]


def test_a_larger_matrix_is_left_to_pytorch():
    (fallback,) = check(lambda x: x.inverse(), shuffled(9, 9), fallback=True).report.fallbacks
    assert "from 1 to 8" in fallback.reason
