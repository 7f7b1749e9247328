"""Where each ONNX op finds its translation into torch calls.

Besides an op's own attributes, a translation may ask for `opset` and for the number of its `outputs`. An op that
takes any number of operands gets them as one list.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from stretto import compat
from stretto.frontends.onnx.known import from_tensor, is_constant, is_few, known
from stretto.frontends.translation.blocks import Op
from stretto.frontends.translation.operands import Translation, is_known
from stretto.frontends.translation.values import Known, Value, numbers

F = TypeVar("F", bound=Callable[..., Any])

NEWEST_OPSET = 29
RANDOM = ("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_CPU = torch.device("cpu")


class Rule(Translation):
    def __init__(self, function: Callable[..., Any], constant: str = "", moved: str = "") -> None:
        super().__init__(function)
        self.names = [name for name, _ in self.operands]
        first = next(iter(inspect.signature(function).parameters.values()))
        self.variadic = first.name == "inputs" and first.annotation in (list[Tensor], list[Value], list[Known])
        self.constant = [self.names.index(name) for name in constant.split()]
        self.moved = [self.names.index(name) for name in moved.split()]

    def packed(self, operands: Sequence[Any]) -> Sequence[Any]:
        return [list(operands)] if self.variadic else operands


TRANSLATIONS: dict[str, Rule] = {}
FOLLOWERS: dict[str, Rule] = {}


def _registrar(table: dict[str, Rule], names: Sequence[str], **options: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            assert name not in table, f"{name} is registered twice"
            table[name] = Rule(function, **options)
        return function

    return register


def translates(*names: str, constant: str = "", moved: str = "") -> Callable[[F], F]:
    """Register a function that returns an op's result, or its first few as a tuple.

    `constant` names the operands, such as axes, that must be known to compile it. `moved` names those whose elements
    it only rearranges, so that sizes stay sizes on their way through.
    """
    return _registrar(TRANSLATIONS, names, constant=constant, moved=moved)


def follows(*names: str) -> Callable[[F], F]:
    """Register a function to try first when every operand is `Known` and some are symbols. None declines."""
    return _registrar(FOLLOWERS, names)


def translate(op: Op, operands: Sequence[Any], device: torch.device) -> tuple[Any, ...]:
    rule, result = TRANSLATIONS[op.name], None
    operands = rule.packed(operands)
    for index in rule.constant if torch.compiler.is_exporting() else ():
        if index < len(operands) and isinstance(operands[index], Tensor):
            raise ValueError(
                f"its operand '{rule.names[index]}' must be known in order to compile, but comes from the inputs' "
                "values. Give example inputs, which fix it, or make it a constant in the file"
            )
    if op.name not in RANDOM and all(map(is_known, operands)):
        if is_constant(list(operands)):
            result = _folded(rule, op, operands)
        elif op.name in FOLLOWERS:
            result = FOLLOWERS[op.name](op, operands, device)
        elif rule.moved:
            result = _moved(rule, op, operands)
    return _as_tuple(rule(op, operands, device) if result is None else result)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _folded(rule: Rule, op: Op, operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """The results, worked out now if they are small, since they may be sizes, axes or bounds."""
    with compat.untraced():
        results = _as_tuple(rule(op, operands, _CPU))
        if all(isinstance(x, Known) or (isinstance(x, Tensor) and is_few(x.shape)) for x in results):
            return tuple(from_tensor(x) if isinstance(x, Tensor) else x for x in results)
    return None


def _moved(rule: Rule, op: Op, operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Runs the op on the places of the elements, to see where each one goes."""
    elements: list[Any] = []
    dtypes = set()

    def places(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(places, value))
        dtypes.add(value.dtype)
        elements.extend(value.items)
        return known(range(len(elements) - len(value.items), len(elements)), torch.int64, value.shape)

    stand_ins = [places(value) if index in rule.moved else value for index, value in enumerate(operands)]
    if len(dtypes) != 1 or not is_constant(stand_ins) or not (results := _folded(rule, op, stand_ins)):
        return None
    (dtype,) = dtypes
    return tuple(known((elements[place] for place in numbers(x)), dtype, x.shape) for x in results)
