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
from stretto.graph.passes.quantized import open_packed_products, recognize_int8, rounds
from stretto.graph.passes.small_weights import scale_before_products, store_small, widens_weights
from stretto.graph.passes.tables import precompute_tables


def _folded(graph: AtenGraph) -> AtenGraph:
    """With what is quantised left as it is, for `fuse` to see."""
    widens = widens_weights(graph)
    return fold_constants(graph, keep=lambda node: rounds(node) or widens(node))


def optimize(graph: AtenGraph, half: torch.dtype | None, stays_wide: Callable[[Node], bool]) -> AtenGraph:
    """With `half`, float32 is narrowed to it where that is safe, except in nodes that `stays_wide`."""
    graph = _folded(precompute_tables(freeze_observers(graph)))
    graph = fold_into_convolutions(open_packed_products(graph), lambda node: None if stays_wide(node) else half)
    graph = recognize_linears(recognize_gelu(graph))
    if not half:
        return graph
    graph, overflows = scale_before_products(graph)
    # What the model rounds to whole numbers, as a product of integers, needs more digits than a half type has.
    whole = {node.args[0] for node in graph.nodes if node.op is torch.ops.aten.round.default}
    return _folded(
        lower_precision(graph, half, lambda node: stays_wide(node) or overflows(node) or bool(whole & {*node.outputs}))
    )


def fuse(graph: AtenGraph) -> AtenGraph:
    """The passes that make ops of Stretto's own, which PyTorch cannot run."""
    graph = recognize_int8(graph).transformed(store_small)
    return join_projections(compact_masks(fold_constants(find_attention(graph))))
