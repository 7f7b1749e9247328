"""Brings every way of giving an ONNX model and its inputs to the form that PyTorch models take."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError, StrettoWarning
from stretto.frontends.onnx import files, ranges
from stretto.frontends.onnx.known import from_tensor, is_few
from stretto.frontends.onnx.module import OnnxModule, Promises
from stretto.frontends.onnx.program import Program, read_program
from stretto.frontends.torch.source import Source
from stretto.frontends.translation.module import by_name
from stretto.frontends.translation.source import source_of
from stretto.frontends.translation.values import Known
from stretto.runtime.arguments import from_numpy


def _program(model: Any) -> Program:
    if isinstance(model, OnnxModule):
        return model.program
    if not isinstance(model, str | os.PathLike):
        return read_program(model, None)
    path = Path(model).expanduser()
    try:
        return read_program(files.open_model(path), path)
    except OSError as error:
        raise StrettoError(f"The model cannot be read ({error}). Check its path and permissions.") from error


def load(model: Any) -> OnnxModule:
    return model if isinstance(model, OnnxModule) else OnnxModule(_program(model))


def prepare(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, shapes: Any) -> Source:
    program = _program(model)
    if isinstance(args, Mapping) and not kwargs:  # As ONNX Runtime is fed.
        args, kwargs = (), args
    args = args if isinstance(args, tuple | list) else () if args is None else (args,)
    given = by_name(list(program.inputs), args, kwargs or {}) if args or kwargs else {}
    examples = {name: _example(name, value) for name, value in given.items()}
    limits: dict[str, list[int]] = {}
    if shapes is not None or not examples:
        shapes, limits = ranges.complete(program, shapes, {name: x.shape for name, x in examples.items()})
    module = OnnxModule(program, Promises(_fixed(program, examples), limits))
    return source_of(module, (), examples, dynamic_shapes, shapes)


def _example(name: str, value: Any) -> torch.Tensor:
    value = from_numpy(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value
    if not isinstance(value, torch.Tensor):
        raise StrettoError(f"Input '{name}' is a {type(value).__name__}. Pass a tensor or a NumPy array.")
    return value


def _fixed(program: Program, examples: Mapping[str, torch.Tensor]) -> dict[str, Known]:
    """An engine's ranks and axes are fixed, so the inputs that decide them are too."""
    fixed = {}
    for operand, names in program.deciding_inputs().items() if examples else ():
        for name in names if all(is_few(examples[name].shape) for name in names) else ():
            if name not in fixed:
                fixed[name] = from_tensor(examples[name])
                warnings.warn(
                    f"Input '{name}' decides {operand}, so it is fixed at its example, {examples[name].tolist()}. "
                    "A call with other values will be refused.",
                    StrettoWarning,
                    stacklevel=5,
                )
    return fixed
