import pytest
import torch

from tests.harness import DTYPES, FLOATS, INTEGERS, check, sample

STATIC_AND_DYNAMIC = pytest.mark.parametrize("shapes", [None, ["1..7,3"]])


def calls(shapes):
    return [sample(n, 3) for n in ((4, 1, 7) if shapes else (4,))]


@pytest.mark.oldest
@STATIC_AND_DYNAMIC
def test_full(shapes):
    def model(x):
        shape = (x.shape[0], 2)
        return (
            [torch.full(shape, value) for value in (3, 1.5, True, float("-inf"), 2**40, 2**53 + 1)],
            [torch.full(shape, 2.75, dtype=dtype) for dtype in DTYPES],
            [torch.full_like(x, -2.75, dtype=dtype) for dtype in (None, torch.int32, torch.bool, torch.float16)],
            [x.new_full(shape, x.shape[0]), torch.full((), 7), torch.full((x.shape[0], 0), 1.0)],
            torch.full((x.shape[0], 5000), 2.0),
        )

    check(model, *calls(shapes), shapes=shapes)


@STATIC_AND_DYNAMIC
def test_zeros_and_ones(shapes):
    def model(x):
        n = x.shape[0]
        return [
            (make(n, 2, dtype=dtype), like(x, dtype=dtype), new((n,), dtype=dtype))
            for make, like, new in (
                (torch.zeros, torch.zeros_like, x.new_zeros),
                (torch.ones, torch.ones_like, x.new_ones),
            )
            for dtype in (None, *DTYPES)
        ]

    check(model, *calls(shapes), shapes=shapes)


@STATIC_AND_DYNAMIC
def test_arange(shapes):
    def model(x):
        n = x.shape[0]
        return (
            [torch.arange(n), torch.arange(1, n + 1, 3), torch.arange(n, 0, -2), torch.arange(-n, n)],
            [torch.arange(0, n, 0.5), torch.arange(0.5, 4, 0.75), torch.arange(9, -2, -4), torch.arange(3, 3)],
            [torch.arange(0, 20, n), torch.arange(2**40, 2**40 + n), torch.arange(-500.3, 500, 0.1)],
            [torch.arange(n, dtype=dtype) for dtype in (*FLOATS, *INTEGERS)],
        )

    check(model, *calls(shapes), shapes=shapes)


@pytest.mark.parametrize("shapes", [None, ["1..5", "1..6"]])
def test_meshgrid(shapes):
    def model(a, b, c):
        return [
            torch.meshgrid(*(v.to(dtype) for v in vectors), indexing=indexing)
            for vectors in ((a,), (a, b), (a, b, c), (a, c[0]))
            for indexing in ("ij", "xy")
            for dtype in (torch.int64, torch.float16, torch.bool)
        ]

    lengths = [(3, 4), (1, 1), (5, 6)][: 3 if shapes else 1]
    check(
        model,
        *((torch.arange(n) + 2**25 + 1, -torch.arange(m), torch.tensor([7, 11])) for n, m in lengths),
        shapes=shapes,
    )


def test_a_clone_is_a_tensor_of_its_own():
    inputs = tuple(sample(2, 3, dtype=dtype) for dtype in DTYPES)
    fast = check(lambda *xs: [(x.clone(), x.clone(memory_format=torch.contiguous_format)) for x in xs], inputs)
    addresses = [x.data_ptr() for pair in fast(*inputs) for x in pair] + [x.data_ptr() for x in inputs]
    assert len(set(addresses)) == len(addresses)


def test_casts_between_every_pair_of_dtypes():
    inputs = tuple(sample(9, dtype=dtype).abs() if dtype in FLOATS else sample(9, dtype=dtype) for dtype in DTYPES)
    check(lambda *xs: [x.to(dtype) for x in xs for dtype in DTYPES], inputs)
