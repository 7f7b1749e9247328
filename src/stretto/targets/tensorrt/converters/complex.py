"""Ops on complex tensors, as arithmetic on their real and imaginary parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stretto.graph.aten import Var, leaves, map_leaves
from stretto.targets.tensorrt.builder.elementwise import maximum, unary, where
from stretto.targets.tensorrt.builder.pair import Pair
from stretto.targets.tensorrt.builder.value import Value, equal
from stretto.targets.tensorrt.converters.registry import CONVERTERS, Converter, Function, aten

_COMPLEX: dict[Any, Converter] = {}
_PARTWISE_NAMES = (
    "view _unsafe_view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as "
    "broadcast_to permute transpose swapaxes swapdims movedim t mT numpy_T repeat tile flip roll split "
    "split_with_sizes chunk unbind slice narrow select index index_select gather diagonal tril triu "
    "slice_scatter select_scatter index_put index_copy neg sum mean cumsum zeros zeros_like new_zeros empty "
    "empty_like new_empty"
)
_PARTWISE = frozenset(getattr(aten, name) for name in _PARTWISE_NAMES.split())
"""These move or add up elements, and so treat both parts alike."""


def converts_complex(*ops: Any) -> Callable[[Function], Function]:
    """As `converts`, for the calls that take or give complex tensors."""

    def register(function: Function) -> Function:
        _COMPLEX.update(dict.fromkeys(ops, Converter.of(function)))
        return function

    return register


def converter_for(op: Any) -> Callable[[Sequence[Any], Any], Any] | None:
    """The converter for a call of `op` that takes or gives complex tensors."""
    if op.namespace not in ("aten", "prims"):
        return None
    if op.overloadpacket in _PARTWISE and op in CONVERTERS and op is not aten.view.dtype:
        return lambda args, out: _partwise(op, args, out)
    return _COMPLEX.get(op)


def _real(out: Any) -> Any:
    return map_leaves(lambda var: Var(var.dtype.to_real(), var.shape), out)


def _pairs(out: Var, *operands: Any) -> list[Pair]:
    return [Pair.of(operand, out.dtype.to_real()) for operand in operands]


def _partwise(op: Any, args: Sequence[Any], out: Any) -> list[Any]:
    def convert(part: str) -> Any:
        def pick(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return leaf.to_real()
            if isinstance(leaf, Value) and leaf.dtype.is_floating_point:
                leaf = Pair.of(leaf, leaf.dtype)
            return getattr(leaf, part) if isinstance(leaf, Pair) else leaf

        return leaves(CONVERTERS[op](map_leaves(pick, args), _real(out)))

    if args and isinstance(args[0], Value):  # A real tensor, summed into a complex one or shaped like one.
        return list(convert("real"))
    return [Pair(*parts) for parts in zip(convert("real"), convert("imag"), strict=True)]


@converts_complex(aten.view_as_complex.default)
def view_as_complex(x: Value) -> Pair:
    return Pair.unpack(x)


@converts_complex(aten.view_as_real.default)
def view_as_real(z: Pair) -> Value:
    return z.pack()


@converts_complex(aten.complex.default)
def from_parts(real: Value, imag: Value, *, out: Var) -> Pair:
    return Pair(real, imag).broadcast(out.shape)


@converts_complex(aten.polar.default)
def polar(length: Value, angle: Value) -> Pair:
    return Pair(length * unary("cos", angle), length * unary("sin", angle))


@converts_complex(aten.real.default)
def real(z: Pair) -> Value:
    return z.real


@converts_complex(aten.imag.default)
def imag(z: Pair) -> Value:
    return z.imag


@converts_complex(aten.conj.default, aten._conj.default, aten.conj_physical.default, aten._conj_physical.default)
def conjugate(z: Pair) -> Pair:
    return z.conjugate()


@converts_complex(
    aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default,
    aten.resolve_conj.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other,
    aten._to_copy.default, aten.type_as.default,
)  # fmt: skip
def cast(z: "Pair | Value", *, out: Var) -> "Pair | Value":
    if isinstance(z, Value) or out.dtype.is_complex:
        return z
    return z.real.to(torch.bool) | z.imag.to(torch.bool) if out.dtype == torch.bool else z.real


@converts_complex(aten.copy.default)
def copy(target: object, source: Any, *, out: Var) -> "Pair | Value":
    return cast(Pair.of(source, torch.float32).broadcast(out.shape), out=out)


@converts_complex(aten.cat.default)
def cat(parts: list[Any], dim: int, *, out: Var) -> list[Any]:
    return _partwise(aten.cat.default, (_pairs(out, *parts), dim), out)


@converts_complex(aten.stack.default)
def stack(parts: list[Any], dim: int, *, out: Var) -> list[Any]:
    return _partwise(aten.stack.default, (_pairs(out, *parts), dim), out)


@converts_complex(aten.where.self)
def choose(condition: Value, yes: Any, no: Any, *, out: Var) -> Pair:
    a, b = _pairs(out, yes, no)
    return Pair(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def _scaled(z: Pair, factor: Any, out: Var) -> Pair:
    if isinstance(factor, Pair | complex):
        return z * _pairs(out, factor)[0]
    return z if isinstance(factor, int) and factor == 1 else Pair(z.real * factor, z.imag * factor)


@converts_complex(aten.add.Tensor, aten.add.Scalar)
def add(a: Any, b: Any, alpha: Any, *, out: Var) -> Pair:
    a, b = _pairs(out, a, b)
    return a + _scaled(b, alpha, out)  # type: ignore[no-any-return]


@converts_complex(aten.sub.Tensor, aten.sub.Scalar)
def subtract(a: Any, b: Any, alpha: Any, *, out: Var) -> Pair:
    a, b = _pairs(out, a, b)
    return a - _scaled(b, alpha, out)  # type: ignore[no-any-return]


@converts_complex(aten.mul.Tensor, aten.mul.Scalar)
def multiply(a: Any, b: Any, *, out: Var) -> Pair:
    a, b = (a, b) if isinstance(a, Pair | complex) else (b, a)
    return _scaled(_pairs(out, a)[0], b, out)


def _shrunk(z: Pair) -> tuple[Value, Pair]:
    """`z` as a scale and a number of size near 1, whose square cannot overflow."""
    scale = maximum(abs(z.real), abs(z.imag))
    scale = where(equal(scale, 0) | unary("isinf", scale), 1.0, scale)
    return scale, Pair(z.real / scale, z.imag / scale)


@converts_complex(aten.div.Tensor, aten.div.Scalar)
def divide(a: Any, b: Any, *, out: Var) -> Pair:
    z, divisor = _pairs(out, a)[0], b
    if isinstance(b, Pair | complex):
        scale, unit = _shrunk(_pairs(out, b)[0])
        z, divisor = z * unit.conjugate(), (unit.real * unit.real + unit.imag * unit.imag) * scale
    return Pair(z.real / divisor, z.imag / divisor)


@converts_complex(aten.reciprocal.default)
def reciprocal(z: Pair, *, out: Var) -> Pair:
    return divide(1, z, out=out)


@converts_complex(aten.abs.default)
def magnitude(z: Pair) -> Value:
    scale, unit = _shrunk(z)
    return scale * unary("sqrt", unit.real * unit.real + unit.imag * unit.imag)


@converts_complex(aten.angle.default)
def angle(z: Pair, *, out: Var) -> Any:
    return CONVERTERS[aten.atan2.default]((z.imag, z.real), out)


@converts_complex(aten.exp.default)
def exp(z: Pair) -> Pair:
    length = unary("exp", z.real)
    return Pair(length * unary("cos", z.imag), length * unary("sin", z.imag))


@converts_complex(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(a: Pair, b: Pair, *, out: Var) -> Pair:
    def product(x: Value, y: Value) -> Any:
        return CONVERTERS[aten.matmul.default]((x, y), _real(out))

    return Pair(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))
