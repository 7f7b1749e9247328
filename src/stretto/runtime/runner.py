"""Takes a call apart, picks the variant for its sizes, and puts the results together."""

import threading
import warnings
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stretto import compat
from stretto.errors import StrettoError, StrettoWarning
from stretto.graph import sizes
from stretto.program.objects import with_effects
from stretto.program.steps import Program, Variant
from stretto.runtime.call_graph import MAX_SHORTCUTS, PATIENCE, CallGraph, fingerprint, recordable
from stretto.runtime.engine import Engine
from stretto.runtime.executor import EngineCall, Executor, reference_engine
from stretto.runtime.hot import HotSizes
from stretto.runtime.lane import Lane, Recurring
from stretto.runtime.store import Store
from stretto.targets.tensorrt.step import EngineStep

MAX_BINDINGS = 4096


@dataclass
class Binding:
    """How calls at one set of sizes are run."""

    executor: Executor
    point: dict[str, int]
    key: tuple[int, ...]
    recordable: bool


class Runner(torch.nn.Module):
    def __init__(
        self,
        program: Program,
        *,
        device: torch.device | None = None,
        cuda_graphs: bool = True,
        store: Store | None = None,
        adapt: bool = True,
    ) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            device = torch.device("cpu")
        elif device is None or device.type != "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._program, self._device, self._cuda_graphs, self._store = program, device, cuda_graphs, store
        self._warned = device.type == "cuda"
        self._bindings: dict[object, Binding] = {}
        self._turn = threading.RLock()
        self._lane = Lane(device) if device.type == "cuda" else None
        self._shortcuts = self._hot = None
        if self._lane:
            self._shortcuts = Recurring[tuple[CallGraph, Binding]](self._lane, MAX_SHORTCUTS, PATIENCE)
            self._hot = (
                HotSizes(program.tensorrt, device, store)
                if adapt and any(s.graph.dynamic for v in program.variants for s in v.engines())
                else None
            )
        with torch.inference_mode(False):
            self._state = {name: value.to(device, copy=True) for name, value in program.state.items()}
        self._executors = [self._executor(variant) for variant in program.variants]
        self.eval()

    def __del__(self) -> None:
        if lane := getattr(self, "_lane", None):
            with suppress(Exception):  # CUDA may be gone already, at exit.
                lane.drain()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._lane else nullcontext()

    def _executor(self, variant: Variant) -> Executor:
        with torch.inference_mode(False), self._on_device():
            return Executor(variant, self._state, self._device, self._load)

    def _load(self, step: EngineStep) -> EngineCall:
        if self._lane:
            return Engine(step, self._program.tensorrt, self._lane, self._cuda_graphs, self._store)
        return reference_engine(step)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._shortcuts is None or not self._cuda_graphs or torch.cuda.is_current_stream_capturing():
            return self._run(args, kwargs, None)
        key = fingerprint(args, kwargs)
        with self._turn:
            if found := self._shortcuts.get(key):
                shortcut, binding = found
                shortcut.graph.launch(shortcut.lane.join())
                results = shortcut.results()  # From here on the host's work overlaps the GPU's.
                self._count(binding)
                return results
        return self._run(args, kwargs, key)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], addresses: object) -> Any:
        leaves, key, home = _take_apart(self._program.signature.flatten(args, kwargs))
        if not self._warned:
            self._warned = True
            warnings.warn(
                "There is no usable GPU, so calls run on the slow reference evaluator, not on TensorRT.",
                StrettoWarning,
                stacklevel=5,
            )
        with self._turn, self._on_device():
            binding = self._bindings.get(key) or self._bind(leaves, key)
            if self._lane and not torch.cuda.is_current_stream_capturing():
                self._lane.join()
                self._count(binding)
            outputs = binding.executor(leaves, binding.point, binding.key)
            if addresses and binding.recordable and home == self._device:
                self._consider_shortcut(addresses, binding, leaves, outputs)
        if home is np.ndarray:
            outputs = [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in outputs]
        elif home is not None and home != self._device:
            outputs = [x.to(home) if isinstance(x, torch.Tensor) else x for x in outputs]
        tree = binding.executor.variant.tree
        result = tree.build(iter(outputs))
        if tree.kind == "effects":
            return with_effects(result, dict(zip(self._program.signature.positional, args, strict=False)) | kwargs)
        return result

    def _consider_shortcut(self, addresses: object, binding: Binding, leaves: list[Any], outputs: list[Any]) -> None:
        assert self._shortcuts and self._lane
        if not self._shortcuts.admits(addresses):
            return
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        # A graph would have to keep an input alive to return it, or a view of it.
        given = {compat.storage_id(x) for x in tensors}
        if any(x.device != self._device for x in tensors) or any(
            compat.storage_id(x) in given for x in outputs if isinstance(x, torch.Tensor) and x.layout is torch.strided
        ):
            binding.recordable = False
            return
        run = partial(binding.executor, leaves, binding.point, binding.key)
        try:
            self._shortcuts.items[addresses] = CallGraph(run, binding.executor.variant.tree, self._lane), binding
        except (RuntimeError, StrettoError):  # A step waits for the GPU, which no graph can hold.
            binding.recordable = False

    def _count(self, binding: Binding) -> None:
        """Start on an engine for these sizes if they are hot, and switch to it once it is ready."""
        if self._hot is None or self._shortcuts is None:
            return
        if self._hot.count(binding.key):
            self._hot.start(binding.key, binding.executor.variant, binding.point, self._executor)
        elif (ready := self._hot.ready.get(binding.key, binding.executor)) is not binding.executor:
            binding.executor = ready
            self._shortcuts.clear()

    def _bind(self, leaves: list[Any], key: object) -> Binding:
        point = self._program.signature.bind(leaves)
        for executor in self._executors:
            if sizes.evaluate(executor.variant.condition, point):
                if len(self._bindings) >= MAX_BINDINGS:
                    self._bindings.clear()
                binding = Binding(executor, point, tuple(point.values()), recordable(executor.variant))
                self._bindings[key] = binding
                return binding
        reasons = (reason for condition, reason in self._program.refusals if sizes.evaluate(condition, point))
        needs = f"it was traced only where {self._executors[-1].variant.condition}"
        at = ", ".join(f"{name}={value}" for name, value in point.items())
        raise StrettoError(f"The model cannot run at {at}: {next(reasons, needs)}. Use other sizes.")


def _take_apart(given: list[Any]) -> tuple[list[Any], tuple[Any, ...], Any]:
    """The leaves as plain tensors, a key for their types, and the device or kind to answer in."""
    leaves: list[Any] = []
    key: list[Any] = []
    home: Any = None
    for leaf in given:
        if isinstance(leaf, torch.Tensor):
            if home is None or leaf.is_cuda:
                home = leaf.device
            leaves.append(leaf.detach() if leaf.requires_grad else leaf)
        elif isinstance(leaf, np.ndarray):
            home = home or np.ndarray
            leaves.append(from_numpy(leaf))
        else:
            leaves.append(leaf)
            key.append((type(leaf), leaf if isinstance(leaf, Hashable) else id(leaf)))
            continue
        tensor = leaves[-1]
        key.append((tensor.shape, tensor.dtype, tensor.layout, tensor.is_meta))
    return leaves, tuple(key), home


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """The array's memory as a tensor, or a copy where PyTorch cannot share it."""
    if not array.flags.writeable or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(array)
    except TypeError as error:
        raise StrettoError(f"A NumPy input has dtype {array.dtype}. Convert it to a numeric type.") from error


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
