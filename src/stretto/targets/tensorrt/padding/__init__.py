"""Turns a dynamic layer graph into a static one that gives the same answer at every size within a bucket.

The inputs and outputs have room for the bucket's largest sizes, with the true elements at the front of each axis.
The rest is padding, which may hold anything, NaN and wild indices included. One more input holds the true sizes.
"""

from collections.abc import Mapping, Sequence

from stretto.graph import sizes
from stretto.graph.sizes import Expr
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.padding import arithmetic, control, moves  # noqa: F401 (registers their rules)
from stretto.targets.tensorrt.padding.capacity import narrowed, ranged_symbols, true_sizes
from stretto.targets.tensorrt.padding.padder import NoRule, Padder
from stretto.targets.tensorrt.padding.weights import shared_weights
from stretto.targets.tensorrt.step import Padding, Ranges, Unpadded

__all__ = ["NoRule", "padded", "padding_of"]


def padded(graph: Graph, ranges: Ranges, true: Sequence[Expr]) -> Graph:
    """The static graph for one bucket. Its last input is the values of the `true` sizes."""
    bucket = narrowed(ranges)
    places = {sizes.substitute(size, bucket): index for index, size in enumerate(true)}
    padder = Padder(bucket, places, Tensor(DType.INT64, (len(true),)))
    inputs = list(map(padder.given, graph.inputs))
    outputs = padder.run(graph, inputs)
    return padder.graph([*(x.tensor for x in inputs), padder.vector], [x.tensor for x in outputs])


def padding_of(graph: Graph, sources: Mapping[str, str]) -> Padding:
    """What the buckets of a dynamic graph share. `sources` gives the model's line for a layer's origin."""
    true = true_sizes(graph)
    unpadded: dict[str, Unpadded] = {}
    for _ in range(len(symbols := ranged_symbols(true))):  # Each round but the last fixes a symbol.
        ends = ((s.tuned, s.tuned) if s.name in unpadded else (s.low, s.high) for s in symbols)
        try:
            padded(graph, tuple((s.name, low, top) for s, (low, top) in zip(symbols, ends, strict=True)), true)
            break
        except NoRule as refusal:
            assert refusal.layer
            kind, source = type(refusal.layer.op).__name__, sources.get(refusal.layer.origin) or refusal.layer.origin
            unpadded = {name: Unpadded(name, kind, str(refusal), source) for name in refusal.symbols} | unpadded
    return Padding(true, shared_weights(graph), tuple(unpadded.values()))
