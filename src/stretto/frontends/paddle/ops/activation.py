"""Activations and dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.paddle.ops.elementwise import translate_unary
from stretto.frontends.paddle.registry import translates
from stretto.frontends.translation.values import Number

for _name in ("hardswish", "logsigmoid", "relu", "relu6", "silu", "softsign"):
    translate_unary(_name, getattr(F, _name))
translate_unary("sigmoid", torch.sigmoid)
translate_unary("swish", F.silu)
translate_unary("tanh_shrink", F.tanhshrink)


@translates("celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@translates("elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@translates("selu")
def selu(x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return F.elu(x, alpha) * scale


@translates("gelu")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


@translates("hardsigmoid")
def hardsigmoid(x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return (x * slope + offset).clamp(0, 1)


@translates("hardtanh")
def hardtanh(x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return x.clamp(t_min, t_max)


@translates("hardshrink")
def hardshrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return F.hardshrink(x, threshold)


@translates("softshrink")
def softshrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return F.softshrink(x, threshold)


@translates("leaky_relu")
def leaky_relu(x: Tensor, *, negative_slope: float = 0.02) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@translates("prelu")
def prelu(x: Tensor, alpha: Tensor, *, data_format: str = "NCHW", mode: str = "all") -> Tensor:
    if mode == "element":
        slope = alpha.reshape(x.shape[1:])
    else:
        trailing = x.ndim - 2 if mode == "channel" and data_format[1] == "C" else 0
        slope = alpha.reshape([-1] + [1] * trailing if x.ndim else [])
    return torch.where(x > 0, x, x * slope)


@translates("softplus")
def softplus(x: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(x, beta, threshold)


@translates("mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@translates("stanh")
def stanh(x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return torch.tanh(x * scale_a) * scale_b


@translates("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    return torch.where(x > threshold, x, value)


@translates("logit")
def logit(x: Tensor, *, eps: float = 0.0) -> Tensor:
    return torch.logit(x, eps or None)


@translates("maxout")
def maxout(x: Tensor, *, groups: int, axis: int = 1) -> Tensor:
    return x.unflatten(axis, (-1, groups)).amax(axis % x.ndim + 1)  # type: ignore[no-any-return]


@translates("swiglu")
def swiglu(x: Tensor, y: Tensor | None) -> Tensor:
    gate, value = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * value


@translates("softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@translates("log_softmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@translates("dropout")
def dropout(x: Tensor, seed: Any, p: Number, *, is_test: bool, mode: str = "downgrade_in_infer") -> Tensor:
    x = x if is_test else F.dropout(x, p)
    return x if mode == "upscale_in_train" else torch.mul(x, 1 - p)


@translates("rrelu")
def rrelu(x: Tensor, *, lower: float, upper: float, is_test: bool) -> Tensor:
    return F.leaky_relu(x, (lower + upper) / 2) if is_test else F.rrelu(x, lower, upper, training=True)
