"""Runs one engine on a GPU: on the caller's stream, from a CUDA graph once a shape comes back."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stretto import compat
from stretto.ir.graph import Tensor
from stretto.ir.sizes import Point, evaluate_shape
from stretto.runtime.cuda_graph import CudaGraph
from stretto.runtime.program import EngineStep
from stretto.runtime.store import Store
from stretto.trt.execution import ALIGNMENT, Context, LoadedPlan

MAX_REPLAYS = 16
"""How many shapes keep a CUDA graph, with its context and buffers."""
MAX_COUNTED = 4096


@dataclass(frozen=True)
class Replay:
    graph: CudaGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    scratch: torch.Tensor
    context: Context
    """A graph holds the state of its context, so no other shape may use this one."""


class Engine:
    """Calls from several threads or streams take turns, since they share scratch memory."""

    def __init__(
        self, step: EngineStep, tensorrt: str, device: torch.device, cuda_graphs: bool, store: Store | None
    ) -> None:
        self._graph, self._device, self._cuda_graphs = step.graph, device, cuda_graphs
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(device)
        self._raw_stream = self._stream.cuda_stream
        self._scratch = self._bytes(ALIGNMENT)
        self._plan = LoadedPlan(step.plan, tensorrt)
        self._general: Context | None = None
        self._replays: OrderedDict[object, Replay] = OrderedDict()
        self._misses: OrderedDict[object, int] = OrderedDict()
        self._patience = 1 if step.graph.dynamic else 0

    def __del__(self) -> None:
        if hasattr(self, "_stream") and torch is not None and torch.cuda is not None:
            self._stream.synchronize()  # Contexts and buffers must outlive the work in flight.

    def __call__(self, inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
        """Run on inputs of any device and strides. `key` stands for their shapes."""
        stream = compat.raw_stream(self._device.index)
        with self._lock:
            if torch.cuda.is_current_stream_capturing():
                return self._launch(self._general_context(), inputs, point, stream)[1]
            if stream != self._raw_stream:
                current = torch.cuda.current_stream(self._device)
                current.wait_stream(self._stream)
                self._stream, self._raw_stream = current, stream
            replay = self._replays.get(key)
            if replay is None:
                return self._miss(inputs, point, key, stream)
            for buffer, tensor in zip(replay.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            replay.graph.launch(stream)
            self._replays.move_to_end(key)
            return [output.clone() for output in replay.outputs]

    def _miss(self, inputs: Sequence[torch.Tensor], point: Point, key: object, stream: int) -> list[torch.Tensor]:
        misses = self._misses[key] = self._misses.pop(key, 0) + 1
        if len(self._misses) > MAX_COUNTED:
            self._misses.popitem(last=False)
        if not self._cuda_graphs or misses <= self._patience:
            return self._launch(self._general_context(), inputs, point, stream)[1]
        if len(self._replays) == MAX_REPLAYS:
            self._stream.synchronize()
            self._replays.popitem(last=False)
            # More shapes are in use than fit: wait longer each time, or capturing never ends.
            self._patience *= 2
        del self._misses[key]
        return self._capture(inputs, point, key, stream)

    def _capture(self, inputs: Sequence[torch.Tensor], point: Point, key: object, stream: int) -> list[torch.Tensor]:
        context = Context(self._plan, specialize=True)
        with torch.inference_mode(False):  # The buffers are written in later calls, in any mode.
            copies = [self._allocate(t, point).copy_(x) for t, x in zip(self._graph.inputs, inputs, strict=True)]
            buffers, outputs = self._launch(context, copies, point, stream)
        if context.capturable(stream):
            graph = CudaGraph(lambda capturing: self._enqueue(context, buffers, outputs, capturing))
            self._replays[key] = Replay(graph, buffers, outputs, self._scratch, context)
        else:
            self._cuda_graphs, self._general = False, self._general or context
            self._stream.synchronize()
        return [output.clone() for output in outputs]

    def _general_context(self) -> Context:
        self._general = self._general or Context(self._plan, specialize=False)
        return self._general

    def _bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device)

    def _allocate(self, tensor: Tensor, point: Point) -> torch.Tensor:
        return torch.empty(evaluate_shape(tensor.shape, point), dtype=getattr(torch, tensor.dtype), device=self._device)

    def _launch(
        self, context: Context, inputs: Sequence[torch.Tensor], point: Point, stream: int
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Run without a graph. Returns the inputs as the engine read them, and the outputs."""
        buffers = [
            x if self._readable(x, tensor) else self._allocate(tensor, point).copy_(x)
            for tensor, x in zip(self._graph.inputs, inputs, strict=True)
        ]
        outputs = [self._allocate(tensor, point) for tensor in self._graph.outputs]
        needed = context.set_shapes([tuple(buffer.shape) for buffer in buffers])
        if needed > self._scratch.numel():
            self._scratch.record_stream(self._stream)
            self._scratch = self._bytes(max(needed, self._scratch.numel() * 3 // 2))
        self._enqueue(context, buffers, outputs, stream)
        return buffers, outputs

    def _readable(self, x: torch.Tensor, tensor: Tensor) -> bool:
        placed = x.device == self._device and x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
        return placed and x.dtype == getattr(torch, tensor.dtype) and not x.is_neg()

    def _enqueue(self, context: Context, inputs: list[torch.Tensor], outputs: list[torch.Tensor], stream: int) -> None:
        scratch = self._scratch.data_ptr()  # Also stands in for the null address of an empty tensor.
        reads, writes = ([x.data_ptr() or scratch for x in side] for side in (inputs, outputs))
        context.launch(reads, writes, (scratch, self._scratch.numel()), stream)
