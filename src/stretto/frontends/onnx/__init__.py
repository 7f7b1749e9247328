"""ONNX models, read with the `onnx` package and translated to torch calls."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from stretto.errors import StrettoError, summarize
from stretto.frontends.torch.source import Source
from stretto.frontends.translation.module import TranslatedModule

__all__ = ["is_onnx", "load", "names_in_shapes", "prepare"]


def is_onnx(model: Any) -> bool:
    """Whether `model` is meant as an ONNX model: a path to one, a `ModelProto`, or one already translated."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model).lower().endswith(".onnx")
    kind = type(model)
    return kind.__module__.startswith(f"{__name__}.") or (kind.__name__ == "ModelProto" and hasattr(model, "graph"))


def _source() -> Any:
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise StrettoError(
            f"ONNX models are read with the onnx package ({summarize(error)}). Run `pip install 'stretto[onnx]'`."
        ) from error
    return importlib.import_module(f"{__name__}.source")


def load(model: Any) -> TranslatedModule:
    module: TranslatedModule = _source().load(model)
    return module


def names_in_shapes(model: Any) -> list[str]:
    """What may have an entry in `shapes`: the inputs in order, the file's names for sizes, and the outputs."""
    return list(_source().load(model).program.names)


def prepare(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, shapes: Any) -> Source:
    source: Source = _source().prepare(model, args, kwargs, dynamic_shapes, shapes)
    return source
