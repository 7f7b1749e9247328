"""Finds the weights that a graph widens from small integers, whatever format they are stored in."""

import math
from collections.abc import Sequence
from functools import cache

from stretto.targets.kernels.blocks import indices
from stretto.targets.kernels.blocks.indices import ELEMENTWISE, VIEWS, Index, Position, Unclaimed, claim_if, fixed
from stretto.targets.kernels.blocks.values import Widened
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers.dtypes import FLOATS, INTEGERS
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers

MIN_GROUP = 16
"""The tensor cores sum so many terms at once, and a kernel scales them alike."""
_AFFINE = {"sum": (0, 1), "sub": (0, 1), "prod": (0, 1), "div": (0,)}
"""The operands in which each function is a straight line."""


def fixed_layers(graph: Graph) -> list[Layer]:
    """Those that give the same in every call."""
    found, known = [], set[Tensor]()
    for layer in graph.layers:
        if known.issuperset(layer.inputs) and not list(layer.sizes()):
            found.append(layer)
            known.update(layer.outputs)
    return found


def _bits(made: Sequence[Layer], steps: Tensor, depth: int) -> int:
    """By how much room the steps are stored in. The scales' zeros may take a little more."""
    constants = (x.op for x in needed_layers(made, [steps]) if isinstance(x.op, layers.Constant))
    stored = 8 * sum(constant.data.size for constant in constants) / fixed(math.prod(steps.shape))
    claim_if(stored < 12)
    return 4 if stored < 6 and depth % (2 * MIN_GROUP) == 0 else 8


def as_widened(weight: Tensor, transposed: bool, candidates: Sequence[Layer]) -> Widened:
    """It follows the weight back to integers, through arithmetic with factors that neighbouring terms share.

    The `candidates` are the graph's `fixed_layers`. Raises `Unclaimed` for any other weight.
    """
    made = needed_layers(candidates, [weight])
    makers = {tensor: layer for layer in made for tensor in layer.outputs}
    claim_if(weight in makers and math.prod(weight.shape[:-2]) == 1)
    order = 1 if transposed else -1
    width, depth = map(fixed, weight.shape[-2:][::order])

    def operand(layer: Layer, number: int, index: Index) -> tuple[Tensor, Index]:
        x = layer.inputs[number]
        if isinstance(layer.op, VIEWS):
            return x, indices.viewed(layer, index)
        return x, indices.broadcast(index, layer.outputs[0].shape, x.shape)

    @cache
    def shared_by(tensor: Tensor, index: Index) -> int:
        """How many neighbouring terms of the sum read the same value of it."""
        try:
            claim_if(isinstance((layer := makers[tensor]).op, (*VIEWS, *ELEMENTWISE)))
            return math.gcd(depth, *(shared_by(*operand(layer, n, index)) for n in range(len(layer.inputs))))
        except Unclaimed:
            return math.gcd(depth, *(digit.unit for at in index for digit, _ in at.terms))

    tensor, index = weight, (*[Position()] * (weight.rank - 2), *indices.columns((width, depth))[::order])
    path: list[tuple[Layer, int]] = []
    group = depth
    while tensor.dtype in FLOATS:
        layer, number = makers[tensor], 0
        if isinstance(layer.op, layers.Binary):
            shares = [shared_by(*operand(layer, n, index)) for n in (0, 1)]
            number = shares.index(min(shares))
            claim_if(number in _AFFINE.get(layer.op.function, ()) and layer.inputs[number].shape == tensor.shape)
            group = math.gcd(group, shares[1 - number])
        else:
            claim_if(isinstance(layer.op, (*VIEWS, layers.Cast)))
        path.insert(0, (layer, number))
        tensor, index = operand(layer, number, index)
    claim_if(tensor.dtype in INTEGERS and group % MIN_GROUP == 0)
    return Widened(Graph((), made, (weight,)), tuple(path), _bits(made, tensor, depth), group)
