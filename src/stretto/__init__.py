"""Stretto compiles PyTorch, ONNX and PaddlePaddle models to TensorRT engines."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from stretto.errors import StrettoError, StrettoWarning

if TYPE_CHECKING:
    from stretto.accelerator import accelerate, acceleration
    from stretto.api import compile  # noqa: A004
    from stretto.compiled import CompiledModule, load
    from stretto.frontends.paddle import from_paddle
    from stretto.verification import verify

__version__ = "0.1.0"
__all__ = [
    "CompiledModule",
    "StrettoError",
    "StrettoWarning",
    "accelerate",
    "acceleration",
    "compile",
    "from_paddle",
    "load",
    "verify",
]

# Imported on first use, so that the build process starts without PyTorch.
_HOMES = {
    "CompiledModule": "stretto.compiled",
    "accelerate": "stretto.accelerator",
    "acceleration": "stretto.accelerator",
    "compile": "stretto.api",
    "from_paddle": "stretto.frontends.paddle",
    "load": "stretto.compiled",
    "verify": "stretto.verification",
}

if sys.modules.get("torch"):  # So that `torch.load` takes results that were saved.
    importlib.import_module("stretto.program.outputs")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stretto' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
