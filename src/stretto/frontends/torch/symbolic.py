"""Translates PyTorch's symbolic numbers into size expressions."""

import math
from functools import reduce
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph.aten import DATA_DEPENDENT
from stretto.graph.sizes import Call, Symbol, apply, bounds

_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "Min": "min", "Max": "max", "And": "and", "Or": "or",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
    "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv",
    "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow",
    "Equality": "eq", "StrictLessThan": "lt",
}  # fmt: skip
_UNARY = {
    "ToFloat": "float", "TruncToInt": "trunc", "RoundToInt": "round", "Not": "not",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil",
    "OpaqueUnaryFn_log2": "log2",
}  # fmt: skip
_DERIVED: dict[str, Any] = {
    "Unequality": lambda a, b: apply("not", apply("eq", a, b)),
    "StrictGreaterThan": lambda a, b: a > b,
    "GreaterThan": lambda a, b: a >= b,
    "LessThan": lambda a, b: a <= b,
    "CeilDiv": lambda a, b: -(-a // b),
    "Abs": lambda a: apply("max", a, -a),
    "Identity": lambda a: a,
    "TruncToFloat": lambda a: apply("float", apply("trunc", a)),
    "OpaqueUnaryFn_sqrt": lambda a: a**0.5,
    "ModularIndexing": lambda a, b, c: a // b % c,
    "Where": lambda *args: apply("where", *args),
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *pairs: reduce(
        lambda no, pair: apply("where", pair[1], pair[0], no), pairs[-2::-1], pairs[-1][0]
    ),
}
LOGARITHMS = {"log": math.log(2), "log10": math.log10(2)}
"""Each is traced as `log2` times this."""


class Untranslatable(StrettoError):
    """The model does arithmetic on sizes that size expressions cannot spell."""


class Translator:
    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}
        """Translations so far. The inputs' symbols are entered before tracing."""
        self.shape_env: Any = None

    def __call__(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.shape_env = self.shape_env or value.node.shape_env
            return self.sympy(value.node.expr)
        return value

    def sympy(self, expression: Any) -> Any:
        if expression not in self.known:
            self.known[expression] = self._translate(expression)
        return self.known[expression]

    def _translate(self, expression: Any) -> Any:
        name = type(expression).__name__
        if name in ("BooleanTrue", "BooleanFalse"):
            return bool(expression)
        if expression.is_Symbol:
            return self._data_dependent(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if name not in (*_FUNCTIONS, *_UNARY, *_DERIVED):
            raise Untranslatable(
                f"The model computes {expression} from a dynamic size. Fix that size, or compute this on tensors."
            )
        args = [self.sympy(arg) for arg in expression.args]
        match name, args:
            case "FloatTrueDiv", [sealed, 1.0]:
                return sealed
            case "Mul", [float(factor), Call("log2", (inner,))] if factor in LOGARITHMS.values():
                return apply(next(key for key, value in LOGARITHMS.items() if value == factor), inner)
        if name in _FUNCTIONS:
            return reduce(lambda a, b: apply(_FUNCTIONS[name], a, b), args)
        return apply(_UNARY[name], *args) if name in _UNARY else _DERIVED[name](*args)

    def _data_dependent(self, symbol: Any) -> Symbol:
        name = DATA_DEPENDENT + symbol.name
        if not symbol.is_integer:
            return Symbol(name, -math.inf, math.inf, 1.0)
        limits = self.shape_env.var_to_range[symbol]
        low, high = (
            int(end) if abs(float(end)) < 2**62 else math.copysign(math.inf, float(end))
            for end in (limits.lower, limits.upper)
        )
        return Symbol(name, low, high, high if math.isfinite(high) else max(low, 1))


def defined(size: Any) -> Any:
    """`size`, dividing by 1 in place of 0. A condition is also tested at sizes at which the model never reaches it."""
    if not isinstance(size, Call):
        return size
    args = [defined(arg) for arg in size.args]
    if size.function in ("floordiv", "mod", "truediv") and math.prod(bounds(args[1])) <= 0:
        args[1] = apply("where", apply("eq", args[1], 0), 1, args[1])
    return size if tuple(args) == size.args else apply(size.function, *args)
