"""Which function converts which op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stretto import compat
from stretto.errors import StrettoError

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    arity: int | None
    takes_out: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Converter":
        parameters = inspect.signature(function).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        arity = len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY) - kinds.count(inspect.Parameter.VAR_KEYWORD)
        return cls(function, None if inspect.Parameter.VAR_POSITIONAL in kinds else arity, "out" in parameters)

    def __call__(self, args: Sequence[Any], out: Any) -> Any:
        return self.function(*args[: self.arity], **({"out": out} if self.takes_out else {}))


CONVERTERS: dict[Any, Converter] = {}
NAMED: dict[str, Converter] = {}
"""For ops of libraries that may not be installed."""


def converts(*ops: Any) -> Callable[[Function], Function]:
    """Register the decorated function as the converter for these op overloads.

    It gets the op's arguments in the schema's order, as many as it has parameters for, with
    defaults filled in. A keyword-only parameter `out` gets the result's `dtype` and `shape` (a tuple
    of these if there are several). It returns a `Value` or a sequence of them, which are then cast
    to the results' dtypes, or it raises `Unsupported`.
    """

    def register(function: Function) -> Function:
        for op in ops:
            if not isinstance(op, compat.OpOverload):
                raise StrettoError(f"{op} is not an op overload. Name one, as in `torch.ops.aten.relu.default`.")
            if op in CONVERTERS:
                raise StrettoError(f"{op} already has a converter. Keep one.")
            CONVERTERS[op] = Converter.of(function)
        return function

    return register
