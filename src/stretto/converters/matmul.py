"""Matrix products."""

from stretto.aten.graph import Var
from stretto.builder.elementwise import reduce
from stretto.builder.value import Value, emit, same_rank
from stretto.converters.registry import aten, converts
from stretto.ir import layers
from stretto.ir.sizes import Scalar


def product(a: Value, b: Value, transpose_b: bool = False) -> Value:
    """Of matrices or batches of them."""
    a, b = same_rank([a, b])
    if a.dtype.is_floating_point and a.shape[-1] != 0:
        return emit(layers.MatMul(transpose_b), a, b)
    # TensorRT multiplies only floats, and float32 would round large integers.
    b = b if transpose_b else b.transpose(-1, -2)
    return reduce("sum", a.unsqueeze(-2) * b.unsqueeze(-3), -1).to(a.dtype)


@converts(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(a: Value, b: Value, *, out: Var) -> Value:
    return product(a.ranked(2), b if b.rank > 1 else b.unsqueeze(1)).reshape(*out.shape)


@converts(aten.linear.default)
def linear(x: Value, weight: Value, bias: Value | None, *, out: Var) -> Value:
    result = product(x.ranked(2), weight.ranked(2), transpose_b=True).reshape(*out.shape)
    return result if bias is None else result + bias


@converts(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Value, a: Value, b: Value, beta: Scalar, alpha: Scalar) -> Value:
    if not a.dtype.is_floating_point:
        alpha, beta = int(alpha), int(beta)
    result = product(a, b) if alpha == 1 else product(a, b) * alpha
    if beta == 0:  # Then not even a NaN in the bias counts.
        return result
    return result + (bias if beta == 1 else bias * beta)
