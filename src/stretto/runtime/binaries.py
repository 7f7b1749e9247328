"""Stretto's own kernels, compiled: in this process, in the cache, or still to be compiled by a build process."""

import json
from collections.abc import Iterable, Sequence
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version

import torch

from stretto.errors import StrettoError
from stretto.runtime.store import Store
from stretto.system import cores
from stretto.targets.kernels.compiling import compile_all
from stretto.targets.kernels.kernel import Binary, Kernel
from stretto.targets.kernels.launching import LoadedKernel
from stretto.targets.tensorrt.build.processes import Job

THREADS = 4
"""For each process. Triton holds the interpreter for about a quarter of its time."""

_compiled: dict[tuple[Kernel, int], Binary | str] = {}
_loaded: dict[tuple[Kernel, int], LoadedKernel] = {}


@cache
def triton_release() -> str:
    """Importing Triton would take a second. Nightly builds of PyTorch bring it under another name."""
    try:
        return version("triton")
    except PackageNotFoundError:
        return f"that of PyTorch {torch.__version__}"


class Binaries:
    def __init__(self, device: torch.device, store: Store | None) -> None:
        self._device, self._store, gpu = device.index, store, torch.cuda.get_device_properties(device)
        self.capability, self.processors = 10 * gpu.major + gpu.minor, gpu.multi_processor_count
        self._shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._lost: dict[Kernel, str] = {}
        """Why their build process failed. That may be no fault of theirs, so the next compile tries them again."""

    def _key(self, kernel: Kernel) -> str:
        return f"kernel; Triton {triton_release()}; sm_{self.capability}; {kernel}"

    def _known(self, kernel: Kernel) -> Binary | str | None:
        if (kernel, self.capability) not in _compiled and self._store and (kept := self._store.get(self._key(kernel))):
            head, _, cubin = kept.partition(b"\n")
            _compiled[kernel, self.capability] = Binary(cubin, *json.loads(head))
        return _compiled.get((kernel, self.capability), self._lost.get(kernel))

    def jobs(self, kernels: Iterable[Kernel]) -> list[tuple[list[Kernel], Job]]:
        """For those that are not compiled yet. Give each job's reply to `keep`."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if self._known(kernel) is None]
        missing.sort(key=lambda kernel: (kernel.name != "attention", kernel.name != "product"))  # The slowest first.
        count = min(len(missing), max(1, cores() // THREADS))
        job = partial(compile_all, capability=self.capability, threads=min(cores(), THREADS))
        return [(missing[first::count], partial(job, kernels=missing[first::count])) for first in range(count)]

    def keep(self, kernels: Sequence[Kernel], reply: Sequence[Binary | str] | StrettoError) -> None:
        if isinstance(reply, StrettoError):
            self._lost |= dict.fromkeys(kernels, str(reply))
            return
        for kernel, binary in zip(kernels, reply, strict=True):
            _compiled[kernel, self.capability] = binary
            if self._store and isinstance(binary, Binary):
                self._store.put(self._key(kernel), json.dumps(binary[1:]).encode() + b"\n" + binary.cubin)

    def load(self, kernel: Kernel) -> LoadedKernel:
        """It stays on the GPU for good, since a CUDA graph that the application has recorded may launch it."""
        if (key := (kernel, self._device)) not in _loaded:
            if not isinstance(binary := self._known(kernel), Binary):
                raise StrettoError(f"Triton cannot compile the {kernel.name} kernel: {binary}")
            if binary.shared_bytes > self._shared_bytes:
                raise StrettoError(f"the {kernel.name} kernel needs more shared memory than the GPU has")
            _loaded[key] = LoadedKernel(kernel, binary)
        return _loaded[key]
