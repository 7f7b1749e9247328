"""Matrix products."""

from stretto.graph.aten import Var
from stretto.graph.sizes import Scalar
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.builder.elementwise import reduce
from stretto.targets.tensorrt.builder.layout import pad
from stretto.targets.tensorrt.builder.value import HALVES, Value, emit, same_rank
from stretto.targets.tensorrt.converters.registry import aten, converts


def product(a: Value, b: Value, transpose_b: bool = False) -> Value:
    """Of matrices or batches of them."""
    a, b = same_rank([a, b])
    depth, rows, columns = a.shape[-1], a.shape[-2], b.shape[-2 if transpose_b else -1]
    rounds_each_term = a.dtype in HALVES and rows == 1 and columns == 1
    if a.dtype.is_floating_point and depth != 0 and not rounds_each_term:
        if 1 in (rows, columns) and depth in range(2, layers.SHALLOW):
            zeros = (0, layers.SHALLOW - depth)
            a, b = pad(a, {a.rank - 1: zeros}), pad(b, {b.rank - (1 if transpose_b else 2): zeros})
        return emit(layers.MatMul(transpose_b), a, b)
    # TensorRT multiplies only floats, and float32 would round large integers.
    b = b if transpose_b else b.transpose(-1, -2)
    terms = (a.widened() if rounds_each_term else a).unsqueeze(-2) * b.unsqueeze(-3)
    return reduce("sum", terms, -1).to(a.dtype)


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
