"""Loads a plan onto the current GPU and launches it, given bare addresses."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from stretto.errors import StrettoError
from stretto.targets.tensorrt.build.network import input_name, output_name
from stretto.targets.tensorrt.library import Library, load
from stretto.weights import Blob

ALIGNMENT = 512
"""What TensorRT asks of scratch memory. Tensors need half of it."""


@cache
def _runtime(module: str) -> Any:
    library = load(module)
    return library.api.Runtime(library.logger)


def _refusal(library: Library, what: str) -> StrettoError:
    advice = " On a GPU that TensorRT-RTX does not list, such as Hopper, run `pip install 'stretto[classic]'`."
    cause = library.errors.take() or "no reason given"
    return StrettoError(f"{library.name} cannot {what} on this GPU: {cause}.{advice * library.rtx}")


def _is_capturing(stream: int) -> bool:
    from cuda.bindings import driver  # noqa: PLC0415 (a plain build needs none)

    return bool(driver.cuStreamIsCapturing(stream)[1])


class LoadedPlan:
    def __init__(self, plan: Blob, module: str, kernels: Sequence[Blob] = ()) -> None:
        """`kernels` are what `kernel_bytes` gave before, for this plan or for parts of its graph."""
        self.library = load(module)
        self.library.errors.take()
        self.engine = _runtime(module).deserialize_cuda_engine(plan)
        if self.engine is None:
            raise _refusal(self.library, "load the engine")
        self.scratch_bytes = int(self.engine.device_memory_size_v2)
        self.kernels = self.library.new_kernel_cache(self.engine)
        self.refused_kernels = False
        """As after a change of driver. What is compiled in their place should be kept instead."""
        self.add_kernels(kernels)

    def add_kernels(self, kernels: Sequence[Blob]) -> None:
        taken = [self.kernels.deserialize(known) for known in kernels if self.kernels is not None]
        self.refused_kernels |= False in taken
        self.library.errors.take()  # Kernels that do not fit are only compiled again.

    def kernel_bytes(self) -> bytes:
        """All the kernels that it was given, or has compiled on the GPU so far."""
        return bytes(self.kernels.serialize()) if self.kernels is not None else b""


class Context:
    """One set of shapes and addresses for a plan. Not for two threads at once."""

    def __init__(self, plan: LoadedPlan) -> None:
        self._library = plan.library
        self._context, self._config = plan.library.new_context(plan.engine, plan.kernels)
        self._plan = plan  # It must outlive the context.
        self._shapes: Sequence[Sequence[int]] | None = None
        self._has_run = False
        """With those shapes."""
        if self._context is None:
            raise _refusal(self._library, "prepare the engine")

    def _check(self, succeeded: bool, what: str) -> None:
        if (logged := self._library.errors.take()) or not succeeded:
            raise StrettoError(f"{self._library.name} failed to {what}: {logged or 'no reason given'}")

    def set_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        self._shapes, self._has_run = shapes, self._has_run and shapes == self._shapes
        for index, shape in enumerate(shapes):
            self._check(self._context.set_input_shape(input_name(index), shape), f"take shape {shape}")

    def bind(self, first: int, addresses: Sequence[int], owner: object) -> None:
        """Set the inputs from `first` on for good. `owner` keeps their memory alive."""
        self._owner = owner
        for index, address in enumerate(addresses, first):
            self._context.set_tensor_address(input_name(index), address)

    def profile_with(self, profiler: Any) -> None:
        self._context.profiler = profiler

    def capturable(self, stream: int) -> bool:
        return self._library.capturable(self._context, stream)

    def launch(self, inputs: Sequence[int], outputs: Sequence[int], scratch: tuple[int, int], stream: int) -> None:
        """Enqueue a run. Addresses are aligned and not null; `scratch` is an address and a size."""
        # Classic TensorRT finishes a change of shape in the next run, with calls that would spoil a capture.
        if not self._library.rtx and not self._has_run and _is_capturing(stream):
            raise StrettoError("Call the model once at these sizes just before you capture it in a CUDA graph.")
        self._has_run = True
        self._context.set_device_memory(*scratch)
        for name, addresses in ((input_name, inputs), (output_name, outputs)):
            for index, address in enumerate(addresses):
                self._context.set_tensor_address(name(index), address)
        self._check(self._context.execute_async_v3(stream), "run the engine")
