"""The layers of `stretto.targets.tensorrt.layers`. Every attribute is set: the defaults surprise."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stretto.graph.sizes import Expr, Shape, Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.build.network import Network, emits
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Tensor


def _mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def _dynamic(shape: Shape) -> bool:
    return any(isinstance(size, Expr) for size in shape)


@emits(layers.SizeValue)
def size_value(net: Network, op: layers.SizeValue) -> Any:
    return net.scalar(op.size)


def _range(net: Network, length: Size, dtype: DType) -> Any:
    layer = net.trt.add_fill((1,), net.library.member("FillOperation", "linspace"), net.library.dtype(dtype))
    for index, tensor in enumerate((net.shape((length,)), net.numbers(0, dtype), net.numbers([1], dtype))):
        layer.set_input(index, tensor)
    return layer


@emits(layers.Iota)
def iota(net: Network, op: layers.Iota) -> Any:
    return _range(net, op.length, DType.INT64)


@emits(layers.Cast)
def cast(net: Network, op: layers.Cast, x: Tensor) -> Any:
    return net.trt.add_cast(net[x], net.library.dtype(op.dtype))


@emits(layers.Unary)
def unary(net: Network, op: layers.Unary, x: Tensor) -> Any:
    return net.trt.add_unary(net[x], net.library.member("UnaryOperation", op.function))


@emits(layers.Binary)
def binary(net: Network, op: layers.Binary, a: Tensor, b: Tensor) -> Any:
    return net.trt.add_elementwise(net[a], net[b], net.library.member("ElementWiseOperation", op.function))


@emits(layers.Activation)
def activation(net: Network, op: layers.Activation, x: Tensor) -> Any:
    layer = net.trt.add_activation(net[x], net.library.member("ActivationType", op.function))
    layer.alpha, layer.beta = op.alpha, op.beta
    return layer


@emits(layers.Select)
def select(net: Network, op: layers.Select, condition: Tensor, yes: Tensor, no: Tensor) -> Any:
    if net.workarounds and yes.dtype == DType.BOOL and net.foldable >= {condition, yes, no}:  # `CONSTANT_SELECTION`
        numbers = (cast(net, layers.Cast(DType.INT32), x).get_output(0) for x in (yes, no))
        chosen = net.trt.add_select(net[condition], *numbers).get_output(0)
        return net.trt.add_cast(chosen, net.library.dtype(DType.BOOL))
    return net.trt.add_select(net[condition], net[yes], net[no])


def _reshaped(net: Network, x: Any, shape: Shape) -> Any:
    layer = net.trt.add_shuffle(x)
    layer.zero_is_placeholder = False
    if _dynamic(shape):
        layer.set_input(1, net.shape(shape))
    else:
        layer.reshape_dims = shape
    return layer


@emits(layers.Reshape)
def reshape(net: Network, op: layers.Reshape, x: Tensor) -> Any:
    return _reshaped(net, net[x], op.shape)


@emits(layers.Transpose)
def transpose(net: Network, op: layers.Transpose, x: Tensor) -> Any:
    layer = net.trt.add_shuffle(net[x])
    layer.first_transpose = op.order
    return layer


@emits(layers.Slice)
def slice_(net: Network, op: layers.Slice, x: Tensor, *fill: Tensor) -> Any:
    # An axis of size 1 may be one that a reduction has kept (`STRIDED_REDUCTION`), and any stride reads it alike.
    stride = tuple(1 if size == 1 and net.workarounds else step for size, step in zip(op.shape, op.stride, strict=True))
    vectors = (op.start, op.shape, stride)
    layer = net.trt.add_slice(net[x], *((1,) * x.rank if _dynamic(v) else v for v in vectors))
    layer.mode = net.library.member("SampleMode", op.mode)
    for index, vector in enumerate(vectors, 1):
        if _dynamic(vector):
            layer.set_input(index, net.shape(vector))
    if fill:
        layer.set_input(4, net[fill[0]])
    return layer


@emits(layers.Concat)
def concat(net: Network, op: layers.Concat, *parts: Tensor) -> Any:
    layer = net.trt.add_concatenation([net[part] for part in parts])
    layer.axis = op.axis
    return layer


@emits(layers.Gather, layers.GatherElements)
def gather(net: Network, op: layers.Gather | layers.GatherElements, x: Tensor, indices: Tensor) -> Any:
    mode = net.library.member("GatherMode", "default" if isinstance(op, layers.Gather) else "element")
    layer = net.trt.add_gather_v2(net[x], net[indices], mode)
    layer.axis = op.axis
    return layer


@emits(layers.ScatterElements)
def scatter(net: Network, op: layers.ScatterElements, x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    layer = net.trt.add_scatter(net[x], net[indices], net[updates], net.library.member("ScatterMode", "element"))
    layer.axis = op.axis
    return layer


@emits(layers.Reduce)
def reduce(net: Network, op: layers.Reduce, x: Tensor) -> Any:
    return net.trt.add_reduce(net[x], net.library.member("ReduceOperation", op.function), _mask(op.axes), op.keep)


@emits(layers.CumSum)
def cumsum(net: Network, op: layers.CumSum, x: Tensor) -> Any:
    axis = net.numbers(op.axis, DType.INT32)
    return net.trt.add_cumulative(net[x], axis, net.library.member("CumulativeOperation", "sum"), False, False)


@emits(layers.TopK)
def top_k(net: Network, op: layers.TopK, x: Tensor) -> Any:
    function = net.library.member("TopKOperation", "max" if op.largest else "min")
    layer = net.trt.add_topk(net[x], function, 1 if isinstance(op.k, Expr) else op.k, _mask([op.axis]))
    if isinstance(op.k, Expr):
        layer.set_input(1, net.scalar(op.k).get_output(0))
    return layer


@emits(layers.Softmax)
def softmax(net: Network, op: layers.Softmax, x: Tensor) -> Any:
    layer = net.trt.add_softmax(net[x])
    layer.axes = _mask([op.axis])
    return layer


@emits(layers.Normalize)
def normalize(net: Network, op: layers.Normalize, x: Tensor, scale: Tensor, bias: Tensor) -> Any:
    layer = net.trt.add_normalization(net[x], net[scale], net[bias], _mask(op.axes))
    layer.epsilon = op.epsilon
    return layer


@emits(layers.MatMul)
def matmul(net: Network, op: layers.MatMul, a: Tensor, b: Tensor) -> Any:
    operation = net.library.api.MatrixOperation
    return net.trt.add_matrix_multiply(
        net[a], operation.NONE, net[b], operation.TRANSPOSE if op.transpose_b else operation.NONE
    )


@emits(layers.WideMatMul)
def wide_matmul(net: Network, op: layers.WideMatMul, a: Tensor, b: Tensor) -> Any:
    product = matmul(net, layers.MatMul(transpose_b=True), a, b)
    return net.trt.add_cast(product.get_output(0), net.library.dtype(DType.FLOAT32))


@emits(layers.QuantizedMatMul)
def quantized_matmul(net: Network, op: layers.QuantizedMatMul, a: Tensor, b: Tensor) -> Any:
    def rounded(x: Tensor, scale: float) -> Any:
        factor = net.numbers(scale, x.dtype)
        narrow = net.trt.add_quantize(net[x], factor, net.library.member("DataType", op.kind)).get_output(0)
        return net.trt.add_dequantize(narrow, factor, net.library.dtype(x.dtype)).get_output(0)

    net.quantized, operation = True, net.library.api.MatrixOperation
    return net.trt.add_matrix_multiply(
        rounded(a, op.a_scale), operation.NONE, rounded(b, op.b_scale), operation.TRANSPOSE
    )


@emits(layers.HideLater)
def hide_later(net: Network, op: layers.HideLater, scores: Tensor) -> Any:
    """Only with two ranges of its own does this go inside attention's kernel."""
    ones = (1,) * (scores.rank - 2)

    def positions(length: Size, shape: Shape) -> Any:
        return _reshaped(net, _range(net, length, DType.INT32).get_output(0), shape).get_output(0)

    queries, keys = positions(op.rows, (*ones, op.rows, 1)), positions(op.columns, (*ones, 1, op.columns))
    later = net.trt.add_elementwise(queries, keys, net.library.member("ElementWiseOperation", "less"))
    return net.trt.add_select(
        later.get_output(0), net.numbers(np.full((*ones, 1, 1), -np.inf), scores.dtype), net[scores]
    )


def _place(layer: Any, op: layers.Window) -> Any:
    layer.stride_nd, layer.pre_padding, layer.post_padding = op.stride, op.before, op.after
    return layer


@emits(layers.Conv)
def convolution(net: Network, op: layers.Conv, x: Tensor, kernel: Tensor, *bias: Tensor) -> Any:
    parameters = (kernel, *bias)
    weights = [
        net.weights(net.constants[tensor]) if tensor in net.constants else net.library.api.Weights()
        for tensor in parameters
    ]
    layer = net.trt.add_convolution_nd(net[x], kernel.shape[0], kernel.shape[2:], *weights)
    for index, tensor in enumerate(parameters, 1):
        if tensor not in net.constants:
            layer.set_input(index, net[tensor])
    layer.dilation_nd, layer.num_groups = op.dilation, op.groups
    return _place(layer, op)


@emits(layers.Pool)
def pool(net: Network, op: layers.Pool, x: Tensor) -> Any:
    layer = net.trt.add_pooling_nd(net[x], net.library.member("PoolingType", op.function), op.window)
    layer.average_count_excludes_padding = False
    return _place(layer, op)
