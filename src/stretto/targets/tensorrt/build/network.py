"""Writes a layer graph into a TensorRT network."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from stretto.errors import BuildError
from stretto.graph import sizes
from stretto.graph.sizes import Call, Expr, Shape, Size
from stretto.targets.tensorrt.layers import Cast, Concat, Constant, Reshape, Slice, Transpose
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor
from stretto.targets.tensorrt.library import Library

Emitter = TypeVar("Emitter", bound=Callable[..., Any])
_EMITTERS: dict[type[Op], Callable[..., Any]] = {}
_SIZE_OPERATIONS = {"add": "sum", "mul": "prod", "floordiv": "floor_div", "min": "min", "max": "max"}


def emits(*kinds: type[Op]) -> Callable[[Emitter], Emitter]:
    """Register `emitter(network, op, *input tensors)`, which returns its last layer or a list of tensors."""

    def register(emitter: Emitter) -> Emitter:
        _EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return register


def input_name(index: int) -> str:
    return f"input{index}"


def output_name(index: int) -> str:
    return f"output{index}"


def _rejoined(graph: Graph) -> set[Tensor]:
    """Tensors that are put together from parts of a single other one, and so may be an input (`REJOINED_OUTPUT`)."""
    sources: dict[Tensor, Tensor] = {}
    rejoined: set[Tensor] = set()
    for layer in graph.layers:
        roots = {sources.get(tensor, tensor) for tensor in layer.inputs}
        if isinstance(layer.op, Cast | Concat | Reshape | Slice | Transpose) and len(roots) == 1:
            sources[layer.outputs[0]] = roots.pop()
            if isinstance(layer.op, Concat) or layer.inputs[0] in rejoined:
                rejoined.add(layer.outputs[0])
    return rejoined


class Network:
    """A TensorRT network under construction. `network[tensor]` is TensorRT's twin of a tensor."""

    def __init__(self, library: Library, builder: Any, workarounds: bool = True) -> None:
        self.library = library
        self.workarounds = workarounds
        self.trt = library.new_network(builder)
        self.profile = builder.create_optimization_profile()
        self.constants: dict[Tensor, Constant] = {}
        self.tensors: dict[Tensor, Any] = {}
        self.foldable: set[Tensor] = set()
        """What depends on no input, so that TensorRT works it out as it builds."""
        self.quantized = False
        self._buffers: list[Any] = []  # TensorRT reads weights when it builds, and owns none.
        self._dims: dict[Expr, tuple[Any, int, int, int]] = {}
        self._shapes: dict[Shape, Any] = {}

    def __getitem__(self, tensor: Tensor) -> Any:
        if tensor not in self.tensors:  # Constants wait, as a convolution takes bare weights.
            constant = self.constants[tensor]
            self.tensors[tensor] = self.trt.add_constant(constant.shape, self.weights(constant)).get_output(0)
        return self.tensors[tensor]

    def weights(self, constant: Constant) -> Any:
        dtype, count = self.library.dtype(constant.dtype), math.prod(constant.shape)
        self._buffers.append(constant.data)
        api = self.library.api
        return api.Weights(dtype, constant.data.ctypes.data, count) if count else api.Weights(dtype)

    def numbers(self, values: Any, dtype: DType = DType.INT64) -> Any:
        array = np.array(values, dtype=dtype.value)
        constant = Constant(dtype, array.shape, array.reshape(-1).view(np.uint8))
        return self.trt.add_constant(array.shape, self.weights(constant)).get_output(0)

    def shape(self, shape: Shape) -> Any:
        """Sizes as an int64 shape tensor. Each distinct one is computed once."""
        if shape not in self._shapes:
            if not any(isinstance(size, Expr) for size in shape):
                made = self.numbers(shape)
            elif len(shape) > 1:
                made = self.trt.add_concatenation([self.shape((size,)) for size in shape]).get_output(0)
            else:
                made = self._compute(shape[0])
            self._shapes[shape] = made
        return self._shapes[shape]

    def scalar(self, size: Size) -> Any:
        """The layer that gives `size` at rank 0."""
        layer = self.trt.add_shuffle(self.shape((size,)))
        layer.reshape_dims = ()
        return layer

    def _compute(self, size: Any) -> Any:
        def combine(operation: str, *operands: Any) -> Any:
            member = self.library.member("ElementWiseOperation", operation)
            return reduce(lambda a, b: self.trt.add_elementwise(a, b, member).get_output(0), operands)

        if size in self._dims:
            tensor, axis, scale, offset = self._dims[size]
            whole = self.trt.add_shape(tensor).get_output(0)
            dim = self.trt.add_slice(whole, (axis,), (1,), (1,)).get_output(0)
            dim = combine("sub", dim, self.shape((offset,))) if offset else dim
            return combine("floor_div", dim, self.shape((scale,))) if scale != 1 else dim
        assert isinstance(size, Call), f"no input gives {size}"
        args = [self.shape((arg,)) for arg in size.args]
        if size.function == "mod":
            return combine("sub", args[0], combine("prod", combine("floor_div", *args), args[1]))
        return combine(_SIZE_OPERATIONS[size.function], *args)

    def _add_input(self, name: str, tensor: Tensor) -> None:
        dims = [-1 if isinstance(size, Expr) else size for size in tensor.shape]
        made = self.tensors[tensor] = self.trt.add_input(name, self.library.dtype(tensor.dtype), dims)
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, Expr):
                made.set_dimension_name(axis, repr(size))
                self._dims[size] = (made, axis, 1, 0)
                if form := sizes.linear(size):
                    self._dims.setdefault(form[0], (made, axis, *form[1:]))
        if -1 in dims:
            low = [max(0, sizes.bounds(size)[0]) for size in tensor.shape]
            high = [sizes.bounds(size)[1] for size in tensor.shape]
            self.profile.set_shape(name, low, [sizes.tuned(size) for size in tensor.shape], high)

    def add_layer(self, layer: Layer) -> None:
        if self.foldable.issuperset(layer.inputs) and not list(layer.sizes()):
            self.foldable.update(layer.outputs)
        if isinstance(layer.op, Constant):
            self.constants[layer.outputs[0]] = layer.op
            return
        first = self.trt.num_layers
        last = _EMITTERS[type(layer.op)](self, layer.op, *layer.inputs)
        results = last if isinstance(last, list) else [last.get_output(i) for i in range(len(layer.outputs))]
        for index in range(first, self.trt.num_layers):
            self.trt.get_layer(index).name = f"{layer.origin}#{index}"
        for tensor, made in zip(layer.outputs, results, strict=True):
            self.tensors[tensor] = made
            # Most layers are checked only when their shape is read.
            pairs = zip(tuple(made.shape), tensor.shape, strict=True)
            if any(got not in (-1, size) and isinstance(size, int) for got, size in pairs):
                raise BuildError(f"TensorRT infers shape {made.shape}, not {tensor.shape}")

    def add_body(self, body: Graph, inputs: list[Any]) -> list[Any]:
        """Write a graph that a layer holds. Each input is TensorRT's tensor or a `Constant`."""
        around = self.tensors, self.constants
        pairs = list(zip(body.inputs, inputs, strict=True))
        self.constants = {tensor: given for tensor, given in pairs if isinstance(given, Constant)}
        self.tensors = {tensor: given for tensor, given in pairs if tensor not in self.constants}
        try:
            for layer in body.layers:
                self.add_layer(layer)
            # Each output needs a layer of its own inside, even one that is an input or a constant.
            return [self.trt.add_identity(self[tensor]).get_output(0) for tensor in body.outputs]
        finally:
            self.tensors, self.constants = around

    def _recomputed(self, tensor: Tensor, mark: int = 1) -> Any:
        """`where(x == mark, mark, x)`, which TensorRT does not see through."""
        wide = DType.INT32 if tensor.dtype == DType.BOOL else tensor.dtype
        x, marked = (
            self.trt.add_cast(made, self.library.dtype(wide)).get_output(0)
            for made in (self[tensor], self.numbers(np.full([1] * tensor.rank, mark), DType.INT32))
        )
        same = self.trt.add_elementwise(x, marked, self.library.member("ElementWiseOperation", "equal")).get_output(0)
        chosen = self.trt.add_select(same, marked, x).get_output(0)
        return self.trt.add_cast(chosen, self.library.dtype(tensor.dtype)).get_output(0)

    def add_graph(self, graph: Graph, names: Mapping[str, str] | None = None) -> None:
        """`names` has others for some of the usual ones."""
        rename = (names or {}).get
        for index, tensor in enumerate(graph.inputs):
            self._add_input(rename(input_name(index), input_name(index)), tensor)
        for index, layer in enumerate(graph.layers):
            try:
                self.add_layer(layer)
            except (AttributeError, TypeError, ValueError, RuntimeError, BuildError) as error:
                # A refused layer comes back as None or with unreadable dimensions.
                if logged := self.library.errors.take():
                    raise BuildError(logged, index) from error
                raise
            if logged := self.library.errors.take():
                raise BuildError(logged, index)
        # Only TensorRT knows which of several outputs share their elements (`SHARED_OUTPUT`), so all are in doubt.
        doubtful = set(graph.outputs) - set(self.constants) if len(graph.outputs) > 1 else _rejoined(graph)
        for index, tensor in enumerate(graph.outputs):
            made = self._recomputed(tensor, index + 1) if self.workarounds and tensor in doubtful else self[tensor]
            if made.is_network_input or made.is_network_output or tensor in self.constants:
                made = self.trt.add_identity(made).get_output(0)
            made.name = rename(output_name(index), output_name(index))
            self.trt.mark_output(made)
