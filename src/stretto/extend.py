"""What it takes to write a converter for an op of your own. The modules behind these names may change."""

from collections.abc import Callable
from typing import Any

import stretto.targets.tensorrt.converters  # noqa: F401 (so that a clash with a built-in converter shows at once)
from stretto import compat
from stretto.errors import StrettoError, Unsupported
from stretto.targets.pytorch.recording import DECLARED
from stretto.targets.tensorrt.builder.elementwise import activation, maximum, minimum, reduce, unary, where
from stretto.targets.tensorrt.builder.layout import concat, expand, gather, iota, narrow
from stretto.targets.tensorrt.builder.value import Value, equal
from stretto.targets.tensorrt.converters import registry
from stretto.targets.tensorrt.converters.matmul import product as matmul
from stretto.targets.tensorrt.converters.registry import Function

__all__ = [
    "Unsupported",
    "Value",
    "activation",
    "concat",
    "converts",
    "equal",
    "expand",
    "gather",
    "iota",
    "matmul",
    "maximum",
    "minimum",
    "narrow",
    "recordable",
    "reduce",
    "unary",
    "where",
]


def converts(*ops: Any) -> Callable[[Function], Function]:
    """Register the decorated function as the converter for these ops.

    An op is what `torch.library.custom_op` returns, an overload such as `torch.ops.my.op.default`, or
    `torch.ops.my.op` if it has only one.

    The function gets the op's arguments in the schema's order, with a `Value` for each tensor. A
    keyword-only parameter `out` gets the result's `dtype` and `shape`. It returns a `Value` for each
    result and then for each argument that the op writes to, or it raises `Unsupported` to leave that
    call to PyTorch.
    """
    return registry.converts(*map(_overload, ops))


def recordable(*ops: Any) -> None:
    """Vouch that CUDA graphs may hold these ops, which are given as for `converts`, in models made or loaded later.

    Each must only launch kernels on the current stream, and the same ones for the same sizes and numbers.
    """
    overloads = list(map(_overload, ops))
    for op in (op for op in overloads if not isinstance(op, compat.OpOverload)):
        raise StrettoError(f"{op!r} is not an op overload. Give one such as `torch.ops.my.op.default`.")
    DECLARED.update(overloads)


def _overload(op: Any) -> Any:
    if isinstance(op, compat.OpOverloadPacket) and len(op.overloads()) == 1:
        return getattr(op, op.overloads()[0])
    return compat.overload_of(op) or op
