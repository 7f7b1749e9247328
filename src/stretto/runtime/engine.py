"""Runs one engine on a GPU: on the caller's stream, from a CUDA graph once a shape comes back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.sizes import Point, evaluate_shape
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.lane import Lane, Recurring
from stretto.runtime.store import Store, load_plan
from stretto.targets.tensorrt.execution import ALIGNMENT, Context
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.step import EngineStep

MAX_REPLAYS = 16
"""How many shapes keep a CUDA graph, with its context and buffers."""
MIN_RESHAPES = 1000
"""How many changes of shape a context takes at least before it is replaced."""
_BYTES_A_RESHAPE, _BYTES_A_CONTEXT = 500, 630_000
"""At each change of shape, TensorRT-RTX 1.4 takes about the first in host memory for each product, and frees it with
the context. The second it loses for good with each context."""


@dataclass(frozen=True)
class Replay:
    graph: CudaGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    context: Context
    """A graph holds the state of its context, so no other shape may use this one."""


class Engine:
    def __init__(self, step: EngineStep, tensorrt: str, lane: Lane, cuda_graphs: bool, store: Store | None) -> None:
        self._graph, self._lane = step.graph, lane
        # A graph would record which branch was taken, or how often a loop ran.
        self._steady = not step.outline.has_control_flow
        self._cuda_graphs = cuda_graphs and self._steady
        self._dynamic = step.graph.dynamic
        self._plan, first = load_plan(step, tensorrt, lane.index, store)
        self._general: Context | None = first
        self._scratch = torch.empty(max(self._plan.scratch_bytes, ALIGNMENT), dtype=torch.uint8, device=lane.device)
        self._last_key: object = None
        self._reshapes, self._contexts = 0, 1
        self._products = step.outline.products
        self._replays = Recurring[Replay](lane, MAX_REPLAYS, patience=int(self._dynamic))

    def __call__(self, inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
        """Run on inputs of any device and strides. `key` stands for their shapes."""
        replay = self._replays.get(key)
        if torch.cuda.is_current_stream_capturing():
            context = replay.context if replay else self._general_context(keep=not self._dynamic)
            if not self._steady or not context.capturable(compat.raw_stream(self._lane.index)):
                raise StrettoError("This engine waits for the GPU as it runs, so no CUDA graph can hold it.")
            self._lane.pinned.append((context, self._scratch))
            return self._launch(context, inputs, point)
        if replay is not None:
            for buffer, tensor in zip(replay.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            replay.graph.launch(compat.raw_stream(self._lane.index))
            return [output.clone() for output in replay.outputs]
        if self._cuda_graphs and self._replays.admits(key):
            return self._capture(inputs, point, key)
        if key != self._last_key:
            self._last_key = key
            self._count_reshape()
        return self._launch(self._general_context(keep=True), inputs, point)

    def _count_reshape(self) -> None:
        """Replace the context once it holds what replacing has lost so far, so that growth slows as a square root."""
        self._reshapes += 1
        held = self._reshapes * self._products * _BYTES_A_RESHAPE
        if self._plan.library.rtx and self._reshapes > MIN_RESHAPES and held > self._contexts * _BYTES_A_CONTEXT:
            self._lane.drain()
            self._general, self._reshapes, self._contexts = None, 0, self._contexts + 1

    def _general_context(self, keep: bool) -> Context:
        """The context for any shape. Unless kept, it is the caller's from now on."""
        context = self._general or Context(self._plan)
        self._general = context if keep else None
        return context

    def _capture(self, inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
        context = Context(self._plan) if self._dynamic else self._general_context(keep=True)
        with torch.inference_mode(False):  # The buffers are written in later calls, in any mode.
            buffers = [self._allocate(t, point).copy_(x) for t, x in zip(self._graph.inputs, inputs, strict=True)]
            outputs = self._launch(context, buffers, point)
        if context.capturable(compat.raw_stream(self._lane.index)):
            graph = CudaGraph(lambda: self._enqueue(context, buffers, outputs))
            self._replays.items[key] = Replay(graph, buffers, outputs, context)
        else:
            self._cuda_graphs = False
            self._lane.drain()
        return [output.clone() for output in outputs]

    def _allocate(self, tensor: Tensor, point: Point) -> torch.Tensor:
        shape = evaluate_shape(tensor.shape, point)
        return torch.empty(shape, dtype=getattr(torch, tensor.dtype), device=self._lane.device)

    def _launch(self, context: Context, inputs: Sequence[torch.Tensor], point: Point) -> list[torch.Tensor]:
        buffers = [
            x if self._readable(x, tensor) else self._allocate(tensor, point).copy_(x)
            for tensor, x in zip(self._graph.inputs, inputs, strict=True)
        ]
        outputs = [self._allocate(tensor, point) for tensor in self._graph.outputs]
        context.set_shapes([tuple(buffer.shape) for buffer in buffers])
        self._enqueue(context, buffers, outputs)
        return outputs

    def _readable(self, x: torch.Tensor, tensor: Tensor) -> bool:
        placed = x.device == self._lane.device and x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
        return placed and x.dtype == getattr(torch, tensor.dtype) and not x.is_neg()

    def _enqueue(self, context: Context, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        scratch = self._scratch.data_ptr()  # Also stands in for the null address of an empty tensor.
        reads, writes = ([x.data_ptr() or scratch for x in side] for side in (inputs, outputs))
        context.launch(reads, writes, (scratch, self._scratch.numel()), compat.raw_stream(self._lane.index))
