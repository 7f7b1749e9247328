"""Finds TensorRT, and holds every difference between its flavours and releases."""

import importlib
import importlib.util
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from stretto.errors import StrettoError, summarize
from stretto.ir.dtypes import DType

RTX, CLASSIC = "tensorrt_rtx", "tensorrt"
_DTYPES = {DType.FLOAT32: "FLOAT", DType.FLOAT16: "HALF", DType.BFLOAT16: "BF16"}


def installed(module: str) -> bool:
    return module in (RTX, CLASSIC) and importlib.util.find_spec(module) is not None


def choose(gpu: bool) -> str:
    """The module to use. Classic TensorRT comes first, but cannot even build without a GPU."""
    for name in (CLASSIC, RTX) if gpu else (RTX,):
        if installed(name):
            return name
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

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.api.__version__}"

    def dtype(self, dtype: DType) -> Any:
        return getattr(self.api.DataType, _DTYPES.get(dtype, dtype.name))

    def member(self, enum: str, name: str) -> Any:
        return getattr(getattr(self.api, enum), name.upper())

    def new_network(self, builder: Any) -> Any:
        return builder.create_network(1 << int(self.api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def new_config(self, builder: Any) -> Any:
        config = builder.create_builder_config()
        if self.rtx:  # Capturing a CUDA graph ourselves needs this.
            config.set_flag(self.api.BuilderFlag.REQUIRE_USER_ALLOCATION)
        return config

    def new_kernel_cache(self, engine: Any) -> Any:
        """Where TensorRT-RTX keeps the kernels that it compiles on the GPU."""
        return engine.create_runtime_config().create_runtime_cache() if self.rtx else None

    def new_context(self, engine: Any, kernels: Any, specialize: bool) -> tuple[Any, Any]:
        """A context whose scratch memory is the caller's, and what must live as long as it."""
        user_managed = self.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.rtx:
            return engine.create_execution_context(user_managed), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        config.set_runtime_cache(kernels)
        strategy = self.member("DynamicShapesKernelSpecializationStrategy", "eager" if specialize else "none")
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return engine.create_execution_context(config), config

    def capturable(self, context: Any, stream: int) -> bool:
        return not self.rtx or bool(context.is_stream_capturable(stream))


@cache
def load(module: str) -> Library:
    try:
        api = importlib.import_module(module)
    except (ImportError, OSError) as error:
        package = module.replace("_", "-")
        raise StrettoError(
            f"TensorRT does not load ({summarize(error)}). Run `pip install --force-reinstall {package}`."
        ) from error
    errors = Errors()

    class Logger(api.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                errors.messages.append(message)

    return Library(api, Logger(), errors, module == RTX)
