"""Cuts a layer graph into stacks of transformer blocks, and the graphs around them that TensorRT keeps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations

from stretto.graph.sizes import Shape, Size, exact_quotient
from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import Index, Position, Unclaimed, claim_if, whole
from stretto.targets.kernels.blocks.linears import Found, find_linears
from stretto.targets.kernels.blocks.reading import Reader, is_addressable, softmax_before
from stretto.targets.kernels.blocks.schedule import schedule
from stretto.targets.kernels.blocks.values import (
    Attention,
    Matrix,
    Output,
    Product,
    Routed,
    Stack,
    Value,
    matrices_read,
)
from stretto.targets.kernels.cuts import around, can_be_cut, downstream, left_over
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, HALVES, DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

MIN_BLOCKS, MIN_WEIGHTS = 2, 1 << 21
"""A smaller stack cannot repay the cuts around it, or the seconds that its kernels take to compile."""
MAX_STACKS = 3


def _first_products(attention: Layer, makers: Mapping[Tensor, Layer], linears: Mapping[Tensor, Found]) -> list[Layer]:
    """The linear layers that make an attention's queries, keys and values, and any beside them."""
    groups, seen = set(), list(attention.inputs)
    for tensor in seen:
        if tensor in linears:
            groups.add(linears[tensor].weights)
        elif tensor in makers:
            seen += [x for x in makers[tensor].inputs if x not in seen]
    return [found.layer for found in linears.values() if found.weights in groups]


def _token_axes(shape: Shape, sequences: Size, length: Size) -> Iterator[Index]:
    """Each way in which a tensor of that shape could have a row for each token."""
    b, s = whole("b", sequences), whole("s", length)
    guesses = [{axis: s} for axis, size in enumerate(shape) if size == length and sequences == 1]
    pairs = permutations(range(len(shape)), 2)
    guesses += [{i: b, j: s} for i, j in pairs if (shape[i], shape[j]) == (sequences, length) and sequences != 1]
    merged = indices.flattened((b, s), (sequences, length))
    guesses += [{axis: merged} for axis, size in enumerate(shape) if size == sequences * length and sequences != 1]
    return (tuple(guess.get(axis, Position()) for axis in range(len(shape))) for guess in guesses)


def read_all(reader: Reader, tensors: Iterable[Tensor], sequences: Size, length: Size) -> None:
    """In order, so that each finds what it is made of already read."""
    for tensor in tensors:
        for index in _token_axes(tensor.shape, sequences, length):
            with suppress(Unclaimed):
                layout = indices.as_matrix(index, tensor.shape)
                reader.value(tensor, layout.elements)
                reader.whole[tensor] = layout
                break


def made_of(outputs: Sequence[Output]) -> tuple[set[Matrix], list[Value]]:
    matrices: set[Matrix] = set()
    values = [output.value for output in outputs]
    seen = set(values)
    for value in values:
        more = list(value.args)
        for matrix in set(matrices_read([value])) - matrices:
            matrices.add(matrix)
            if isinstance(matrix, Product):
                matrices.add(matrix.operand)
                more.append(matrix.operand.value)
            elif isinstance(matrix, Routed):
                more += [Value("read", (), (operand, Position()), matrix.dtype) for operand in matrix.operands]
            elif isinstance(matrix, Attention):
                more += [matrix.queries, matrix.keys, matrix.values, matrix.scores]
            else:
                more.append(matrix.value)
        values += [x for x in dict.fromkeys(more) if x not in seen]
        seen.update(more)
    return matrices, values


def _places(tensor: Tensor, index: Index, readers: Sequence[Layer]) -> range | None:
    """The places that are read, if only slices at fixed places read the tensor, as a first-token head does."""
    axis = next(axis for axis, at in enumerate(index) if "s" in at.variables)
    if index[axis] != whole("s", tensor.shape[axis]):
        return None
    ends: list[Size] = []
    for reader in readers:
        if not isinstance(op := reader.op, layers.Slice) or (op.mode, op.stride[axis]) != ("strict_bounds", 1):
            return None
        ends += [op.start[axis], op.start[axis] + op.shape[axis]]
    return range(min(ends), max(ends)) if ends and all(type(end) is int for end in ends) else None


def _cut(graph: Graph, alike: Sequence[Layer], makers: Mapping[Tensor, Layer]) -> tuple[Graph, Stack, Graph]:
    """Around the stack that begins with the first of these attentions."""
    linears, length = find_linears(graph), alike[0].inputs[0].shape[-1]
    claim_if(first := _first_products(alike[0], makers, linears))
    claim_if((sequences := exact_quotient(math.prod(first[0].inputs[0].shape[:-1]), length)) is not None)
    assert sequences is not None
    inside = downstream(graph, (layer.outputs[0] for layer in first))
    reader = Reader(makers, linears, inside, length)
    read_all(reader, (tensor for tensor in makers if tensor in inside), sequences, length)

    def is_written(tensor: Tensor) -> bool:
        """A cast to float32 is left to the layer that reads it, as it would double the bytes."""
        widens = makers[tensor].op == layers.Cast(DType.FLOAT32) and makers[tensor].inputs[0].dtype in HALVES
        claimed = tensor in reader.whole and is_addressable(reader.whole[tensor].elements) and tensor.dtype in FLOATS
        return claimed and (tensor in graph.outputs or not widens)

    wanted, after = left_over(graph, inside, is_written)
    claim_if(set(after).isdisjoint(alike))  # Otherwise each block would be a stack of its own.
    outputs = []
    for tensor in (x for x in makers if x in wanted and x in inside and is_written(x)):
        index, width, _ = reader.whole[tensor]
        readers = [] if tensor in graph.outputs else [layer for layer in after if tensor in layer.inputs]
        outputs.append(Output(tensor, index, reader.value(tensor, index), width, _places(tensor, index, readers)))

    matrices, values = made_of(outputs)
    read = dict.fromkeys(x.detail[0] for x in values if x.function == "outside" and isinstance(x.detail[0], Tensor))
    stack = Stack(sequences, length, tuple(m for m in reader.matrices if m in matrices), tuple(read), tuple(outputs))
    weights = sum(m.width * m.operand.width for m in stack.matrices if isinstance(m, Product))
    claim_if(len(stack.attentions) >= MIN_BLOCKS and weights >= MIN_WEIGHTS)
    schedule(stack)
    head, tail = around(graph, inside, read, wanted, [output.tensor for output in outputs])
    return head, stack, tail


def split(graph: Graph, most: int = MAX_STACKS) -> list[Graph | Stack]:
    """The parts in the order in which they run. They share the graph's tensors."""
    if not graph.layers:
        return []
    makers = {tensor: layer for layer in graph.layers for tensor in layer.outputs}
    by_length: dict[Size, list[Layer]] = {}
    for layer in graph.layers:
        if softmax_before(layer, makers) and layer.inputs[0].shape[-1] == layer.inputs[0].shape[-2]:
            by_length.setdefault(layer.inputs[0].shape[-1], []).append(layer)
    # A long model is several engines, and one may begin in the middle of its first attention.
    starts = [alike[first:] for alike in by_length.values() for first in (0, 1) if len(alike) - first >= MIN_BLOCKS]
    for alike in starts if most > 0 and can_be_cut(graph) else ():
        with suppress(Unclaimed):
            head, stack, tail = _cut(graph, alike, makers)
            parts = [*split(head, most - 1), stack]
            return parts + split(tail, most - sum(isinstance(part, Stack) for part in parts))
    return [graph]
