"""Finds where to mask attention's keys and values so that it costs nothing.

A selection between the projections and the fused kernel would be a kernel of its own. But rows of zeros stay zeros
through a projection with no bias, so the mask goes before it, where it fuses with the norm that makes its input.
"""

from dataclasses import dataclass

from stretto.graph.sizes import Size
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor

FINITE = "finite"
"""The fill of the scores for padded keys. Adding minus infinity hides those as surely as a selection would."""


@dataclass(frozen=True)
class EarlyMasks:
    lengths: dict[Tensor, Size]
    """Tensors to mask with zeros as soon as they are made, along their axis of this length."""
    projections: set[Layer]
    """The products with a weight that then pass the zeros on."""


def early_masks(graph: Graph) -> EarlyMasks:
    makers = {tensor: layer for layer in graph.layers for tensor in layer.outputs}
    found = EarlyMasks({}, set())

    def before(tensor: Tensor, *kinds: type) -> Tensor:
        while tensor in makers and isinstance(makers[tensor].op, kinds):
            tensor = makers[tensor].inputs[0]
        return tensor

    def made_by(tensor: Tensor, *kinds: type) -> bool:
        return tensor in makers and isinstance(makers[tensor].op, kinds)

    for layer in graph.layers:
        mixes = isinstance(layer.op, layers.MatMul) and made_by(before(layer.inputs[0], layers.Cast), layers.Softmax)
        if not mixes and not isinstance(layer.op, layers.WideMatMul):
            continue
        source = before(layer.inputs[1], layers.Reshape, layers.Transpose, layers.Slice)
        if made_by(source, layers.MatMul, layers.QuantizedMatMul) and made_by(
            makers[source].inputs[1], layers.Constant
        ):
            found.projections.add(makers[source])
            source = before(makers[source].inputs[0], layers.Reshape, layers.Transpose)
        found.lengths[source] = layer.inputs[1].shape[-2]
    return found
