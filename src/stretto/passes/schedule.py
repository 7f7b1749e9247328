"""Which passes run, and in what order."""

from collections.abc import Callable

import torch

from stretto.aten.graph import AtenGraph, Node
from stretto.passes.batch_norm import fold_batch_norms
from stretto.passes.fold import fold_constants
from stretto.passes.gelu import recognize_gelu
from stretto.passes.masks import compact_masks
from stretto.passes.precision import lower_precision
from stretto.passes.qkv import pack_projections


def optimize(graph: AtenGraph, half: torch.dtype | None, stays_wide: Callable[[Node], bool]) -> AtenGraph:
    """With `half`, float32 is narrowed to it where that is safe, except in nodes that `stays_wide`."""
    graph = fold_batch_norms(fold_constants(graph))
    graph = compact_masks(recognize_gelu(graph))
    if half:
        graph = lower_precision(graph, half, stays_wide)
    return pack_projections(fold_constants(graph))
