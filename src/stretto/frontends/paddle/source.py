"""Brings every way of giving a Paddle model and its inputs to the form that PyTorch models take."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError
from stretto.frontends import shapes as short_form
from stretto.frontends.paddle import files
from stretto.frontends.paddle.module import PaddleModule, by_name, check_input
from stretto.frontends.paddle.program import Type, read_program
from stretto.frontends.paddle.weights import read_weights
from stretto.frontends.torch import source as from_torch
from stretto.frontends.torch.source import Source
from stretto.program.signature import Input


def load(model: Any, inputs: Sequence[tuple[str, Type]] | None = None) -> PaddleModule:
    """`inputs` is for a live layer, which declares none."""
    try:
        with TemporaryDirectory(prefix="stretto-") as scratch:
            if isinstance(model, str | os.PathLike):
                path = files.find_program(Path(model).expanduser())
            else:
                path = files.save_layer(model, inputs, Path(scratch))
            program = read_program(files.upgrade(path, Path(scratch)) if path.suffix.lower() == ".pdmodel" else path)
            weights = read_weights(files.weights_of(path), program.weights)
    except OSError as error:
        raise StrettoError(f"The model cannot be read ({error}). Check its path and permissions.") from error
    return PaddleModule(program, weights)


def prepare(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, shapes: Any) -> Source:
    args = tuple(map(_example, args if isinstance(args, tuple | list) else () if args is None else (args,)))
    kwargs = {name: _example(value) for name, value in (kwargs or {}).items()}
    if not isinstance(model, str | os.PathLike | PaddleModule):
        model = load(model, _layer_inputs(model, args, kwargs, dynamic_shapes, shapes))
    module = model if isinstance(model, PaddleModule) else load(model)
    names = list(module.inputs)
    shapes = None if shapes is None else short_form.by_name(shapes, names)
    if args or kwargs:
        source = from_torch.prepare(module, (), by_name(names, args, kwargs), dynamic_shapes, shapes)
    else:
        complete = {name: _full_shape(name, declared, shapes or {}) for name, declared in module.inputs.items()}
        source = from_torch.prepare(module, (), None, None, complete)
    if len(source.signature.inputs) != len(names) or any(spec.dtype is None for spec in source.signature.inputs):
        raise StrettoError(f"The model's inputs are {names}. Give one tensor or NumPy array for each.")
    for spec, (name, declared) in zip(source.signature.inputs, module.inputs.items(), strict=True):
        given = _type(spec)
        check_input(name, declared, given.dtype, given.shape)
    return replace(source, signature=replace(source.signature, positional=tuple(names)))


def _example(value: Any) -> Any:
    return np.asarray(value.numpy()) if type(value).__module__.partition(".")[0] == "paddle" else value


def _type(spec: Input) -> Type:
    if spec.dtype is None:
        raise StrettoError(f"Input '{spec.name}' is not a tensor. A Paddle model takes only tensors.")
    return Type(spec.dtype, tuple(size if isinstance(size, int) else -1 for size in spec.shape))


def _full_shape(name: str, declared: Type, shapes: Mapping[str, Any]) -> Any:
    """An input's entry in `shapes`, with what the file says of it filled in."""
    if name not in shapes and -1 in declared.shape:
        example = ",".join("MIN..MAX" if size < 0 else str(size) for size in declared.shape)
        raise StrettoError(
            f"Input '{name}' is {declared}, and its dynamic sizes (-1) have no range. "
            f"Give them as in shapes={{{name!r}: {example!r}}}, or give example inputs."
        )
    text = shapes.get(name, declared.shape)
    text = ",".join(map(str, text)) if isinstance(text, tuple | list) else text
    return f"{text}:{str(declared.dtype).removeprefix('torch.')}" if isinstance(text, str) and ":" not in text else text


def _layer_inputs(layer: Any, *call: Any) -> list[tuple[str, Type]] | None:
    """What to save a live layer for: the inputs that a PyTorch module with its `forward` would get."""
    if not any(call):
        return None

    def forward(*args: Any, **kwargs: Any) -> None: ...

    forward.__signature__ = inspect.signature(layer.forward)  # type: ignore[attr-defined]
    stand_in = torch.nn.Module().eval()
    stand_in.forward = forward
    signature = from_torch.prepare(stand_in, *call).signature
    types = {spec.name: _type(spec) for spec in signature.inputs}
    leading = signature.positional[: len(types)]
    if set(leading) != set(types):
        raise StrettoError(
            f"The inputs {list(types)} are not the first arguments of the layer's `forward`, {list(leading)}. "
            "Wrap it in a layer that takes just these tensors."
        )
    return [(name, types[name]) for name in leading]
