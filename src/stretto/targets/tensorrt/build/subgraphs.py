"""Short graphs that between them need most of a long graph's kernels.

TensorRT-RTX compiles an engine's kernels when it is loaded, largely one by one, and again for each layer that repeats
one. Subgraphs build quickly, so other processes can compile theirs while the whole engine is still being built.
"""

import itertools
import math
from collections import Counter

from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers

MIN_PRODUCTS = 24
"""With fewer, starting a process costs more than it saves."""
PRODUCTS_EACH = 16
MAX_WEIGHT_BYTES = 1 << 29
"""Past this, the build takes most of the time and memory is the greater worry."""


def _split(graph: Graph) -> tuple[list[Layer], list[list[Layer]]]:
    """The layers that no product reaches, and the others from each op that multiplies up to the next one."""
    prelude, rest, reached, constants = [], [], set[Tensor](), set[Tensor]()
    for layer in graph.layers:
        if isinstance(layer.op, layers.PRODUCTS) or not reached.isdisjoint(layer.inputs):
            rest.append(layer)
            reached.update(layer.outputs)
        elif not (isinstance(layer.op, layers.Gather) and layer.inputs[0] in constants):  # Embeddings are large.
            prelude.append(layer)
        if isinstance(layer.op, layers.Constant):
            constants.update(layer.outputs)
    stretches: list[list[Layer]] = []
    for _, group in itertools.groupby(rest, lambda layer: layer.origin):
        of_one_op = list(group)
        if any(isinstance(layer.op, layers.PRODUCTS) for layer in of_one_op):
            stretches.append([])
        stretches[-1] += of_one_op
    return prelude, stretches


def _alone(chosen: list[Layer], prelude: list[Layer]) -> Graph:
    whole = (*needed_layers(prelude, (tensor for layer in chosen for tensor in layer.inputs)), *chosen)
    read = dict.fromkeys(tensor for layer in whole for tensor in layer.inputs)
    made = {tensor for layer in whole for tensor in layer.outputs}
    unread = (tensor for layer in chosen for tensor in layer.outputs if tensor not in read)
    return Graph(tuple(tensor for tensor in read if tensor not in made), whole, tuple(unread))


def subgraphs(graph: Graph, at_most: int) -> list[Graph]:
    """None for a dynamic graph, whose kernels could be taken for those of its subgraphs (`CONFUSED_KERNELS`)."""
    weight_bytes = sum(layer.op.data.nbytes for layer in graph.layers if isinstance(layer.op, layers.Constant))
    if graph.dynamic or graph.has_control_flow or weight_bytes > MAX_WEIGHT_BYTES:
        return []
    prelude, stretches = _split(graph)
    if len(stretches) < MIN_PRODUCTS:
        return []
    seen: Counter[object] = Counter()
    kept = []
    for stretch in stretches:
        seen[form := tuple((x.op, *((t.dtype, t.shape) for t in x.inputs)) for x in stretch)] += 1
        if seen[form] <= 2:  # The first of a row of equal blocks is fused differently from the rest.
            kept.append(stretch)
    count = min(at_most, math.ceil(len(kept) / PRODUCTS_EACH))
    shares = (kept[len(kept) * index // count : len(kept) * (index + 1) // count] for index in range(count))
    return [_alone([layer for stretch in share for layer in stretch], prelude) for share in shares]
