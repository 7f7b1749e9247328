"""Functions of one tensor that TensorRT has as they are, or nearly."""

from functools import partial

from stretto.builder.elementwise import expm1, trunc, unary
from stretto.builder.value import Value
from stretto.converters.registry import aten, converts

for _name in ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan"):
    converts(getattr(aten, _name).default)(partial(unary, _name))
converts(aten.reciprocal.default)(partial(unary, "recip"))
converts(aten.isnan.default)(partial(unary, "isnan"))
converts(aten.isinf.default)(partial(unary, "isinf"))
converts(aten.trunc.default)(trunc)


def _rounded(function: str, x: Value) -> Value:
    return unary(function, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "round"):
    converts(getattr(aten, _name).default)(partial(_rounded, _name))


@converts(aten.rsqrt.default)
def rsqrt(x: Value) -> Value:
    return unary("recip", unary("sqrt", x.widened()))


@converts(aten.expm1.default)
def exp_minus_one(x: Value) -> Value:
    return expm1(x.widened())
