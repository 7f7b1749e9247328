"""For each fault that a layer graph can hold, a small graph of the form that goes wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stretto.graph.sizes import Point, Size, Symbol
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import control
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor, append_layer

_N = Symbol("n", 1, 9, 3)


@dataclass(frozen=True)
class Example:
    graph: Graph
    points: Sequence[Point] = ({},)
    """The sizes of each call, in order."""
    meaning: Graph | None = None
    """A graph with the right results, where the reference evaluator refuses `graph` as TensorRT does."""


@dataclass
class _Sketch:
    """Writes layers as they are given. The converters' builder would work around the faults."""

    inputs: list[Tensor] = field(default_factory=list)
    made: list[Layer] = field(default_factory=list)

    def input(self, dtype: DType, *shape: Size) -> Tensor:
        self.inputs.append(Tensor(dtype, shape))
        return self.inputs[-1]

    def __call__(self, op: Op, *inputs: Tensor) -> Tensor:
        return append_layer(self.made, "example", op, *inputs)

    def constant(self, dtype: DType, values: Any) -> Tensor:
        if dtype == DType.BFLOAT16:  # NumPy has none. It is the upper half of a float32.
            array = (np.array(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
        else:
            array = np.array(values, dtype.value)
        return self(layers.Constant(dtype, array.shape, array.reshape(-1).view(np.uint8)))

    def weight(self, dtype: DType, *shape: int) -> Tensor:
        """Scaled so that a product with it is about as large as its input."""
        values = np.random.RandomState(len(self.made)).standard_normal(shape)
        return self.constant(dtype, values / math.sqrt(math.prod(shape[1:])))

    def convolution(self, x: Tensor, channels: int, window: int, groups: int = 1, stride: int = 1) -> Tensor:
        op = layers.Conv((stride,) * 2, (window // 2,) * 2, (window // 2,) * 2, (1, 1), groups)
        kernel = self.weight(x.dtype, channels, int(x.shape[1]) // groups, window, window)
        return self(op, x, kernel, self.weight(x.dtype, channels))

    def linear(self, x: Tensor) -> Tensor:
        width = int(x.shape[1])
        product = self(layers.MatMul(transpose_b=True), x, self.weight(x.dtype, width, width))
        return self(layers.Binary("sum"), product, self.weight(x.dtype, 1, width))

    def graph(self, *outputs: Tensor) -> Graph:
        return Graph(tuple(self.inputs), tuple(self.made), outputs)


def _at(*sizes: int) -> list[Point]:
    return [{_N.name: size} for size in sizes]


def narrowed_product() -> Example:
    add = _Sketch()
    x = add.input(DType.FLOAT32, _N, 16)
    hidden = add(layers.Activation("relu"), add.linear(add(layers.Cast(DType.BFLOAT16), x)))
    residual = add(layers.Binary("sum"), add(layers.Cast(DType.FLOAT32), hidden), add(layers.Unary("sin"), x))
    return Example(add.graph(add.linear(add(layers.Cast(DType.BFLOAT16), residual))), _at(2))


def confused_kernels() -> Example:
    """Two depthwise convolutions that are fused alike, of which one feeds a gate."""
    add, half = _Sketch(), DType.FLOAT16

    def gated(x: Tensor) -> Tensor:
        mean = add(layers.Reduce("avg", (2, 3), True), add(layers.Cast(DType.FLOAT32), x))
        scores = add.linear(add(layers.Reshape(x.shape[:2]), add(layers.Cast(half), mean)))
        return add(layers.Binary("prod"), x, add(layers.Activation("sigmoid"), add(layers.Reshape(mean.shape), scores)))

    def active(x: Tensor) -> Tensor:
        x = add(layers.Binary("prod"), x, add(layers.Activation("hard_sigmoid", 1 / 6, 0.5), x))
        gain = 1 + len(add.made) / 100
        x = add(layers.Binary("prod"), x, add.constant(half, [[[[gain]]]]))
        return add(layers.Binary("sum"), x, add.constant(half, [[[[gain / 10]]]]))

    x = add.input(half, _N, 32, 2 * Symbol("h", 4, 16, 4), 2 * Symbol("w", 4, 16, 6))
    x = active(add.convolution(gated(add.convolution(x, 32, 5, groups=32, stride=2)), 64, 1))
    x = active(add.convolution(gated(active(add.convolution(x, 64, 5, groups=64))), 64, 1))
    x = add.convolution(active(add.convolution(x, 64, 5, groups=64)), 8, 3)
    return Example(add.graph(x), [{"n": 2, "h": 4, "w": 6}, {"n": 1, "h": 16, "w": 16}])


def strided_reduction() -> Example:
    add = _Sketch()
    x = add.input(DType.FLOAT32, 2, _N, 4)
    total, most = add(layers.Reduce("sum", (0, 2), True), x), add(layers.Reduce("max", (2,), True), x)
    flipped = add(layers.Slice((0, 0, 0), total.shape, (-1, 1, 1)), total)
    return Example(add.graph(flipped, add(layers.Slice((0, 0, 0), most.shape, (1, 1, 2)), most)), _at(3))


def shared_output() -> Example:
    add = _Sketch()
    y = add(layers.Unary("sin"), add.input(DType.FLOAT32, _N, 4))
    views = layers.Reshape((_N * 4,)), layers.Slice((0, 0), (_N, 2), (1, 1))
    return Example(add.graph(y, *[add(view, y) for view in views]), _at(3))


def rejoined_output() -> Example:
    add = _Sketch()
    x = add.input(DType.FLOAT32, 4, 3)
    halves = [add(layers.Slice((start, 0), (2, 3), (1, 1)), x) for start in (0, 2)]
    return Example(add.graph(add(layers.Concat(0), *halves)))


def _side(function: str) -> Graph:
    add = _Sketch()
    add.input(DType.BOOL)
    return add.graph(add(layers.Unary(function), add.input(DType.FLOAT32, _N, 2)))


def _branch(yes: Graph, no: Graph) -> Graph:
    """It takes what its sides take, so it can be a side itself."""
    add = _Sketch()
    flag, x = add.input(DType.BOOL), add.input(DType.FLOAT32, _N, 2)
    return add.graph(add(control.If(yes, no), flag, flag, x))


def stale_branch() -> Example:
    return Example(_branch(_side("cos"), _side("neg")), _at(3, 5, 1, 1, 4, 2))


def nested_branch() -> Example:
    return Example(_branch(_branch(_side("cos"), _side("neg")), _side("sin")), _at(3, 3))


def _used_as_numbers(add: _Sketch, x: Tensor, truths: Tensor) -> Example:
    return Example(add.graph(add(layers.Binary("sum"), add(layers.Cast(x.dtype), truths), x)))


def equal_choices() -> Example:
    add = _Sketch()
    x = add.input(DType.FLOAT32, 3, 4)
    positive = add(layers.Binary("greater"), x, add.constant(x.dtype, [[0]]))
    choices = [add.constant(DType.BOOL, [[False]]) for _ in range(2)]
    return _used_as_numbers(add, x, add(layers.Select(), positive, *choices))


def constant_selection() -> Example:
    add = _Sketch()
    x, places = add.input(DType.FLOAT32, 4, 4), np.arange(4)
    later = add(layers.Binary("less"), add.constant(DType.INT64, places[:, None]), add.constant(DType.INT64, [places]))
    hidden = add(layers.Select(), later, add.constant(DType.BOOL, [[False]]), add.constant(DType.BOOL, [[True]]))
    return Example(add.graph(add(layers.Select(), hidden, add.constant(x.dtype, [[0]]), x)))


def twice_masked() -> Example:
    add, half = _Sketch(), DType.FLOAT16
    q, k, v = (add.input(half, 4, 4, *shape) for shape in ((64, 16), (16, 64), (64, 16)))
    zero, low = add.constant(half, [[[[0]]]]), add.constant(half, [[[[-100]]]])
    rows, columns, true = (
        add(layers.Binary("greater"), add.input(half, *shape), zero)
        for shape in ((1, 1, 64, 1), (4, 1, 1, 64), (1, 1, 1, 64))
    )
    bias = add(layers.Select(), add(layers.Binary("or"), rows, columns), zero, low)
    scores = add(layers.Binary("sum"), add(layers.MatMul(transpose_b=False), q, k), bias)
    weights = add(layers.Softmax(3), add(layers.Select(), true, scores, add.constant(half, [[[[-math.inf]]]])))
    return Example(add.graph(add(layers.MatMul(transpose_b=False), weights, v)))


def decided_logic() -> Example:
    add = _Sketch()
    x = add.input(DType.FLOAT32, 3, 4)
    positive = add(layers.Binary("greater"), x, add.constant(x.dtype, [[0]]))
    return _used_as_numbers(add, x, add(layers.Binary("or"), positive, add.constant(DType.BOOL, [[True]])))


def constant_division() -> Example:
    """What the quotient should be is undefined, so it is never chosen."""
    add = _Sketch()
    x = add.input(DType.INT64, 3)
    one, zero = add.constant(x.dtype, [1]), add.constant(x.dtype, [0])
    negative, quotient = add(layers.Binary("less"), x, zero), add(layers.Binary("div"), one, zero)
    return Example(add.graph(add(layers.Select(), negative, quotient, x)), meaning=Graph((x,), (), (x,)))


def depthwise_bfloat16() -> Example:
    add = _Sketch()
    return Example(add.graph(add.convolution(add.input(DType.BFLOAT16, _N, 16, 6, 6), 16, 3, groups=16)), _at(2))


def integer_epilogue() -> Example:
    add = _Sketch()
    whole = add(layers.Cast(DType.INT32), add.linear(add.input(DType.FLOAT32, _N, 16)))
    return Example(add.graph(add(layers.Cast(DType.FLOAT32), whole)), _at(2))


def crowded_scatter() -> Example:
    """The indices are 0 and 1 by turns and all updates are equal, so the first two writes do all there is to do."""

    def first(count: Size) -> Graph:
        add = _Sketch()
        x, indices = add.input(DType.FLOAT32, 3), add.input(DType.INT64, _N)
        updates = add(layers.Slice((0,), (count,), (0,)), add.constant(x.dtype, [5]))
        return add.graph(add(layers.ScatterElements(0), x, add(layers.Slice((0,), (count,), (1,)), indices), updates))

    return Example(first(_N), _at(7, 9), meaning=first(2))
