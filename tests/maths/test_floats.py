"""Functions of floats where OpInfo's samples do not go: tiny, huge, infinite, NaN and signed zero."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import stretto
from tests.harness import DEVICE, FLOATS, Fn, assert_same, check

INF, NAN = math.inf, math.nan
EDGES = torch.tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -3, 1e-30, -1e-30, 3e38, -3e38, INF, -INF, NAN])


def both_signs(low, high):
    sizes = torch.logspace(math.log10(low), math.log10(high), 400)
    return torch.cat([sizes, -sizes])


def assert_accurate(functions, x, *, relative, floor=0.0):
    """Against float64. `floor` is an absolute error, for functions that cross zero away from the origin."""
    fast = stretto.compile(Fn(lambda x: {name: f(x) for name, f in functions.items()}), (x,), fallback=False)
    for name, got in fast(x.to(DEVICE)).items():
        want = functions[name](x.double()).float()
        wrong = ~torch.isclose(got.cpu(), want, rtol=relative, atol=max(floor, 1e-37), equal_nan=True)
        assert not wrong.any(), f"{name}({x[wrong][:4]}) is {got.cpu()[wrong][:4]}, not {want[wrong][:4]}"


def named(space, names):
    return {name: getattr(space, name) for name in names.split()}


@pytest.mark.oldest
def test_functions_keep_their_relative_precision_at_every_magnitude():
    functions = named(torch, "log1p expm1 log2 log10 exp2 asinh acosh atanh erfc erfinv sign frac")
    functions |= named(special, "erfcx ndtri log_ndtr i0e i1e") | named(F, "softplus logsigmoid mish")
    near_one = 1 - torch.logspace(-7, -1, 30)
    x = torch.cat([both_signs(1e-30, 1e30), both_signs(0.01, 9), near_one, -near_one, 2 - near_one, EDGES[:10]])
    assert_accurate(functions, x, relative=2e-5)


def test_functions_match_eager_at_infinities_zeros_and_nan():
    functions = named(torch, "log1p expm1 log2 log10 exp2 asinh acosh atanh erfc erfinv sign frac lgamma digamma")
    functions |= named(torch, "angle isfinite isposinf isneginf nan_to_num frexp logit")
    functions |= named(special, "erfcx ndtri log_ndtr i0e i1e entr") | named(F, "softplus logsigmoid")
    check(lambda x: {name: function(x) for name, function in functions.items()}, EDGES)


def test_gamma_functions():
    x = torch.cat([both_signs(1e-4, 0.9), torch.logspace(0, 6, 400), -torch.arange(40) - 0.3, -torch.arange(9) - 0.99])
    functions = named(torch, "lgamma digamma") | {f"polygamma {n}": lambda x, n=n: x.polygamma(n) for n in (1, 2, 5)}
    assert_accurate(functions, x, relative=2e-5, floor=5e-6)


def test_bessel_functions():
    growing = "i0 i1 modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1"
    x = torch.cat([both_signs(1e-4, 60), torch.zeros(1)])
    assert_accurate(named(special, growing), x, relative=2e-5)
    waves = "bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0"
    assert_accurate(named(special, waves), x, relative=2e-5, floor=5e-6)


def test_logarithms_are_exact_at_powers_of_their_base():
    twos, tens = torch.arange(-126.0, 128), torch.arange(-37.0, 38)
    inputs = (2 ** twos.double()).float(), (10 ** tens.double()).float(), twos
    fast = stretto.compile(Fn(lambda a, b, n: (a.log2(), b.log10(), n.exp2())), inputs, fallback=False)
    for got, want in zip(fast(*inputs), (twos, tens, inputs[0]), strict=True):
        assert torch.equal(got, want)


def test_functions_of_two_floats_on_every_pair_of_edges():
    functions = named(torch, "atan2 hypot fmax fmin maximum minimum logaddexp xlogy isclose heaviside")
    check(lambda a, b: {name: f(a, b) for name, f in functions.items()}, (EDGES[:, None].clone(), EDGES))
    check(lambda a, b: (a.copysign(b), b.signbit(), 1 / a.copysign(b)), (EDGES[:, None].clone(), EDGES[:-1]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_do_not_overflow_inside_an_op(dtype):
    def model(x):
        return x.var(), x.std(1), x.norm(), x.hypot(x), x.logsumexp(0), F.softplus(x), x.asinh()

    x = (torch.randn(4, 50) * 200).to(dtype)
    fast = stretto.compile(Fn(model), (x,), fallback=False)
    assert_same(fast(x), tuple(result.to(dtype) for result in model(x.float())))


def test_distances_between_close_points_far_from_the_origin():
    x = 1000 + torch.randn(30, 4)
    fast = stretto.compile(Fn(lambda x: torch.cdist(x, x)), (x,), fallback=False)
    assert_same(fast(x), torch.cdist(x.double(), x.double()).float())


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_keep_nan_in_every_float_type(dtype):
    def model(a, b):
        clamped = F.hardtanh(a), F.hardsigmoid(a), F.hardswish(a), a.clamp(min=0), a.clamp(b, b + 1)
        return *clamped, a.maximum(b), a.minimum(b), a.fmax(b), a.fmin(b), (a + b).amax(0), *(a + b).min(1), a.sign()

    values = torch.tensor([1, NAN, -2, 0.5], dtype=dtype)
    check(model, (values[:, None].clone(), values[[0, 2]]), (values[[0, 2, 3, 0], None], values[:2]))
