"""Cuts lowered steps into as few engines as their dependencies allow.

Every step runs at the earliest stage that it can. Stage `n` is engine `n`, then the PyTorch ops
that need it; ops that need no engine come first, at stage -1. So there is one engine more than the
longest chain of engine, PyTorch, engine. Layers that read no tensor from outside, such as constants,
belong to no stage: each engine that needs them has its own. A very long engine is cut into several.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Any

import torch

from stretto.compiler.cuts import places_to_cut
from stretto.compiler.lowering import Lowered
from stretto.graph import sizes
from stretto.graph.aten import COND, AtenGraph, Node, Var, data_dependent_symbols, leaves, map_leaves
from stretto.graph.sizes import Condition, Expr
from stretto.program.steps import ControlStep, Variant
from stretto.program.tree import Tree
from stretto.targets.interface import Slot, Step
from stretto.targets.pytorch.step import TorchStep
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Tensor, needed_layers
from stretto.targets.tensorrt.step import EngineStep

aten = torch.ops.aten
_COPYING = dict.fromkeys((aten.view.default, aten._unsafe_view.default), aten.reshape.default)


class _Partition:
    def __init__(self, graph: AtenGraph, lowered: Lowered, cuts: Container[Layer] = ()) -> None:
        """Each of `cuts` begins a new engine."""
        self.graph, self.lowered = graph, lowered
        self.first_stage = 0
        self.layers = [step for step in lowered.steps if isinstance(step, Layer)]
        self.stage: dict[Any, int] = {}
        """For a layer's output, its engine. For a node's result or symbol, the stage that makes it."""
        self.floating: set[Tensor] = set()
        self.slots: dict[Any, int] = {var: index for index, var in enumerate(graph.inputs) if var}
        self.count = len(graph.inputs)
        self.constants: dict[int, torch.Tensor] = {}
        self.nodes: defaultdict[int, list[Node]] = defaultdict(list)
        self.exports: defaultdict[int, dict[Any, Tensor]] = defaultdict(dict)
        """For each engine, the tensor that it puts in the slot of each key."""
        for step in lowered.steps:
            if step in cuts:
                self.first_stage = max(self.stage.values()) + 1
            self._place_layer(step) if isinstance(step, Layer) else self._place_node(step)

    def _earliest_engine(self, tensor: Tensor) -> int:
        received = self.lowered.received.get(tensor)
        return self.stage[tensor] if received is None else self.stage.get(received, -1) + 1

    def _after(self, sized: Any) -> Iterable[int]:
        """A size that no step makes is one that a branch or a loop gets from the graph around it."""
        return (self.stage.get(symbol, -1) for symbol in data_dependent_symbols(sized))

    def _place_layer(self, layer: Layer) -> None:
        after_sizes = (stage + 1 for stage in self._after(list(layer.sizes())))
        stage = max((self.first_stage, *map(self._earliest_engine, layer.inputs), *after_sizes))
        self.stage |= dict.fromkeys(layer.outputs, stage)
        if self.floating.issuperset(layer.inputs):
            self.floating.update(layer.outputs)

    def _place_node(self, node: Node) -> None:
        stage = max((-1, *map(self._available, node.inputs), *self._after(node.args)))
        self.nodes[stage].append(node)
        self.stage |= dict.fromkeys(node.outputs, stage)
        for symbol in data_dependent_symbols(node.results):
            self.stage.setdefault(symbol, stage)

    def _available(self, var: Var) -> int:
        """The stage from which PyTorch can read `var`."""
        tensor = self.lowered.computed.get(var) if var.data is None else None
        var = self.lowered.received.get(tensor, var) if tensor else var
        return self.stage[tensor] if tensor in self.stage else self.stage.get(var, -1)

    def slot(self, key: Any) -> int:
        if key not in self.slots:
            self.slots[key], self.count = self.count, self.count + 1
        return self.slots[key]

    def read(self, leaf: Any) -> Any:
        """How PyTorch gets at a leaf of a node's arguments."""
        if not isinstance(leaf, Var):
            return leaf
        tensor = self.lowered.computed.get(leaf)
        if leaf.data is not None:
            self.constants.setdefault(self.slot(leaf), leaf.data.to("cpu", copy=True))
        elif tensor in self.lowered.received:
            return Slot(self.slot(self.lowered.received[tensor]), leaf.dtype)
        elif tensor is not None:
            self.exports[self.stage[tensor]][tensor] = tensor
            return Slot(self.slot(tensor), leaf.dtype)
        return Slot(self.slot(leaf), leaf.dtype)

    def result(self, leaf: Any) -> Any:
        """How the caller gets an output. Distinct outputs never share memory."""
        if not isinstance(leaf, Var):
            return leaf
        tensor = self.lowered.computed.get(leaf)
        if tensor is None:
            shared = leaf.data is not None or leaf in self.graph.state or leaf in self.graph.writes
            return replace(self.read(leaf), copy=shared or self._may_alias(leaf))
        if tensor in self.lowered.received and self.lowered.received[tensor] in self.stage:
            return replace(self.read(leaf), copy=True)
        self.exports[self._earliest_engine(tensor)]["result", leaf] = tensor
        return Slot(self.slot(("result", leaf)), leaf.dtype)

    def _may_alias(self, var: Var) -> bool:
        """Whether PyTorch may have made `var` as a view of something that outlives the call."""
        return var in self.stage and bool(self.constants or self.graph.state or self.graph.writes)

    def engine(self, stage: int) -> EngineStep | None:
        exports = self.exports[stage]
        if not exports:
            return None
        own = [
            layer for layer in self.layers if layer.outputs[0] in self.floating or self.stage[layer.outputs[0]] == stage
        ]
        kept = needed_layers(own, exports.values())
        made = {tensor for layer in kept for tensor in layer.outputs}
        read = dict.fromkeys((*(tensor for layer in kept for tensor in layer.inputs), *exports.values()))
        inputs = [tensor for tensor in read if tensor not in made]
        slots: list[int | None] = []
        for tensor in inputs:
            if tensor not in self.lowered.received:
                self.exports[self.stage[tensor]][tensor] = tensor
            slots.append(self.slot(self.lowered.received.get(tensor, tensor)))
        graph = Graph(tuple(inputs), kept, tuple(exports.values()))
        carriers = tuple(map(_carrier, graph.missing_sizes()))
        graph = replace(graph, inputs=graph.inputs + carriers)
        return EngineStep(graph, b"", (*slots, *[None] * len(carriers)), tuple(map(self.slot, exports)))

    def host_step(self, node: Node, block: Callable[[AtenGraph], Variant]) -> TorchStep | ControlStep:
        outputs = tuple(self.slot(result) if isinstance(result, Var) else None for result in node.results)
        measured = node.bodies or torch.Tag.dynamic_output_shape in node.op.tags or data_dependent_symbols(node.results)
        measures = tuple(r.shape if isinstance(r, Var) else r if isinstance(r, Expr) else None for r in node.results)
        if node.bodies:
            args = tuple(self.read(leaf) for leaf in leaves(node.args) if not isinstance(leaf, AtenGraph))
            kind: Any = "cond" if node.op is COND else "while"
            return ControlStep(kind, args, outputs, measures, tuple(map(block, node.bodies)))
        # A view of what an engine or the caller laid out differently from eager may need a copy.
        op = _COPYING.get(node.op, node.op)
        return TorchStep(op, map_leaves(self.read, node.args), outputs, measures if measured else ())


def _carrier(size: Expr) -> Tensor:
    """An empty input whose shape tells an engine a size that the host has computed."""
    return Tensor(DType.FLOAT32, (size - min(sizes.bounds(size)[0], 0), 0))


def partition(
    graph: AtenGraph,
    lowered: Lowered,
    condition: Condition,
    tree: Tree,
    block: Callable[[AtenGraph], Variant],
    longest: int,
) -> Variant:
    """The steps of a variant, with no plans yet. `block` compiles a body that the host must run.

    An engine of more than `longest` layers is cut.
    """
    cut = _Partition(graph, lowered)
    engines: defaultdict[int, list[Layer]] = defaultdict(list)
    for layer in cut.layers:
        if layer.outputs[0] not in cut.floating:
            engines[cut.stage[layer.outputs[0]]].append(layer)
    if cuts := {layer for layers in engines.values() for layer in places_to_cut(layers, longest)}:
        cut = _Partition(graph, lowered, cuts)
    in_pytorch = {stage: [cut.host_step(node, block) for node in nodes] for stage, nodes in cut.nodes.items()}
    outputs = tuple(map(cut.result, graph.outputs))
    writes = {cut.slot(target): map_leaves(cut.result, value) for target, value in graph.writes.items()}
    steps: list[Step] = []
    # Backwards, since what an engine must give depends on what later ones read.
    for stage in range(max((0, *cut.stage.values(), *cut.exports)), -2, -1):
        steps[:0] = [*filter(None, [cut.engine(stage)]), *in_pytorch.get(stage, ())]
    state = {cut.slot(var): var.name for var in graph.state}
    return Variant(condition, cut.constants, state, tuple(steps), graph.checks, writes, outputs, tree)
