"""Integer results are exact over the whole range of each type."""

import pytest
import torch

from tests.harness import INTEGERS, check


def extremes(dtype):
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 1, -1, 15, 16]).to(dtype)
    return torch.cat([edges, torch.randint(limits.min, limits.max, (14,), dtype=dtype)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_operations(dtype):
    def model(a, b, count):
        scalars = a & 15, a & 0, a & 100, a | 6, 5 ^ a, a << 3, a >> 2, 1 << count
        return a & b, a | b, a ^ b, ~a, a << count, a >> count, *scalars

    counts = torch.arange(torch.iinfo(dtype).bits + 2).to(dtype)
    check(model, (extremes(dtype)[:, None], extremes(dtype), counts))


def test_bitwise_operations_promote_and_take_any_size():
    def model(a, b, flag):
        return a ^ b, b & flag, flag | True, flag & False, flag.any() | True, a & -2, a | 2**40, a[0] ^ a[-1]

    calls = [(extremes(torch.int64)[:n], extremes(torch.int8)[:n], torch.rand(n) > 0.5) for n in (9, 1, 23)]
    check(model, *calls, shapes=["n=1..23", "n", "n"])


def test_int64_is_not_narrowed():
    def model(x):
        small = x % 7 + 2**20
        extreme = x.argmax(1), x.argmin(), *x.max(0), *x.aminmax(), *x.cummax(1), *x.cummin(0), x.fmax(x.flip(0))
        sums = x.sum(0), x.nansum(), x.trace(), x.tril(), x.sign(), torch.einsum("ij,kj->ik", x, small - 2**20)
        return *extreme, *sums, small.prod(1), small.cumprod(1), torch.linalg.cross(small, small * small)

    check(model, 2**55 + torch.randint(0, 9, (4, 3)))
