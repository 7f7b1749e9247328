"""Error, gamma and Bessel functions.

Each is reduced to parts that are smooth on an interval. A polynomial is fitted to each part when it
is first needed, against PyTorch's own float64 function.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor, special

from stretto.targets.tensorrt.builder.elementwise import log1p, polynomial, unary, where
from stretto.targets.tensorrt.builder.value import Value, binary, equal
from stretto.targets.tensorrt.converters.registry import aten, converts, prims

Exact = Callable[[Tensor], Tensor]
_MAX_DEGREE = 24
_NEGLIGIBLE = 2e-8
_ROOT_2 = math.sqrt(2)


def _coefficients(series: Polynomial) -> list[float]:
    return [float(coefficient) for coefficient in series.coef]


def _fitted(function: Exact, x: Value, low: float, high: float) -> Value:
    """`function(x)` to the precision of float32, where x is between `low` and `high`."""
    series = Chebyshev.interpolate(lambda at: function(torch.from_numpy(at)).numpy(), _MAX_DEGREE, [low, high])
    kept = Chebyshev(series.coef).trim(_NEGLIGIBLE * np.abs(series.coef).max())
    return polynomial((x - (low + high) / 2) * (2 / (high - low)), _coefficients(kept.convert(kind=Polynomial)))


def _tail(function: Exact, x: Value, low: float) -> Value:
    """The same from `low` to infinity, for a function that settles there."""
    return _fitted(lambda inverse: function(1 / inverse), 1 / x, 0, 1 / low)


def _even(function: Exact, x: Value, high: float) -> Value:
    """The same from `-high` to `high`, for an even function."""
    return _fitted(lambda square: function(square.sqrt()), x * x, 0, high * high)


def _scaled_erfc(size: Value) -> Value:
    """Of numbers that are not negative."""
    return _tail(lambda shifted: special.erfcx(shifted - 3) * shifted, size + 3, 3) / (size + 3)


@converts(aten.special_erfcx.default, prims.erfcx.default)
def erfcx(x: Value) -> Value:
    x = x.widened()
    right = _scaled_erfc(abs(x))
    return where(x < 0, 2 * unary("exp", x * x) - right, right)


@converts(aten.erfc.default, aten.special_erfc.default, prims.erfc.default)
def erfc(x: Value) -> Value:
    x = x.widened()
    right = unary("exp", -x * x) * _scaled_erfc(abs(x))
    return where(x < 0, 2 - right, right)


@converts(aten.special_log_ndtr.default)
def log_ndtr(x: Value) -> Value:
    t = x.widened() * (1 / _ROOT_2)
    return where(t < 0, unary("log", _scaled_erfc(abs(t)) * 0.5) - t * t, log1p(erfc(t) * -0.5))


def _inverse_erf(x: Value, rest: Value) -> Value:
    """`rest` is 1 - x * x, which the caller can work out without cancelling."""

    def ratio(w: Tensor) -> Tensor:
        at = (-(-w).expm1()).sqrt()
        return torch.div(-special.ndtri((-w).exp() / (2 + 2 * at)), _ROOT_2 * at)

    w = -unary("log", rest)
    root = unary("sqrt", w)
    far = root * _fitted(lambda inverse: ratio(inverse**-2) * inverse, 1 / root, 1 / 10.5, 1 / 2)
    return x * where(w < 4, _fitted(ratio, w, 0, 4), far)


@converts(aten.erfinv.default, aten.special_erfinv.default, prims.erf_inv.default)
def erfinv(x: Value) -> Value:
    x = x.widened()
    return _inverse_erf(x, (1 - x) * (1 + x))


@converts(aten.special_ndtri.default, prims.ndtri.default)
def ndtri(p: Value) -> Value:
    p = p.widened()
    return _inverse_erf(2 * p - 1, 4 * p * (1 - p)) * _ROOT_2


def _angle(x: Value) -> Value:
    """Pi times the distance from the nearest whole number, which keeps its precision near poles."""
    return (x - unary("round", x)) * math.pi


@converts(aten.lgamma.default, aten.special_gammaln.default, prims.lgamma.default)
def lgamma(x: Value) -> Value:
    x = x.widened()
    a = abs(x)
    log = unary("log", a)
    # The zeros at 1 and 2 are factored out. Below 1, lgamma(a) is lgamma(a + 1) - log(a).
    between = _fitted(lambda z: z.lgamma() / ((z - 1) * (z - 2)), where(a < 1, a + 1, a), 1, 4) * (a - 1)
    far = (a - 0.5) * (log - 1) + _tail(lambda z: z.lgamma() - (z - 0.5) * (z.log() - 1), a, 4)
    right = where(a < 1, between * a - log, where(a < 4, between * (a - 2), far))
    left = math.log(math.pi) - log - unary("log", abs(unary("sin", _angle(x)))) - right
    return where((x <= 0) & equal(unary("floor", x), x), math.inf, where(x < 0, left, right))


def _polygamma_from_zero(n: int, x: Value) -> Value:
    """Steps up by the recurrence to where the function is nearly a power, or a logarithm."""
    steps, factor = 4 + n, (-1.0) ** (n + 1) * math.factorial(n)
    z = x + steps
    if n:
        result = _tail(lambda at: special.zeta(n + 1, at) * at**n, z, steps) * binary("pow", z, -n)
    else:
        result = _tail(lambda at: at.log() - at.digamma(), z, steps) - unary("log", z)
    for step in reversed(range(steps)):
        result = result + (binary("pow", x + step, -n - 1) if n else 1 / (x + step if step else x))
    return result * factor


@converts(aten.polygamma.default, aten.special_polygamma.default)
def polygamma(n: int, x: Value) -> Value:
    x = x.widened()
    right = _polygamma_from_zero(n, where(x < 0, 1 - x, x))
    # The reflection needs a derivative of the cotangent, which is a polynomial in the cotangent.
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    angle = _angle(x)
    left = right * (-1) ** n - polynomial(1 / unary("tan", angle), _coefficients(derivative))
    return where(x < 0, where(equal(angle, 0), (-1) ** (n + 1) * math.inf if n else math.nan, left), right)


@converts(aten.digamma.default, aten.special_digamma.default, aten.special_psi.default, prims.digamma.default)
def digamma(x: Value) -> Value:
    return polygamma(0, x)


def _scaled_bessel_i(order: int, x: Value) -> Value:
    exact, a = (special.i0e, special.i1e)[order], abs(x.widened())
    near = _even(lambda at: exact(at) * at.exp() / at**order, a, 3) * unary("exp", -a)
    scaled = where(a < 3, near * a if order else near, _tail(lambda at: exact(at) * at.sqrt(), a, 3) / unary("sqrt", a))
    return where(x < 0, -scaled, scaled) if order else scaled


def _bessel_i(order: int, x: Value) -> Value:
    return _scaled_bessel_i(order, x) * unary("exp", abs(x.widened()))


def _bessel_k(order: int, scaled: bool, x: Value) -> Value:
    exact = (special.scaled_modified_bessel_k0, special.scaled_modified_bessel_k1)[order]

    def regular(at: Tensor) -> Tensor:
        k = exact(at) * (-at).exp()
        return torch.div(k - at.log() * special.i1(at) - 1 / at, at) if order else torch.add(k, at.log() * at.i0())

    x = x.widened()
    singular, smooth = unary("log", x) * _bessel_i(order, x), _even(regular, x, 1)
    near = smooth * x + singular + 1 / x if order else smooth - singular
    far = _tail(lambda at: exact(at) * at.sqrt(), x, 1) / unary("sqrt", x)
    near, far = (near * unary("exp", x), far) if scaled else (near, far * unary("exp", -x))
    return where(equal(x, 0), math.inf, where(x < 1, near, far))


_J, _Y = (special.bessel_j0, special.bessel_j1), (special.bessel_y0, special.bessel_y1)
_WAVES_FROM = 4


def _waves(order: int, x: Value) -> tuple[Value, Value]:
    """Bessel's J and Y for large x, where they are a sine and a cosine with slowly changing weights."""
    j, y = _J[order], _Y[order]
    p = _tail(lambda at: (j(at) * at.cos() + y(at) * at.sin()) * at.sqrt(), x, _WAVES_FROM)
    q = _tail(lambda at: (j(at) * at.sin() - y(at) * at.cos()) * at.sqrt(), x, _WAVES_FROM)
    cos, sin, root = unary("cos", x), unary("sin", x), unary("sqrt", x)
    return (p * cos + q * sin) / root, (p * sin - q * cos) / root


def _bessel_j(order: int, x: Value) -> Value:
    a = abs(x.widened())
    near = _even(lambda at: _J[order](at) / at**order, a, _WAVES_FROM)
    result = where(a < _WAVES_FROM, near * a if order else near, _waves(order, a)[0])
    return where(x < 0, -result, result) if order else result


def _bessel_y(order: int, x: Value) -> Value:
    x = x.widened()
    smooth = _even(
        lambda at: (_Y[order](at) - 2 / math.pi * (at.log() * _J[order](at) - order / at)) / at**order, x, _WAVES_FROM
    )
    singular = unary("log", x) * _bessel_j(order, x)
    near = smooth * x + 2 / math.pi * (singular - 1 / x) if order else smooth + 2 / math.pi * singular
    return where(equal(x, 0), -math.inf, where(x < _WAVES_FROM, near, _waves(order, x)[1]))


for _order in (0, 1):
    for _name, _function in {
        f"i{_order}e": partial(_scaled_bessel_i, _order),
        f"i{_order}": partial(_bessel_i, _order),
        f"modified_bessel_i{_order}": partial(_bessel_i, _order),
        f"bessel_j{_order}": partial(_bessel_j, _order),
        f"bessel_y{_order}": partial(_bessel_y, _order),
        f"modified_bessel_k{_order}": partial(_bessel_k, _order, False),
        f"scaled_modified_bessel_k{_order}": partial(_bessel_k, _order, True),
    }.items():
        converts(getattr(aten, f"special_{_name}").default)(_function)
converts(aten.i0.default)(partial(_bessel_i, 0))


@converts(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: Value) -> Value:
    x = x.widened()
    return where(abs(x) < 1, _even(lambda at: at.sin() / at, x, 1), where(unary("isinf", x), 0.0, unary("sin", x) / x))
