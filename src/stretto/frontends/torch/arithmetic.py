"""Python's functions on numbers, in forms that keep a dynamic size dynamic, and round as Python does."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from stretto import compat
from stretto.frontends.torch.symbolic import LOGARITHMS

_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_SUMS_AND_PRODUCTS = [f"__{side}{name}__" for name in ("add", "sub", "mul") for side in ("", "r")]


def _number(x: Any) -> Any:
    x = x.item() if isinstance(x, torch.Tensor) else x
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


def _float(x: Any) -> Any:
    return torch.sym_float(_number(x))


def _int(x: Any) -> Any:
    return torch.sym_int(_number(x))


def _sqrt(x: Any) -> Any:
    return torch.sym_sqrt(_float(x))


def _log(name: str, x: Any) -> Any:
    """PyTorch has only `log2` for sizes. The translator knows the others by their factors."""
    x = _float(x)
    return _sealed(compat.size_log2(x) * LOGARITHMS[name]) if type(x) is torch.SymFloat else getattr(math, name)(x)


def _log_to_base(x: Any, base: Any = None) -> Any:
    return _log("log", x) if base is None else _log("log", x) / _log("log", base)


def _log2(x: Any) -> Any:
    return compat.size_log2(_float(x))


def _whole(rounding: Callable[[Any], Any], x: Any) -> Any:
    return x if type(x) is torch.SymInt else _float(rounding(x))


def _is_size(x: Any) -> bool:
    return type(x) in _PLAIN_TYPES


def _is_traced(x: Any) -> bool:
    return _is_size(x) or (isinstance(x, torch.Tensor) and compat.is_traced(x))


def _holds_size(x: Any) -> bool:
    return isinstance(x, tuple | list) and any(map(_is_size, x))


def _stand_in(original: Any, dynamic: Callable[..., Any], applies: Callable[[Any], bool]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        # Dynamo, which reads the bodies of `torch.cond` and its kin, knows the originals.
        if torch.compiler.is_dynamo_compiling() or options or not any(map(applies, args)):
            return original(*args, **options)
        return dynamic(*args)

    return call


_FORMS: list[tuple[Any, Callable[..., Any], Callable[[Any], bool]]] = [
    (len, lambda x: x.__len__(), lambda x: isinstance(x, torch.Tensor)),
    (int, _int, _is_traced),
    (float, _float, _is_traced),
    (divmod, lambda a, b: (a // b, a % b), _is_size),
    (isinstance, lambda x, kinds: isinstance(x, kinds) or issubclass(_PLAIN_TYPES[type(x)], kinds), _is_size),
    (math.sqrt, _sqrt, _is_traced),
    (math.isqrt, lambda n: _int(_sqrt(n)), _is_size),
    (math.exp, lambda x: math.e ** _float(x), _is_traced),
    (math.log, _log_to_base, _is_size),
    (math.log2, _log2, _is_size),
    (math.log10, partial(_log, "log10"), _is_size),
    (np.sqrt, _sqrt, _is_size),
    (np.log, partial(_log, "log"), _is_size),
    (np.log2, _log2, _is_size),
    (np.floor, partial(_whole, math.floor), _is_size),
    (np.ceil, partial(_whole, math.ceil), _is_size),
    (np.prod, math.prod, _holds_size),
]
STAND_INS = {id(form[0]): _stand_in(*form) for form in _FORMS}
"""By the `id` of each original. On plain numbers they are the originals."""


def _sealed(x: Any) -> Any:
    """SymPy does not look into a quotient."""
    return x / 1.0 if type(x) is torch.SymFloat and (x.node.expr.is_Add or x.node.expr.is_Mul) else x


@contextmanager
def floats_in_order() -> Iterator[None]:
    """SymPy would make `n * 0.1 * 10` into `n * 1.0`, which rounds down to another integer at some sizes."""
    import torch.fx.experimental.sym_node  # noqa: PLC0415 (slow; until then the operators are only stubs)

    def in_order(method: Any) -> Any:
        return lambda a, b: method(_sealed(a), _sealed(b))

    with ExitStack() as scopes:
        for kind, name in product((torch.SymInt, torch.SymFloat), _SUMS_AND_PRODUCTS):
            scopes.enter_context(compat.replaced(kind, name, in_order(getattr(kind, name))))
        yield
