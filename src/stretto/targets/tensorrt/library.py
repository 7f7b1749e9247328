"""Finds TensorRT, and holds every difference between its flavours and releases."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stretto.errors import StrettoError, StrettoWarning, summarize
from stretto.targets.tensorrt.layers import Conv, EightBits, MatMul
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Layer

RTX, CLASSIC = "tensorrt_rtx", "tensorrt"
_DTYPES = {DType.FLOAT32: "FLOAT", DType.FLOAT16: "HALF", DType.BFLOAT16: "BF16"}
OLDEST = {RTX: (1, 4), CLASSIC: (10, 13)}
TURING = (7, 5)
_FLAVOURS = {"rtx": RTX, "classic": CLASSIC}
_SKIPPED_TACTIC = re.compile("Skipping tactic|OutOfMemory|out of memory")
"""Classic TensorRT logs these as errors when it cannot time one kernel, and goes on with the others."""


def installed(module: str) -> bool:
    spec = importlib.util.find_spec(module) if module in OLDEST else None
    return spec is not None and spec.origin is not None  # Type stubs, or any folder of that name, have no origin.


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def too_old(module: str, version: str) -> bool:
    return _release(version) < OLDEST[module]


def upgrade_advice(module: str) -> str:
    return f"Run `pip install '{module.replace('_', '-')}>={'.'.join(map(str, OLDEST[module]))}'`."


def _known_too_old(module: str) -> bool:
    """Judged without importing it, so that the two flavours never share a process."""
    for package in (module, f"{module}_cu13", f"{module}_cu12"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return too_old(module, importlib.metadata.version(package))
    return False


def choose(gpu: bool) -> str:
    """The module to use."""
    first, *others = candidates(gpu)
    return first if not others or _loads(first) else others[0]


@cache
def _loads(module: str) -> bool:
    try:
        load(module)
    except StrettoError as error:
        message = f"Using TensorRT-RTX, since classic {error} Set STRETTO_TENSORRT=rtx to leave it untried."
        warnings.warn(message, StrettoWarning, stacklevel=1)
        return False
    return True


def candidates(gpu: bool) -> list[str]:
    """Best first, with nothing imported. Classic TensorRT comes first, but cannot even build without a GPU."""
    asked = os.environ.get("STRETTO_TENSORRT", "").strip().lower()
    if asked and asked not in _FLAVOURS:
        raise StrettoError(f"STRETTO_TENSORRT is {asked!r}. Set it to 'rtx' or 'classic', or leave it unset.")
    if asked and not installed(_FLAVOURS[asked]):
        raise StrettoError(
            f"STRETTO_TENSORRT asks for {asked}, which is not installed. {upgrade_advice(_FLAVOURS[asked])}"
        )
    present = [_FLAVOURS[asked]] if asked else list(filter(installed, (CLASSIC, RTX)))
    if found := [name for name in present if gpu or name == RTX]:
        return found[1:] if len(found) > 1 and _known_too_old(CLASSIC) else found
    if present:
        raise StrettoError(
            "Classic TensorRT needs a GPU, and PyTorch finds no usable one. "
            "Run `stretto doctor` to see why, or `pip install tensorrt-rtx` to build without one"
            + (", and unset STRETTO_TENSORRT." if asked else ".")
        )
    raise StrettoError(
        "TensorRT is not installed. Run `pip install tensorrt-rtx`, which needs no GPU to build, "
        "or `pip install 'stretto[classic]'` for a data-centre GPU such as Hopper."
    )


class Errors(threading.local):
    """The errors that TensorRT has logged on this thread."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def take(self) -> str | None:
        """The first one since the last call. Later ones only follow from it."""
        messages, self.messages = self.messages, []
        return messages[0] if messages else None


@dataclass(frozen=True)
class Library:
    api: Any
    logger: Any
    errors: Errors
    rtx: bool
    _timings: list[Any] = field(default_factory=list, compare=False)
    """Classic TensorRT's timing cache, once there is one. With it, a process times each kernel only once."""

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.api.__version__}"

    def dtype(self, dtype: DType) -> Any:
        return getattr(self.api.DataType, _DTYPES.get(dtype, dtype.name))

    def member(self, enum: str, name: str) -> Any:
        return getattr(getattr(self.api, enum), name.upper())

    def new_network(self, builder: Any) -> Any:
        """Classic 10 needs the flag. Classic 11 and TensorRT-RTX ignore it, and its number varies."""
        return builder.create_network(1 << int(self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def new_config(self, builder: Any, quantized: bool = False) -> Any:
        # NVIDIA asks for REQUIRE_USER_ALLOCATION before a capture, but that can crash (`USER_ALLOCATION`).
        # Without it, `capturable` still says when a capture is safe.
        config = builder.create_builder_config()
        if self.rtx and quantized and capability():  # The default targets may not build (`EIGHT_BIT_TARGETS`).
            self.target(config, "current")
        elif self.rtx and capability() == TURING:  # They begin at Ampere.
            self.target(config, "sm75")
        elif not self.rtx:  # It times kernels on the GPU, and by default may take all its memory for that.
            pool = self.api.MemoryPoolType.WORKSPACE
            config.set_memory_pool_limit(pool, config.get_memory_pool_limit(pool) // 2)
            self._timings[:] = self._timings or [config.create_timing_cache(b"")]
            config.set_timing_cache(self._timings[0], False)
        return config

    def build_error(self, built: bool) -> str | None:
        """The error that the build which has just ended logged, if it counts."""
        serious = [text for text in self.errors.messages if self.rtx or not _SKIPPED_TACTIC.search(text)]
        first = self.errors.take()
        return serious[0] if serious else None if built else first

    def cannot_run(self, layer: Layer, gpu: tuple[int, ...] | None) -> str | None:
        """What the support matrix rules out on a GPU of that compute capability. It may build, and give zeros."""
        if gpu != TURING:
            return None
        if any(tensor.dtype == DType.BFLOAT16 for tensor in (*layer.inputs, *layer.outputs)):
            return "a Turing GPU has no bfloat16; use fp16"
        if self.rtx and isinstance(layer.op, MatMul) and layer.outputs[0].dtype == DType.FLOAT32:
            return "on a Turing GPU, TensorRT-RTX has no float32 matrix product; use fp16 or classic TensorRT"
        if self.rtx and isinstance(layer.op, Conv) and layer.outputs[0].rank == 5:
            return "on a Turing GPU, TensorRT-RTX has no 3-D convolution; use classic TensorRT"
        reasons = (self.cannot_run(inner, gpu) for body in layer.bodies().values() for inner in body.layers)
        return next(filter(None, reasons), None)

    def target(self, config: Any, gpu: str) -> None:
        config.num_compute_capabilities = 1
        config.set_compute_capability(self.member("ComputeCapability", gpu), 0)

    def obstacle_to(self, kind: EightBits, gpu: tuple[int, ...] | None) -> str | None:
        """Why products cannot run in 8 bits on a GPU of that compute capability, or be built without one."""
        if gpu is None and self.rtx and _release(self.api.__version__) < (1, 7):
            return f"{self.name} builds {kind} only on a GPU. Compile on one, or run `pip install -U tensorrt-rtx`."
        if gpu is not None and kind == "fp8" and gpu < (8, 9):
            return f"FP8 needs compute capability 8.9, and this GPU has {gpu[0]}.{gpu[1]}. Use int8 or fp16."
        return None

    def new_kernel_cache(self, engine: Any) -> Any:
        """Where TensorRT-RTX keeps the kernels that it compiles on the GPU."""
        return engine.create_runtime_config().create_runtime_cache() if self.rtx else None

    def new_context(self, engine: Any, kernels: Any) -> tuple[Any, Any]:
        """A context whose scratch memory is the caller's, and what must live as long as it."""
        user_managed = self.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.rtx:
            return engine.create_execution_context(user_managed), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        config.set_runtime_cache(kernels)
        # Specialised kernels are not safe with a cache (`STALE_SPECIALIZATION`). Static engines do their job instead.
        strategy = self.member("DynamicShapesKernelSpecializationStrategy", "none")
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return engine.create_execution_context(config), config

    def capturable(self, context: Any, stream: int) -> bool:
        return not self.rtx or bool(context.is_stream_capturable(stream))


@cache
def capability() -> tuple[int, ...] | None:
    """The compute capability of the first visible GPU, which in a build process is the one that it builds for."""
    from cuda.bindings import driver  # noqa: PLC0415 (only a build needs it)

    with suppress(RuntimeError):  # There is no driver.
        if not driver.cuInit(0)[0]:
            names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
            device = driver.cuDeviceGet(0)[1]
            return tuple(
                driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, name), device)[1] for name in names
            )
    return None


@cache
def load(module: str) -> Library:
    package = module.replace("_", "-")
    try:
        api = importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        raise StrettoError(
            f"TensorRT does not load ({summarize(error)}). Run `pip install --force-reinstall {package}`."
        ) from error
    if too_old(module, api.__version__):
        raise StrettoError(f"{package} {api.__version__} is too old. {upgrade_advice(module)}")
    errors = Errors()

    class Logger(api.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                errors.messages.append(message)

    return Library(api, Logger(), errors, module == RTX)
