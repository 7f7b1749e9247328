"""Which function converts which op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from stretto import compat
from stretto.errors import StrettoError

aten: Any = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    arity: int | None
    takes_out: bool

    def __call__(self, args: Sequence[Any], out: Any) -> Any:
        return self.function(*args[: self.arity], **({"out": out} if self.takes_out else {}))


CONVERTERS: dict[Any, Converter] = {}


def converts(*ops: Any) -> Callable[[Function], Function]:
    """Register the decorated function as the converter for these op overloads.

    It gets the op's arguments in the schema's order, as many as it has parameters for, with
    defaults filled in. A keyword-only parameter `out` gets the result's `dtype` and `shape` (a tuple
    of these if there are several). It returns a `Value` or a sequence of them, which are then cast
    to the results' dtypes, or it raises `Unsupported`.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        arity = (
            None
            if inspect.Parameter.VAR_POSITIONAL in kinds
            else len(kinds) - kinds.count(inspect.Parameter.KEYWORD_ONLY)
        )
        for op in ops:
            if not isinstance(op, compat.OpOverload | compat.HigherOrderOperator):
                raise StrettoError(f"{op} is not an op overload. Name one, as in `torch.ops.aten.relu.default`.")
            if op in CONVERTERS:
                raise StrettoError(f"{op} already has a converter, {CONVERTERS[op].function.__qualname__}. Keep one.")
            CONVERTERS[op] = Converter(function, arity, "out" in parameters)
        return function

    return register
