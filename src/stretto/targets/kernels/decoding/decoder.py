"""Splits a layer graph into what is computed ahead and the operations that each new token goes through."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress

from stretto.errors import StrettoError
from stretto.targets.kernels.blocks.claims import made_of, read_all
from stretto.targets.kernels.blocks.indices import Unclaimed, fixed
from stretto.targets.kernels.blocks.reading import Reader
from stretto.targets.kernels.blocks.schedule import Buffer, Operation, schedule
from stretto.targets.kernels.blocks.values import Attention, Output, Stack, variables
from stretto.targets.kernels.cuts import downstream
from stretto.targets.kernels.decoding.reach import is_causal, window_of
from stretto.targets.kernels.decoding.reading import DecoderReader
from stretto.targets.tensorrt.layers.dtypes import FLOATS
from stretto.targets.tensorrt.layers.graph import Graph, Tensor, needed_layers


@dataclass(frozen=True, eq=False)
class Decoder:
    tokens: Tensor
    """Its axes are the sequences and their places."""
    context: Graph
    """It gives what does not depend on the tokens, such as rotary tables and the keys of cross-attention.

    That is computed once, for places that have no token yet too.
    """
    reads: tuple[bool, ...]
    """For each input after the tokens, whether the context takes it."""
    operations: tuple[Operation, ...]
    own: Mapping[Attention, int | None]
    """The attentions over earlier tokens, in order, each with its window."""
    crossing: tuple[Attention, ...]
    words: int
    """How many rows the tokens' table has."""
    uncounted: frozenset[int]
    """Tokens that the model skips as it counts positions. The decoder takes one only as the last of a step."""

    @property
    def logits(self) -> Buffer:
        return self.operations[-1].buffers[-1]

    @property
    def cache(self) -> list[Tensor]:
        """Like the context's keys and values, each has the axes of the tokens and then one of all heads."""
        return list(dict.fromkeys(tensor for attention in self.own for tensor in keys_and_values(attention)))


def keys_and_values(attention: Attention) -> tuple[Tensor, Tensor]:
    return attention.keys.detail[0], attention.values.detail[0]


def _joined(operations: list[Operation]) -> tuple[Operation, ...]:
    """One kernel writes both the keys and the values of a block."""
    joined: list[Operation] = []
    for new in operations:
        old = joined[-1] if joined else None
        writes = [x for x in (old, new) if x and not x.core and all(isinstance(to, Output) for _, to in x.results)]
        if old and len(writes) == 2 and old.width == new.width and len({old.summed, new.summed} - {0}) <= 1:
            summed = old.summed or new.summed
            joined[-1] = replace(old, results=old.results + new.results, reads=old.reads | new.reads, summed=summed)
        else:
            joined.append(new)
    return tuple(joined)


def _culprit(reader: Reader, graph: Graph, inside: set[Tensor]) -> str:
    """The layer after the last one that could be read."""
    last = max((n for n, layer in enumerate(graph.layers) if layer.outputs[0] in reader.whole), default=-1)
    missing = [layer for layer in graph.layers[last + 1 :] if layer.outputs[0] in inside]
    return missing[0].origin if missing else graph.layers[-1].origin


def read_decoder(graph: Graph) -> Decoder:
    """The graph's first input is the tokens, and its only output their logits. Its weights are constants."""
    tokens, (result,) = graph.inputs[0], graph.outputs
    makers = {tensor: layer for layer in graph.layers for tensor in layer.outputs}
    inside = downstream(graph, [tokens]) - {tokens}
    reader = DecoderReader(graph, makers, inside)
    read_all(reader, (tensor for tensor in makers if tensor in inside), *tokens.shape)
    if result not in reader.whole or result.shape[:2] != tokens.shape or result.dtype not in FLOATS:
        raise StrettoError(f"the kernels have no way to compute its '{_culprit(reader, graph, inside)}' token by token")

    written = [matrix for matrix in reader.matrices if isinstance(matrix, Output)]
    needed, values = made_of([reader.logits(result), *written])
    matrices = tuple(matrix for matrix in reader.matrices if matrix in needed or matrix in written)
    stack = Stack(tokens.shape[0], tokens.shape[1], matrices, (), ())
    cache = {output.tensor for output in written}
    own = [attention for attention in stack.attentions if cache.issuperset(keys_and_values(attention))]
    crossing = tuple(attention for attention in stack.attentions if cache.isdisjoint(keys_and_values(attention)))
    if not own or len(own) + len(crossing) < len(stack.attentions) or not all(map(is_causal, own)):
        raise StrettoError("its attention is not causal")

    found = (x.detail[0] for x in values if x.function in ("outside", "cached") and isinstance(x.detail[0], Tensor))
    given = tuple(tensor for tensor in dict.fromkeys(found) if tensor not in cache and tensor is not tokens)
    ahead = needed_layers([*graph.layers, *reader.reshapes], given)
    read = {*given, *(tensor for layer in ahead for tensor in layer.inputs)}
    reads = tuple(tensor in read for tensor in graph.inputs[1:])
    context = Graph(tuple(compress(graph.inputs[1:], reads)), ahead, given)
    if any(reader.is_square(layer.outputs[0]) for layer in context.layers):
        raise StrettoError("it computes something for all pairs of tokens that is not part of an attention")
    try:
        operations = _joined(schedule(stack))
    except Unclaimed:
        raise StrettoError("no kernel can take two norms of different widths at once") from None
    lookups = (x for x in values if x.function == "lookup" and "t" not in variables(x))
    words = min((x.detail[0].shape[0] for x in lookups), default=fixed(result.shape[2]))
    windows = {attention: window_of(attention) for attention in own}
    return Decoder(tokens, context, reads, operations, windows, crossing, words, frozenset(reader.uncounted))
