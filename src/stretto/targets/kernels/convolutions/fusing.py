"""Decides which kernel computes each layer.

A convolution, a pool or a mean takes along the elementwise work after it, and stores what comes of that. Any other
layer is computed wherever it is read, unless one of those three reads it. Then it gets a kernel of its own.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import ELEMENTWISE, Index, Unclaimed, claim_if, fixed, weighted, whole
from stretto.targets.kernels.blocks.values import walk
from stretto.targets.kernels.convolutions.filters import Filters
from stretto.targets.kernels.convolutions.images import (
    MAX_ELEMENTS,
    MAX_VECTORS,
    VECTOR,
    Extent,
    Image,
    Mean,
    Operation,
    Place,
    Product,
    Results,
    each_element,
    has_pixels,
)
from stretto.targets.kernels.convolutions.reading import PixelReader, is_depthwise
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, HALVES
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

SPAN = 2
"""Longer spans gain little, and take long to compile."""
MAX_VALUES = 600
"""A kernel with more values than that takes many seconds to compile."""
MIN_GROUP = 32
"""Narrower groups are merged, as the tensor cores would stand idle."""
_POINTWISE = layers.Conv((1, 1), (0, 0), (0, 0), (1, 1), 1)


class _Epilogue(NamedTuple):
    core: Layer
    at: Index
    """Of the element of the stored tensor that comes from the core's element at a pixel and a channel."""


def _is_mean(layer: Layer) -> bool:
    op, shape = layer.op, layer.inputs[0].shape
    if isinstance(op, layers.Pool):
        return op.function == "average" and op.window == shape[2:] and not any(op.before + op.after)
    return isinstance(op, layers.Reduce) and op.function in ("avg", "sum") and set(op.axes) == set(range(2, len(shape)))


def _is_core(layer: Layer) -> bool:
    is_linear = layer.op == layers.MatMul(transpose_b=True) and layer.outputs[0].rank == 2
    return has_pixels(layer.outputs[0]) and (is_linear or isinstance(layer.op, layers.Window) or _is_mean(layer))


def _followed(layer: Layer, live: Mapping[Tensor, Index]) -> Index:
    """Where the elements of the `live` tensors go, if each goes to one place."""
    x = next(x for x in layer.inputs if x in live)
    if isinstance(layer.op, layers.Reshape):
        return indices.reshaped(live[x], x.shape, layer.op.shape)
    if isinstance(layer.op, layers.Transpose):
        return tuple(live[x][axis] for axis in layer.op.order)
    claim_if(isinstance(layer.op, ELEMENTWISE))
    claim_if(all((y.shape, live[y]) == (layer.outputs[0].shape, live[x]) for y in layer.inputs if y in live))
    return live[x]


def _may_end_at(tensor: Tensor, index: Index, core: Tensor) -> bool:
    """Whether the core's channels stay side by side there, and no spare channel is left unwritten."""
    if tensor.dtype not in HALVES or not has_pixels(tensor):
        return False
    if (tensor.shape[1], index[1]) == (core.shape[1], each_element(core.shape)[1]):
        return True
    lowest = [digit.extent for digit, step in index[1].terms if (digit.variable, digit.unit, step) == ("c", 1, 1)]
    return bool(lowest) and lowest[0] % VECTOR == 0


def _epilogues(graph: Graph, inside: set[Tensor]) -> tuple[dict[Tensor, _Epilogue], set[Tensor]]:
    """By the tensor that each stores; and the tensors before those, which are never in memory."""
    order, readers = {layer: number for number, layer in enumerate(graph.layers)}, defaultdict(list)
    for layer in graph.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    found: dict[Tensor, _Epilogue] = {}
    taken: set[Tensor] = set()
    for core in (layer for layer in graph.layers if layer.outputs[0] in inside and _is_core(layer)):
        end = last = core.outputs[0]
        live, waiting = {end: each_element(end.shape)}, set(readers[end])
        with suppress(Unclaimed):
            while waiting and last not in graph.outputs:
                waiting.remove(layer := min(waiting, key=order.__getitem__))
                claim_if((last := layer.outputs[0]) not in taken)
                live[last] = _followed(layer, live)
                end = last if not waiting and _may_end_at(last, live[last], core.outputs[0]) else end
                waiting.update(readers[last])
        found[end] = _Epilogue(core, live[end])
        taken.update([*live][: [*live].index(end) + 1])
    return found, taken - found.keys()


def _filters(weight: layers.Constant, groups: int, x: Extent) -> Filters:
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    fits = (n for n in range(1, groups) if groups % n == n * inputs % VECTOR == n * outputs % VECTOR == 0)
    merged = next((n for n in fits if n * outputs >= MIN_GROUP), groups)
    return Filters(weight, x.pitch if merged == groups else merged * inputs, groups // merged, merged)


class Fuser:
    def __init__(self, graph: Graph, inside: set[Tensor]) -> None:
        """Tensors that are not `inside` can be computed before the network."""
        self._reader = PixelReader({x: layer for layer in graph.layers for x in layer.outputs}, inside)
        self._operations: dict[Tensor, Operation] = {}
        """By the tensor that each computes, in the order in which they run."""
        self._indices: dict[Tensor, dict[int, list[Index]]] = {}
        epilogues, hidden = _epilogues(graph, inside)
        lost: set[Tensor] = set()
        for layer in graph.layers:
            tensor = layer.outputs[0]
            try:
                claim_if(lost.isdisjoint(layer.inputs))
                if tensor in epilogues:
                    self._add_core(tensor, *epilogues[tensor])
                elif tensor in inside and tensor not in hidden and has_pixels(tensor):
                    self._reader.value(tensor, each_element(tensor.shape))
            except Unclaimed:
                lost.update(layer.outputs)
        self._lost = lost | hidden

    def _add(self, tensor: Tensor, core: Product | Mean | None, extent: Extent, index: Index) -> None:
        claim_if(tensor.dtype in FLOATS)
        image = Image(tensor.dtype, Extent.of(tensor))
        claim_if(image.extent.room * image.extent.pitch <= MAX_ELEMENTS)
        spread = {1: [index]}

        def results(span: int) -> Results:
            found = tuple((self._reader.value(tensor, at), Place.of(image, tensor.shape, at)) for at in spread[span])
            summed = [core.value] if isinstance(core, Mean) else []
            claim_if(len(walk([*summed, *(value for value, _ in found)])) <= MAX_VALUES)
            return found

        operation = Operation(core, extent, {1: results(1)})
        if not core and len(operation.loads) > VECTOR and extent.width > 2 * SPAN:
            firsts = whole("x", math.ceil(extent.width / SPAN))
            spread[SPAN] = [(*index[:-1], weighted([firsts], [SPAN], number)) for number in range(SPAN)]
            with suppress(Unclaimed):
                operation.results[SPAN] = results(SPAN)
        self._operations[tensor], self._reader.stored[tensor], self._indices[tensor] = operation, (image, 0), spread

    def _in_memory(self, x: Tensor) -> tuple[Image, int]:
        """The image that holds a tensor, and at which channel. It gets a kernel unless it is part of one."""
        extent, index = Extent.of(x), each_element(x.shape)
        value = self._reader.value(x, index)
        if value.function == "load" and isinstance(image := value.detail.memory, Image) and image.dtype == x.dtype:
            at, room = value.detail.at, image.extent.channels
            first = fixed(at.offset)
            is_aligned = extent.channels == room or first % VECTOR == extent.channels % VECTOR == 0
            is_alike = image.extent == extent._replace(channels=room) and at == image.position(index, first)
            if is_aligned and is_alike and first + extent.channels <= room and not value.detail.limits:
                self._reader.stored[x] = image, first
        if x not in self._reader.stored:
            self._add(x, None, extent, index)
        return self._reader.stored[x]

    def _add_core(self, tensor: Tensor, layer: Layer, index: Index) -> None:
        x = layer.inputs[0]
        core: Mean | Product
        if _is_mean(layer):
            claim_if(x.dtype in FLOATS)
            divisor = 1 if getattr(layer.op, "function", "") == "sum" else fixed(math.prod(x.shape[2:]))
            core = Mean(self._reader.value(x, each_element(x.shape)), Extent.of(x), divisor)
        elif is_depthwise(layer) or isinstance(layer.op, layers.Pool):
            self._in_memory(x)
            self._add(tensor, None, Extent.of(tensor), each_element(tensor.shape))
            return
        else:
            claim_if(x.dtype in HALVES)
            op = layer.op if isinstance(layer.op, layers.Conv) else _POINTWISE
            filters = _filters(self._reader.constant(layer.inputs[1]), op.groups, Extent.of(x))
            claim_if(filters.terms <= min(MAX_VECTORS * VECTOR // 2, MAX_ELEMENTS // filters.weight.shape[0]))
            core = Product(*self._in_memory(x), op, filters)
        self._reader.core = layer.outputs[0]
        self._add(tensor, core, Extent.of(layer.outputs[0]), index)

    def stores(self, tensor: Tensor) -> bool:
        return tensor in self._operations

    def can_write(self, tensor: Tensor) -> bool:
        """Gives it a kernel if it has none."""
        if not self.stores(tensor) and tensor not in self._lost:
            with suppress(Unclaimed):
                self._add(tensor, None, Extent.of(tensor), each_element(tensor.shape))
        return self.stores(tensor)

    def writing(self, outputs: list[Tensor]) -> list[Operation]:
        """The operations that those need, with each of them also stored in its own order of axes."""
        needed: set[object] = set()
        kept = []
        for tensor, operation in reversed(self._operations.items()):
            results = {}
            for span, stored in operation.results.items():
                pairs = zip(stored, self._indices[tensor][span], strict=True)
                outside = tuple((x, Place.of(tensor, tensor.shape, at)) for (x, _), at in pairs if tensor in outputs)
                results[span] = stored * (stored[0][1].memory in needed) + outside
            if results[1]:
                kept.append(replace(operation, results=results))
                needed.update(operation.reads)
        return [kept[-1], *(replace(x, awaited=(*before.writes,)) for before, x in pairwise(reversed(kept)))]
