"""Runs a float32 model in a half type where that is safe.

    linear(x, w).exp()    ->    linear(x.half(), w.half()).float().exp()

Matrix products, convolutions and embeddings narrow their operands. Ops that cannot grow a value by
much then stay narrow while all their operands are. Everything else, and whatever follows a cast to
float32 in the model, is float32 until the next product. Converters keep norms, softmax and
reductions float32 inside whatever type they are given. A small head stays float32 too (`heads`).

Coordinates are the exception. A network predicts a small offset, which arithmetic with a grid or a
stride turns into a position, and float16 holds a position past 512 only to half a pixel. A last
sigmoid is kept wide too, as it may give a share of the picture's width, or a tiny probability.

    (conv(x) + grid) * stride    ->    (conv(x.half()).float() + grid) * stride
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Origin, Var, leaves, map_leaves
from stretto.graph.experts import EXPERTS
from stretto.graph.passes.heads import head_of
from stretto.graph.sizes import Expr

aten = torch.ops.aten


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


PRODUCTS = _packets(
    "linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention embedding convolution "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
VIEWS = _packets(
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze permute transpose t mT numpy_T expand "
    "slice select narrow split split_with_sizes chunk unbind contiguous clone alias detach dropout"
)
FOLLOWERS = VIEWS | _packets(
    "cat stack repeat roll flip pad constant_pad_nd index index_select gather pixel_shuffle copy slice_scatter "
    "select_scatter where masked_fill add sub rsub mul div neg abs maximum minimum clamp clamp_min clamp_max "
    "relu relu6 leaky_relu prelu elu selu celu hardtanh hardsigmoid hardswish sigmoid tanh silu mish gelu softmax "
    "_softmax layer_norm rms_norm group_norm instance_norm batch_norm mean amax amin "
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_avg_pool3d upsample_nearest2d upsample_bilinear2d"
)
_WIDE_PARAMETERS = _packets("batch_norm group_norm instance_norm rms_norm")
_CASTS = (aten.to.dtype, aten.to.device, aten._to_copy.default)
_MOVES = (aten.to.dtype_layout, aten.type_as.default)
_LAYERS = PRODUCTS | _WIDE_PARAMETERS | _packets("layer_norm")
_ARITHMETIC = _packets("add sub rsub mul div")
_POSITION_OPERANDS = {
    "aten.grid_sampler": 1, "aten.grid_sampler_2d": 1, "aten.grid_sampler_3d": 1, "torchvision.roi_align": 1,
    "torchvision.roi_pool": 1, "torchvision.nms": 0, "stretto.multiclass_nms": 0, "stretto.matrix_nms": 0,
}  # fmt: skip
_LEAST_STRIDE = 8
"""Activations are written with smaller numbers than this, as in `relu6(x + 3) / 6`."""


def _possible_positions(graph: AtenGraph) -> set[Var]:
    """The tensors that no later layer takes as features, and those from which an op is told where to look."""
    features: set[Var] = set()
    places: set[Var] = set()
    gates: set[Var] = set()
    for node in reversed(graph.nodes):
        packet = getattr(node.op, "overloadpacket", None)
        results = [var for var in node.outputs if var.dtype.is_floating_point]
        is_layer = packet in _LAYERS or node.op is EXPERTS or bool(node.bodies)
        if is_layer or not features.isdisjoint(results):
            features.update(node.inputs)
        if packet is aten.mul and sum(var.data is None for var in node.inputs) == 2:
            gates.update(node.inputs)
        if packet is aten.sigmoid and node.results[0] in gates:
            features.update(results)
        if str(packet) in _POSITION_OPERANDS:
            places.add(node.args[_POSITION_OPERANDS[str(packet)]])
        elif not is_layer and not places.isdisjoint(results):
            places.update(node.inputs)
    return places | {var for node in graph.nodes for var in node.outputs if var not in features}


class _Narrowing:
    def __init__(self, dtype: torch.dtype, stays_wide: Callable[[Node], bool], positions: set[Var]) -> None:
        self.dtype, self.stays_wide, self.positions = dtype, stays_wide, positions
        self.narrow: dict[Var, Var] = {}
        """Float32 results that are now computed in the half type."""
        self.explicit: set[Var] = set()
        """Results of the model's own casts to float32, and views of them."""
        self.from_weights: set[Var] = set()
        """Views of weights, which take either type as freely as the weights do."""
        self.casts: dict[tuple[Var, torch.dtype], Var] = {}
        self.nodes: list[Node] = []

    def cast(self, var: Var, dtype: torch.dtype, origin: Origin) -> Var:
        var = self.narrow.get(var, var)
        if var.dtype != dtype and (var, dtype) not in self.casts:
            result = self.casts[var, dtype] = Var(dtype, var.shape)
            self.nodes.append(Node.call(aten._to_copy.default, var, dtype=dtype, result=result, origin=origin))
        return self.casts.get((var, dtype), var)

    def fits(self, leaf: Any) -> bool:
        """Whether a number or a weight survives narrowing."""
        limits = torch.finfo(self.dtype)
        if isinstance(leaf, Var) and leaf.data is not None and leaf.dtype == torch.float32 and leaf.data.numel():
            low, high = leaf.data.aminmax()
            if low.isfinite() and high.isfinite():
                return max(-float(low), float(high)) <= limits.max
            return bool(((leaf.data.abs() <= limits.max) | ~leaf.data.isfinite()).all())
        return not isinstance(leaf, float) or not math.isfinite(leaf) or abs(leaf) <= limits.max

    def is_grid_or_stride(self, leaf: Any) -> bool:
        """Whether an operand is a table, a size or a large number, as opposed to a layer's own scale or bias."""
        if not isinstance(leaf, Var):
            return isinstance(leaf, Expr) or (isinstance(leaf, int | float) and abs(leaf) >= _LEAST_STRIDE)
        if leaf.data is None:
            return leaf in self.from_weights or leaf.dtype in (torch.int32, torch.int64)
        return leaf.data.squeeze().ndim > 1 or bool((leaf.data.float().abs() >= _LEAST_STRIDE).any())

    def gives_positions(self, node: Node) -> bool:
        packet = node.op.overloadpacket
        if self.positions.isdisjoint(node.outputs):
            return False
        return packet is aten.sigmoid or (packet in _ARITHMETIC and any(map(self.is_grid_or_stride, node.args)))

    def narrows(self, node: Node, floats: list[Var]) -> bool:
        packet = getattr(node.op, "overloadpacket", None)
        if (
            node.refusal
            or self.stays_wide(node)
            or not floats
            or len(floats) != sum(var.dtype.is_floating_point for var in node.inputs)
        ):
            return False
        if any(isinstance(leaf, torch.dtype) for leaf in node.args):  # As in softmax(dtype=float32).
            return False
        if packet in PRODUCTS:
            # A rotary embedding casts queries and keys back to the model's type, which does not ask for float32.
            operands = floats[: 3 if packet is aten.scaled_dot_product_attention else 2]
            return not self.explicit.issuperset(operands) and all(map(self.fits, floats[:2]))
        if node.op is EXPERTS:
            return all(map(self.fits, floats))
        if packet in _WIDE_PARAMETERS:
            return floats[0] in self.narrow
        computed = [var for var in floats if var.data is None and var not in self.from_weights]
        if packet not in FOLLOWERS or not computed or not all(var in self.narrow for var in computed):
            return False
        if packet is aten.mul and node.args[0] is node.args[1]:  # A square overflows at 256.
            return False
        if packet in (aten.add, aten.clamp, aten.clamp_min) and any(_is_tiny(arg, self.dtype) for arg in node.args):
            return False  # An epsilon that guards a division must not become zero.
        if self.gives_positions(node):
            return False
        return all(map(self.fits, leaves(node.args)))

    def rewrite(self, node: Node) -> None:
        packet = getattr(node.op, "overloadpacket", None)
        floats = [var for var in node.inputs if var.dtype == torch.float32]
        if node.op in _CASTS or (packet in VIEWS and self.explicit.issuperset(floats)):
            self.explicit.update(node.outputs)
        if packet in VIEWS and all((v.data is not None and self.fits(v)) or v in self.from_weights for v in floats):
            self.from_weights.update(node.outputs)
        if node.op in _MOVES and node.results[0].dtype == torch.float32 and floats and floats[-1] in self.narrow:
            self.narrow[node.results[0]] = self.cast(node.args[0], self.dtype, node.origin)
            return
        narrow = self.narrows(node, floats)

        def operand(leaf: Any) -> Any:
            if not isinstance(leaf, Var) or leaf.dtype != torch.float32:
                return leaf
            if not narrow or (packet in _WIDE_PARAMETERS and leaf is not floats[0]):
                return self.cast(leaf, torch.float32, node.origin)
            if packet is aten.scaled_dot_product_attention and leaf is node.args[3] and leaf not in node.args[:3]:
                return self.narrow.get(leaf, leaf)  # It is added in float32, and `finfo(float32).min` is not `-inf`.
            if node.op is EXPERTS and leaf is node.named_args["shares"]:
                return self.narrow.get(leaf, leaf)
            return self.cast(leaf, self.dtype, node.origin)

        node = node.with_args(operand)
        if narrow:
            self.narrow |= {var: Var(self.dtype, var.shape) for var in node.outputs if var.dtype == torch.float32}
            node = replace(
                node, results=tuple(self.narrow.get(r, r) if isinstance(r, Var) else r for r in node.results)
            )
        self.nodes.append(node)


def _is_tiny(number: Any, dtype: torch.dtype) -> bool:
    return isinstance(number, float) and 0 < abs(number) < torch.finfo(dtype).smallest_normal


def lower_precision(graph: AtenGraph, dtype: torch.dtype, stays_wide: Callable[[Node], bool]) -> AtenGraph:
    head = head_of(graph) if dtype == torch.float16 else set()
    narrowing = _Narrowing(
        dtype, lambda node: stays_wide(node) or not head.isdisjoint(node.outputs), _possible_positions(graph)
    )
    for node in graph.nodes:
        narrowing.rewrite(node)

    def restored(leaf: Any) -> Any:
        return narrowing.cast(leaf, leaf.dtype, Origin("output")) if isinstance(leaf, Var) else leaf

    outputs = map_leaves(restored, graph.outputs)
    writes = {target: map_leaves(restored, value) for target, value in graph.writes.items()}
    return replace(graph, nodes=tuple(narrowing.nodes), outputs=outputs, writes=writes).pruned()
