"""A plan made of parts: small TensorRT engines, and between them blocks or convolutions on Stretto's own kernels."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch

from stretto.runtime.plans import DeviceWeights, Plan, Runnable
from stretto.targets.kernels import launching
from stretto.targets.kernels.blocks.bucket import BlocksInBucket
from stretto.targets.kernels.blocks.operations import Tile, aligned
from stretto.targets.kernels.blocks.weights import Packed, laid_out
from stretto.targets.kernels.blocks.writing import Table
from stretto.targets.kernels.convolutions.filters import Filters
from stretto.targets.kernels.convolutions.network import NetworkOnGpu
from stretto.targets.kernels.kernel import Action, Clear, Kernel, Launch, memories
from stretto.targets.kernels.launching import Enqueue, LoadedKernel, Locate
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.library import Library

OnKernels: TypeAlias = BlocksInBucket | NetworkOnGpu
LoadedPart: TypeAlias = Plan | OnKernels


def weight_on(item: Packed | Constant | Filters, device: torch.device) -> torch.Tensor:
    """As the kernels read it."""
    return item.laid_out(device) if isinstance(item, Filters) else laid_out(item, device)


class LoadedParts:
    """Its scratch memory holds the tensors that pass between parts, and then what one part needs for itself."""

    def __init__(
        self,
        graph: Graph,
        parts: Sequence[LoadedPart],
        library: Library,
        held: DeviceWeights,
        load: Callable[[Kernel], LoadedKernel],
    ) -> None:
        self.graph, self.parts, self.library, self.load, self._held = graph, parts, library, load, held
        self.stacks = [part for part in parts if not isinstance(part, Plan)]
        self.offsets: dict[Tensor, int] = {}
        self.own_start = 0
        for part in parts:
            outputs = part.graph.outputs if isinstance(part, Plan) else part.outputs
            for tensor in (tensor for tensor in outputs if tensor not in graph.outputs):
                self.offsets[tensor] = self.own_start
                size = math.prod(self.stacks[0].shape_of(tensor)) * getattr(torch, tensor.dtype).itemsize
                self.own_start += aligned(size)
        own = (part.loaded.scratch_bytes if isinstance(part, Plan) else part.scratch_bytes for part in parts)
        self.scratch_bytes = self.own_start + aligned(max(own))
        self.weights: dict[Hashable, torch.Tensor] = {}
        self.actions: dict[OnKernels, list[Action]] = {}

    def use(self, tiles: Sequence[Tile]) -> None:
        """One for each kind of operation of each stack in turn."""
        remaining = iter(tiles)
        self.actions = {stack: stack.actions([next(remaining) for _ in stack.choices]) for stack in self.stacks}
        for action in (action for actions in self.actions.values() for action in actions):
            for item in memories(action):
                if isinstance(item, Packed | Constant | Filters) and item not in self.weights:
                    self.weights[item] = self._held.get(item.identity(), partial(weight_on, item))
            if isinstance(action, Launch):
                self.load(action.kernel)


class PartsContext:
    def __init__(self, loaded: LoadedParts) -> None:
        self._loaded = loaded
        self.engines: dict[Plan, Runnable] = {part: part.context() for part in loaded.parts if isinstance(part, Plan)}
        for part, context in self.engines.items():
            context.set_shapes(part.shapes({})[: len(part.graph.inputs)])
        self._prepared: dict[int, tuple[Action, list[int], Enqueue]] = {}
        """By the action's identity, with the addresses that it was last given."""

    def set_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        """They are always the bucket's."""

    def capturable(self, stream: int) -> bool:
        return all(context.capturable(stream) for context in self.engines.values())

    def _prepare(self, action: Action, locate: Locate) -> Enqueue:
        addresses, known = list(map(locate, memories(action))), self._prepared.get(id(action))
        if known and known[1] == addresses:
            return known[2]
        if isinstance(action, Launch):
            enqueue = self._loaded.load(action.kernel).prepared(action, locate)
        elif isinstance(action, Clear):
            enqueue = launching.clearing(locate(action.memory), action.size)
        else:
            enqueue = launching.on_library(action, locate)
        self._prepared[id(action)] = action, addresses, enqueue
        return enqueue

    def steps(
        self, inputs: Sequence[int], outputs: Sequence[int], scratch: tuple[int, int]
    ) -> list[tuple[Plan | Action, Enqueue]]:
        loaded, graph = self._loaded, self._loaded.graph
        own, sizes = (scratch[0] + loaded.own_start, scratch[1] - loaded.own_start), inputs[len(graph.inputs) :]
        places: dict[Hashable, int] = {tensor: scratch[0] + offset for tensor, offset in loaded.offsets.items()}
        places |= zip((*graph.outputs, *graph.inputs, Table.SIZES), (*outputs, *inputs), strict=False)
        places |= {item: tensor.data_ptr() for item, tensor in loaded.weights.items()}
        steps: list[tuple[Plan | Action, Enqueue]] = []
        for part in loaded.parts:
            if isinstance(part, Plan):
                reads, writes = ([places[tensor] for tensor in x] for x in (part.graph.inputs, part.graph.outputs))
                steps.append((part, partial(self.engines[part].launch, [*reads, *sizes], writes, own)))
            else:
                locate = (places | {memory: own[0] + offset for memory, offset in part.offsets.items()}).__getitem__
                steps += [(action, self._prepare(action, locate)) for action in loaded.actions[part]]
        return steps

    def launch(self, inputs: Sequence[int], outputs: Sequence[int], scratch: tuple[int, int], stream: int) -> None:
        for _, enqueue in self.steps(inputs, outputs, scratch):
            enqueue(stream)


@dataclass(eq=False)
class MixedPlan(Plan):
    loaded: LoadedParts

    @property
    def contexts(self) -> int:
        return sum(isinstance(part, Plan) for part in self.loaded.parts)

    def _new_context(self) -> Runnable:
        return PartsContext(self.loaded)
