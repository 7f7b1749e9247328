"""Takes a call apart, picks the variant for its sizes, and puts the results together."""

import threading
import warnings
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError, StrettoWarning
from stretto.ir import sizes
from stretto.runtime.engine import Engine
from stretto.runtime.executor import EngineCall, Executor, reference_engine
from stretto.runtime.program import EngineStep, Program
from stretto.runtime.store import Store

MAX_BINDINGS = 4096


class Runner(torch.nn.Module):
    def __init__(
        self,
        program: Program,
        *,
        device: torch.device | None = None,
        cuda_graphs: bool = True,
        store: Store | None = None,
    ) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            device = torch.device("cpu")
        elif device is None or device.type != "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
        self._program, self._device, self._cuda_graphs = program, device, cuda_graphs
        self._store = store
        self._warned = device.type == "cuda"
        self._bindings: dict[object, tuple[Executor, dict[str, int], object]] = {}
        # A call that updates buffers must not overlap another.
        self._turn = threading.Lock() if program.state else nullcontext()
        with torch.inference_mode(False), self._on_device():
            self._state = {name: value.to(device, copy=True) for name, value in program.state.items()}
            self._executors = [Executor(v, self._state, device, self._load) for v in program.variants]
        self.eval()

    def _on_device(self) -> Any:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _load(self, step: EngineStep) -> EngineCall:
        if self._device.type == "cuda":
            return Engine(step, self._program.tensorrt, self._device, self._cuda_graphs, self._store)
        return reference_engine(step)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._program.signature.flatten(args, kwargs)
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
        binding = self._bindings.get(tuple(key)) or self._bind(leaves, tuple(key))
        executor, point, sizes_key = binding
        if not self._warned:
            self._warned = True
            warnings.warn(
                "There is no usable GPU, so calls run on the slow reference evaluator, not on TensorRT.",
                StrettoWarning,
                stacklevel=4,
            )
        with self._turn, self._on_device():
            outputs = executor(leaves, point, sizes_key)
        if home is np.ndarray:
            outputs = [to_numpy(x) if isinstance(x, torch.Tensor) else x for x in outputs]
        elif home is not None and home != self._device:
            outputs = [x.to(home) if isinstance(x, torch.Tensor) else x for x in outputs]
        return executor.variant.tree.build(iter(outputs))

    def _bind(self, leaves: list[Any], key: object) -> tuple[Executor, dict[str, int], object]:
        point = self._program.signature.bind(leaves)
        for executor in self._executors:
            if sizes.evaluate(executor.variant.condition, point):
                if len(self._bindings) >= MAX_BINDINGS:
                    self._bindings.clear()
                binding = self._bindings[key] = executor, point, tuple(point.values())
                return binding
        reasons = (reason for condition, reason in self._program.refusals if sizes.evaluate(condition, point))
        needs = f"it was traced only where {self._executors[0].variant.condition}"
        at = ", ".join(f"{name}={value}" for name, value in point.items())
        raise StrettoError(f"The model cannot run at {at}: {next(reasons, needs)}. Use other sizes.")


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
