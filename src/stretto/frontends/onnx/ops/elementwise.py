"""Arithmetic, comparisons, casts and activations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto import compat
from stretto.frontends.onnx.dtypes import CODES, carried
from stretto.frontends.onnx.known import from_tensor, is_constant, lone_number
from stretto.frontends.onnx.ops import sizes
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.values import Known, Numbers, Value, as_tensor, numbers


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @translates(name)
    def unary(x: Tensor) -> Tensor:
        return function(x)


for _name in (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor", "IsNaN",
    "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
):  # fmt: skip
    _unary(_name, getattr(torch, _name.lower()))
_unary("Erf", lambda x: cast_to(x.erf(), x.dtype))
_unary("Not", torch.logical_not)
_unary("BitwiseNot", torch.bitwise_not)
_unary("HardSwish", F.hardswish)
_unary("Mish", F.mish)
_unary("Softplus", F.softplus)
_unary("Softsign", F.softsign)


def _binary(name: str, function: Callable[[Any, Any], Any], commutes: bool = False) -> None:
    """A constant goes in as a number, which is how the compiler's patterns expect to find it."""

    @translates(name)
    def binary(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None, device: torch.device) -> Any:
        if broadcast and axis is not None:  # Up to opset 6.
            b = as_tensor(b, device).reshape(*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim))
        if commutes and lone_number(a, b.ndim) is not None:
            a, b = b, a
        number = lone_number(b, a.ndim)
        return function(as_tensor(a, device), as_tensor(b, device) if number is None else number)


def _divide(a: Tensor, b: Any) -> Tensor:
    return torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(a: Tensor, b: Any) -> Tensor:
    if not a.is_floating_point() and (b.is_floating_point() if isinstance(b, Tensor) else isinstance(b, float)):
        return a.double().pow(b).to(a.dtype)  # The result is truncated, so it must not fall just short.
    return cast_to(a.pow(b), a.dtype)


_binary("Add", operator.add, commutes=True)
_binary("Mul", operator.mul, commutes=True)
for _name, _function in {
    "Sub": operator.sub, "Div": _divide, "Pow": _power, "Equal": operator.eq, "Less": operator.lt,
    "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge, "And": operator.and_,
    "Or": operator.or_, "Xor": operator.xor, "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}.items():  # fmt: skip
    _binary(_name, _function)


@translates("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    return a.remainder(b).copysign(b) if a.is_floating_point() else a.remainder(b)


@translates("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    bits = 8 * x.dtype.itemsize
    inside, some = (count >= 0) & (count < bits), count.clamp(0, bits - 1)
    if direction == "LEFT":
        return torch.where(inside, x << some, 0)
    return torch.where(inside, x >> some, -(x < 0).to(x.dtype))


def _variadic(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @translates(name)
    def variadic(inputs: list[Tensor]) -> Tensor:
        return functools.reduce(function, inputs)


_variadic("Max", torch.maximum)
_variadic("Min", torch.minimum)
_variadic("Sum", torch.add)


@translates("Mean")
def mean(inputs: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, inputs) / len(inputs)


@translates("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@translates("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == torch.inf) & bool(detect_positive)) | ((x == -torch.inf) & bool(detect_negative))


def cast_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A needless cast to float32 would tell `precision` to keep that type."""
    return x if x.dtype == dtype else x.to(dtype)


@translates("Cast")
def cast(x: Tensor, *, to: int) -> Tensor:
    return cast_to(x, carried(to))


@translates("CastLike")
def cast_like(x: Value, like: Value, *, device: torch.device) -> Value:
    if isinstance(x, Known) and is_constant(x):
        with compat.untraced():
            return from_tensor(x.tensor(torch.device("cpu")).to(like.dtype))
    followed = sizes.cast(x, to=CODES[like.dtype]) if isinstance(x, Known) else None
    return followed or cast_to(as_tensor(x, device), like.dtype)


@translates("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(carried(to))


@translates("Clip")
def clip(x: Tensor, min: Any, max: Any, *, device: torch.device) -> Tensor:  # noqa: A002 (the attributes' names)
    if is_constant([min, max]):
        return x if min is None and max is None else x.clamp(numbers(min)[0], numbers(max)[0])
    return x.clamp(*(end if end is None else as_tensor(end, device).reshape(()) for end in (min, max)))


@translates("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@translates("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return F.elu(x, alpha) * gamma


@translates("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@translates("PRelu")
def prelu(x: Tensor, slope: Tensor, *, opset: int) -> Tensor:
    if opset < 7 and slope.ndim == 1 and x.ndim > 2:  # It had one slope for each channel.
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return torch.where(x < 0, x * slope, x)


@translates("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@translates("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@translates("Dropout", constant="training_mode")
def dropout(x: Tensor, ratio: Any, training_mode: Numbers | None, *, outputs: int, opset: int) -> tuple[Tensor, ...]:
    if training_mode and training_mode[0] and not (is_constant(ratio) and numbers(ratio) == [0]):
        raise NotImplementedError("it is in training mode; export the model for inference")
    return (x, torch.ones_like(x, dtype=torch.bool if opset >= 10 else None)) if outputs > 1 else (x,)
