"""Which passes run, and in what order."""

from collections.abc import Callable

import torch

from stretto.graph.aten import AtenGraph, Node
from stretto.graph.passes.attention import find_attention
from stretto.graph.passes.convolutions import fold_into_convolutions
from stretto.graph.passes.fold import fold_constants
from stretto.graph.passes.gelu import recognize_gelu
from stretto.graph.passes.linear import recognize_linears
from stretto.graph.passes.masks import compact_masks
from stretto.graph.passes.observers import freeze_observers
from stretto.graph.passes.precision import lower_precision
from stretto.graph.passes.projections import join_projections
from stretto.graph.passes.quantized import recognize_int8, rounds
from stretto.graph.passes.tables import precompute_tables


def optimize(graph: AtenGraph, half: torch.dtype | None, stays_wide: Callable[[Node], bool]) -> AtenGraph:
    """With `half`, float32 is narrowed to it where that is safe, except in nodes that `stays_wide`."""
    graph = precompute_tables(freeze_observers(graph))
    graph = fold_into_convolutions(fold_constants(graph, keep=rounds), lambda node: None if stays_wide(node) else half)
    graph = recognize_linears(recognize_gelu(graph))
    if not half:
        return graph
    # What the model rounds to whole numbers, as a product of integers, needs more digits than a half type has.
    whole = {node.args[0] for node in graph.nodes if node.op is torch.ops.aten.round.default}
    graph = lower_precision(graph, half, lambda node: stays_wide(node) or not whole.isdisjoint(node.outputs))
    return fold_constants(graph, keep=rounds)


def fuse(graph: AtenGraph) -> AtenGraph:
    """The passes that make ops of Stretto's own, which PyTorch cannot run."""
    return join_projections(compact_masks(fold_constants(find_attention(recognize_int8(graph)))))
