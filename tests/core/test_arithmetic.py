import itertools
import math

import pytest
import torch

from tests.harness import DEVICE, DTYPES, FLOATS, INTEGERS, check, sample


def pairs(dtype):
    """Three calls whose operands broadcast, with no zero in the second."""
    return [
        (sample(n, 3, dtype=dtype), torch.where((b := sample(3, dtype=dtype)) == 0, 3, b).to(dtype)) for n in (4, 1, 9)
    ]


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_sums_and_products(dtype):
    def model(a, b):
        scaled = torch.add(a, b, alpha=3), torch.sub(a, b, alpha=2), torch.rsub(a, b, alpha=3), torch.add(a, 3, alpha=4)
        return a + b, a - b, a * b, a / b, -a, *scaled, a * 100 * 7, 5 - a, a * 0.25, 1.5 + a, 2 / b, a + a.shape[0]

    check(model, *pairs(dtype), shapes=["1..9,3"])


def division_family(a, b):
    return (
        torch.fmod(a, b),
        a % b,
        a // b,
        torch.div(a, b, rounding_mode="floor"),
        torch.div(a, b, rounding_mode="trunc"),
    )


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_division_has_pytorchs_signs(dtype):
    def model(a, b):
        return division_family(a, b), division_family(a, -4 if dtype.is_signed else 4), 7 % b, 7 // b

    check(model, *pairs(dtype), shapes=["1..9,3"])


@pytest.mark.oldest
def test_division_of_integers_by_floats():
    a, b = torch.tensor([11, -11, 11, -11, 12, -12, 0, -1]), torch.tensor([4, 4, -4, -4, -4, 4, -3, 8])
    check(
        lambda a, b: [division_family(*pair) for pair in ((a, b), (a, -4), (a * 0.75, b * 0.5), (a * 0.75, -2.0))],
        (a, b),
    )


def test_float_remainders_are_exact():
    values = [1.0, 0.1, -0.3, 6.0, 3.0, 1e-30, 3e38, -16777216.0, 123456.789, 2**-20, 0.0, math.inf, math.nan]
    a, b = torch.tensor(list(itertools.product(values, values))).T.contiguous()
    fast = check(lambda a, b: torch.fmod(a, b), (a[:2], b[:2]), shapes=["n=2..200", "n"])
    expected = torch.fmod(a.double(), b.double()).float()
    torch.testing.assert_close(fast(a.to(DEVICE), b.to(DEVICE)).cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_whole_quotients_do_not_round_down():
    b = torch.arange(1.0, 200.0).repeat(50)
    a = b * torch.arange(1.0, 51.0).repeat_interleave(199)
    check(lambda a, b: (a // b, torch.div(a, b, rounding_mode="trunc"), (a / b).floor(), 1.0 // (b / 10)), (a, b))


def test_promotion_between_every_pair_of_dtypes():
    def model(*tensors):
        return [(a + b, a * b[0], a[0] + b[0]) for a, b in itertools.product(tensors, repeat=2)]

    check(model, tuple(sample(4, dtype=dtype) for dtype in DTYPES))


def test_numbers_beyond_a_half_type_are_not_rounded_to_it():
    check(lambda x: (x * 1e-8 * 1e4, (x / 1e3) * 1e5, x / 1e5), torch.tensor([1000.5, 300.0, -77.0]).half())


def test_int64_is_never_narrowed():
    ids = torch.tensor([5, 2**31, 2**32 + 1, -(2**40) - 3, 2**55 + 1])
    check(lambda x: (x + (2**33 + 1), x * 3, x // 1000, x % 1009, torch.fmod(x, -7), x > 2**32, x.sum()), ids)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_powers(dtype):
    def model(a, b):
        return (
            [a**e for e in (0, 1, 2, 3, 5, -1, -2, -3, 0.5, -0.5, 1.7)],
            a**b,
            a ** b.round(),
            2**b,
            (-2) ** b.round(),
        )

    check(model, *pairs(dtype), shapes=["1..9,3"])


def test_integer_powers_are_exact():
    def model(base, exponent):
        narrow = base.int() ** 2, base.to(torch.int8) ** 3
        return base**2, base**5, base**0, base**exponent, 3**exponent, base.abs() ** 0.5, base**-exponent, narrow

    check(model, (torch.tensor([-3, -1, 0, 2, 7, 4099, 1]), torch.tensor([5, 39, 0, 35, 11, 2, 9])))
