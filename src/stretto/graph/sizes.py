"""Sizes as expressions over bounded symbols.

Integer sums and products are kept in one normal form, so `==` on two sizes says whether they are
spelled, and so known to be, the same. An order comparison gives a `bool` where the symbols' bounds
decide it and an expression otherwise. Branching on an undecided one raises `Unsupported`.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NoReturn, TypeAlias

from stretto.errors import Unsupported

Size: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Scalar: TypeAlias = "float | Expr"
Condition: TypeAlias = "bool | Expr"
Point: TypeAlias = Mapping[str, Any]
"""A value for each symbol, by name."""
Terms: TypeAlias = "dict[tuple[Expr, ...], int]"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: reduce(operator.add, terms),
    "mul": lambda *factors: reduce(operator.mul, factors),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "truediv": operator.truediv,
    "pow": operator.pow,
    "float": float,
    "log2": math.log2,
    "log": math.log,
    "log10": math.log10,
    "trunc": math.trunc,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "eq": operator.eq,
    "lt": operator.lt,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, yes, no: yes if condition else no,
}
LOGARITHMS = ("log", "log2", "log10")
_ROUNDINGS = ("trunc", "floor", "ceil", "round")
_LOGIC = ("eq", "lt", "and", "or", "not")
_INFIX = {"add": "+", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**"}
_INFIX |= {"eq": "==", "lt": "<", "and": "and", "or": "or"}
_OPPOSITE = {"eq": "!=", "lt": ">=", "and": "or", "or": "and"}
_BINDING = {"or": 1, "and": 2, "eq": 3, "lt": 3, "add": 4, "mul": 5, "floordiv": 5, "mod": 5, "truediv": 5, "pow": 7}


class Expr:
    """A number that is known only when the model is called."""

    def __add__(self, other: Any) -> Any:
        return _arithmetic("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _arithmetic("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _arithmetic("floordiv", other, self)

    def __mod__(self, other: Any) -> Any:
        return _arithmetic("mod", self, other)

    def __rmod__(self, other: Any) -> Any:
        return _arithmetic("mod", other, self)

    def __truediv__(self, other: Any) -> Any:
        return _arithmetic("truediv", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _arithmetic("truediv", other, self)

    def __pow__(self, other: Any) -> Any:
        return _arithmetic("pow", self, other)

    def __lt__(self, other: Any) -> Any:
        return _arithmetic("lt", self, other)

    def __gt__(self, other: Any) -> Any:
        return _arithmetic("lt", other, self)

    def __le__(self, other: Any) -> Any:
        return apply("not", apply("lt", other, self))

    def __ge__(self, other: Any) -> Any:
        return apply("not", apply("lt", self, other))

    def __bool__(self) -> NoReturn:
        raise Unsupported(f"it depends on {self}, which is known only at run time")

    __index__ = __float__ = __bool__


@dataclass(frozen=True, repr=False)
class Symbol(Expr):
    """A free size from `low` to `high`. Only one that data decides may be unbounded or a float."""

    name: str
    low: Any
    high: Any
    tuned: Any

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Call(Expr):
    """One of `FUNCTIONS` on sizes. Make these with `apply`, which simplifies."""

    function: str
    args: tuple[Any, ...]

    @cached_property
    def text(self) -> str:
        if self.function in _INFIX:
            return "(" + f" {_INFIX[self.function]} ".join(map(repr, self.args)) + ")"
        return f"{self.function}({', '.join(map(repr, self.args))})"

    def __repr__(self) -> str:
        return self.text

    def __str__(self) -> str:
        return spelled(self)

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def kind(self) -> type:
        if self.function in _LOGIC:
            return bool
        if self.function in _ROUNDINGS:
            return int
        if self.function in ("truediv", "float", *LOGARITHMS):
            return float
        return float if float in map(kind_of, self.args) else int

    @cached_property
    def bounds(self) -> tuple[Any, Any]:
        return _interval(self.function, [bounds(arg) for arg in self.args])


def spelled(size: Any, around: int = 0, negated: bool = False) -> str:
    """`size` as a person would write it in Python, as an operand of something that binds as tightly as `around`."""
    if isinstance(size, Call) and size.function == "not":
        return spelled(size.args[0], around, not negated)
    if negated and not (isinstance(size, Call) and size.function in _OPPOSITE):
        return f"(not {spelled(size, _BINDING['eq'])})"
    if not isinstance(size, Call):  # It may be a negative number, or a symbol such as "height/32".
        return f"({size})" if around > _BINDING["mul"] and re.search("^-|/", str(size)) else str(size)
    if size.function not in _INFIX:
        return f"{size.function}({', '.join(map(spelled, size.args))})"
    sign = _OPPOSITE[size.function] if negated else _INFIX[size.function]
    binding, (first, *rest) = _BINDING.get(sign, _BINDING[size.function]), size.args
    if size.function in ("and", "or"):
        parts = [spelled(arg, binding, negated) for arg in size.args]
    else:
        chains = size.function not in ("eq", "lt", "pow")
        parts = [spelled(first, binding + (not chains)), *(spelled(arg, binding + 1) for arg in rest)]
    text = re.sub(r"^-1 \* ", "-", f" {sign} ".join(parts)).replace(" + -", " - ")
    return f"({text})" if binding < around else text


def kind_of(size: Scalar) -> type:
    """`bool`, `int` or `float`."""
    if isinstance(size, Symbol):
        return type(size.tuned)
    return size.kind if isinstance(size, Call) else type(size)


def bounds(size: Scalar) -> tuple[Any, Any]:
    """Limits that `size` never passes. It need not reach them."""
    if isinstance(size, Symbol):
        return size.low, size.high
    return size.bounds if isinstance(size, Call) else (size, size)


def _interval(function: str, ranges: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    if function in _LOGIC:
        return 0, 1
    if function == "where":
        return min(ranges[1][0], ranges[2][0]), max(ranges[1][1], ranges[2][1])
    if function == "mul" and len(ranges) > 2:
        ranges = [ranges[0], _interval("mul", ranges[1:])]
    lows, highs = zip(*ranges, strict=True)
    compute = FUNCTIONS[function]
    if function in ("add", "min", "max"):
        return compute(*lows), compute(*highs)
    if function == "mul":
        corners = [a * b if a and b else 0 for a in ranges[0] for b in ranges[1]]
        return min(corners), max(corners)
    if function == "mod" and lows[1] > 0:
        return 0, min(highs[1] - 1, highs[0] if lows[0] >= 0 else math.inf)
    if function == "floordiv" and lows[1] >= 0 and lows[0] >= 0 and math.inf in highs:
        return 0, highs[0]
    if all(map(math.isfinite, lows + highs)):
        if function in (*_ROUNDINGS, "float") or (function in LOGARITHMS and lows[0] > 0):
            return compute(lows[0]), compute(highs[0])
        if function == "floordiv" and lows[1] == 0:
            ranges[1] = (1, max(1, highs[1]))
        divides = function in ("floordiv", "truediv") and ranges[1][0] * ranges[1][1] > 0
        if divides or (function == "pow" and highs[1] <= 64 and (lows[0] > 0 or lows[0] == 0 < lows[1])):
            corners = [compute(a, b) for a in ranges[0] for b in ranges[1]]
            return min(corners), max(corners)
    return -math.inf, math.inf


def _terms(size: Size) -> Terms:
    """An integer size as coefficients, keyed by the factors that each multiplies."""
    if not isinstance(size, Expr):
        return {(): int(size)} if size else {}
    if isinstance(size, Call) and size.function == "add":
        return {factors: count for term in size.args for factors, count in _terms(term).items()}
    if isinstance(size, Call) and size.function == "mul":
        first, *rest = size.args
        return {size.args: 1} if isinstance(first, Expr) else {tuple(rest): first}
    return {(size,): 1}


def _total(terms: Iterable[tuple[tuple[Expr, ...], int]]) -> Size:
    merged: Terms = {}
    for factors, count in terms:
        key = tuple(sorted(factors, key=repr))
        merged[key] = merged.get(key, 0) + count
    parts: list[Any] = []
    for factors, count in sorted(merged.items(), key=lambda term: (not term[0], repr(term[0]))):
        product = factors if count == 1 and factors else (count, *factors)
        if count:
            parts.append(product[0] if len(product) == 1 else Call("mul", product))
    return Call("add", tuple(parts)) if len(parts) > 1 else next(iter(parts), 0)


def _divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """`dividend` as `whole * divisor + rest`, taking out the terms that divide exactly."""
    if len(by := _terms(divisor)) != 1:
        return (1, 0) if dividend == divisor else (0, dividend)
    ((needed, step),) = by.items()
    whole: list[tuple[tuple[Expr, ...], int]] = []
    rest = whole.copy()
    for factors, count in _terms(dividend).items():
        left = list(factors)
        for factor in needed:
            if factor in left:
                left.remove(factor)
        if count % step == 0 and len(left) + len(needed) == len(factors):
            whole.append((tuple(left), count // step))
        elif not factors and not needed:
            whole.append(((), count // step))
            rest.append(((), count % step))
        else:
            rest.append((factors, count))
    return _total(whole), _total(rest)


def exact_quotient(whole: Size, part: Size) -> "Size | None":
    """`whole / part` if the one is spelled as a multiple of the other, as `b * n + b` is of `n + 1`."""

    def leading(size: Size) -> Size:
        return _total([max(_terms(size).items(), key=lambda term: (len(term[0]), list(map(repr, term[0]))))])

    quotient: Size = 0
    while whole != 0:
        term, rest = _divide(leading(whole), leading(part))
        if rest != 0:
            return None
        quotient, whole = quotient + term, whole - term * part
    return quotient


def _floordiv(dividend: Size, divisor: Size) -> Any:
    whole, rest = _divide(dividend, divisor)
    if rest == 0:
        return whole
    if isinstance(divisor, int) and divisor > 0:
        terms = _terms(rest)
        offset = terms.pop((), 0)
        if (common := math.gcd(divisor, *terms.values())) > 1:
            scaled = _total((factors, count // common) for factors, count in terms.items())
            return whole + (scaled + offset // common) // (divisor // common)
        match list(terms.items()):
            case [((Call("floordiv", (inner, int(first))),), 1)] if first > 0:
                return whole + (inner + offset * first) // (first * divisor)
    return whole + _settled(Call("floordiv", (rest, divisor)))


def _settled(call: Call) -> Any:
    low, high = call.bounds
    return low if low == high and call.kind is int else call


def _simplify(function: str, args: tuple[Any, ...]) -> Any:
    """A simpler spelling of an integer or logical call, or None."""
    match function, args:
        case "add", _:
            return _total(term for arg in args for term in _terms(arg).items())
        case "mul", (a, b):
            return _total((f + g, m * n) for f, m in _terms(a).items() for g, n in _terms(b).items())
        case "mul", _:
            return math.prod(args)
        case "pow", (base, int(exponent)) if 0 <= exponent <= 8:
            return math.prod([base] * exponent)
        case "floordiv", (a, b):
            return _floordiv(a, b)
        case "mod", (a, b):
            rest = _divide(a, b)[1]
            fits = rest == 0 or (known(rest >= 0) and known(rest < b))
            return rest if fits else _settled(Call("mod", (rest, b)))
        case "min" | "max", (a, b):
            for small, large in ((a, b), (b, a)):
                if known(small <= large):
                    return small if function == "min" else large
            return Call(function, tuple(sorted(args, key=repr)))
        case "eq", (a, b):
            low, high = bounds(a - b)
            return True if low == high == 0 else False if low > 0 or high < 0 else None
        case "lt", (a, b):
            low, high = bounds(a - b)
            return True if high < 0 else False if low >= 0 else None
        case "not", (Call("not", (inner,)),):
            return inner
        case ("and" | "or", (bool(fixed), other)) | ("and" | "or", (other, bool(fixed))):
            return other if fixed == (function == "and") else fixed
        case "where", (bool(condition), yes, no):
            return yes if condition else no
        case "trunc" | "floor" | "ceil" | "round", (whole,):
            return whole
    return None


def _as_ratio(size: Scalar) -> tuple[Size, int] | None:
    """A float size as an integer one over a power of two, where double precision is exact."""
    match size:
        case int() | float() if math.isfinite(size) and size.as_integer_ratio()[1] <= 1024:
            return size.as_integer_ratio()
        case Expr() if kind_of(size) is int:
            return size, 1
        case Call("float", (inner,)):
            return _as_ratio(inner)
        case Call("truediv", (a, int(b) | float(b))) if b and abs(math.frexp(b)[0]) == 0.5:
            return _as_ratio(Call("mul", (a, 1 / b)))
        case Call("add" | "mul" as function, (a, b)):
            if (p := _as_ratio(a)) and (q := _as_ratio(b)):
                top = p[0] * q[0] if function == "mul" else p[0] * q[1] + q[0] * p[1]
                return top, p[1] * q[1]
    return None


def _round_exactly(function: str, size: Scalar) -> "Size | None":
    """A rounded quotient in integer arithmetic, which an engine can do."""
    ratio = _as_ratio(size)
    if ratio is None and isinstance(size, Call) and size.function == "truediv":
        p, q = map(_as_ratio, size.args)
        ratio = (p[0] * q[1], p[1] * q[0]) if p and q else None
    if ratio is None:
        return None
    top, bottom = ratio
    if function == "floor" or bottom == 1 or (function == "trunc" and bounds(size)[0] >= 0):
        return top // bottom
    return -(-top // bottom) if function == "ceil" else None


def apply(function: str, *args: Any) -> Any:
    """Call one of `FUNCTIONS` on sizes, and simplify."""
    if not any(isinstance(arg, Expr) for arg in args):
        return FUNCTIONS[function](*args)
    simpler = None
    if function in _ROUNDINGS and kind_of(args[0]) is float:
        simpler = _round_exactly(function, args[0])
    elif float not in map(kind_of, args):
        simpler = _simplify(function, args)
    return _settled(Call(function, args)) if simpler is None else simpler


def _arithmetic(function: str, a: Any, b: Any) -> Any:
    numbers = isinstance(a, int | float | Expr) and isinstance(b, int | float | Expr)
    return apply(function, a, b) if numbers else NotImplemented


def known(condition: Condition) -> bool:
    """Whether `condition` holds at every size."""
    return condition is True


def minimum(a: Size, b: Size) -> Size:
    return apply("min", a, b)  # type: ignore[no-any-return]


def maximum(a: Size, b: Size) -> Size:
    return apply("max", a, b)  # type: ignore[no-any-return]


def all_of(conditions: Iterable[Condition]) -> Condition:
    return reduce(lambda a, b: apply("and", a, b), dict.fromkeys(conditions), True)


def evaluate(size: Any, point: Point, functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    if isinstance(size, Symbol):
        return point[size.name]
    if isinstance(size, Call):
        return functions[size.function](*(evaluate(arg, point, functions) for arg in size.args))
    return size


def evaluate_shape(shape: Shape, point: Point) -> tuple[int, ...]:
    return tuple(evaluate(size, point) for size in shape)


def substitute(size: Any, values: Point) -> Any:
    """`size` with the named symbols replaced by numbers or other sizes."""
    if isinstance(size, Symbol):
        return values.get(size.name, size)
    if isinstance(size, Call):
        return apply(size.function, *(substitute(arg, values) for arg in size.args))
    return size


def symbols(size: Any) -> Iterator[Symbol]:
    """The symbols in a size, or in nested tuples and lists of them."""
    if isinstance(size, Symbol):
        yield size
    elif isinstance(size, Call | tuple | list):
        for part in size.args if isinstance(size, Call) else size:
            yield from symbols(part)


def tuned(size: Any) -> Any:
    """The value of `size` at the sizes that the engine is tuned for."""
    return evaluate(size, {symbol.name: symbol.tuned for symbol in symbols(size)})


def linear(size: Size) -> tuple[Expr, int, int] | None:
    """`(unknown, scale, offset)` if `size` is `unknown * scale + offset`."""
    terms = _terms(size)
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((unknown,), scale)]:
            return unknown, scale, offset
    return None
