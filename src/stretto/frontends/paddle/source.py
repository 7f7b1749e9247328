"""Brings every way of giving a Paddle model and its inputs to the form that PyTorch models take."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.frontends.paddle import files
from stretto.frontends.paddle.legacy import modernized
from stretto.frontends.paddle.module import PaddleModule
from stretto.frontends.paddle.program import read_program
from stretto.frontends.paddle.ranges import published_shapes
from stretto.frontends.paddle.weights import read_weights
from stretto.frontends.torch import source as from_torch
from stretto.frontends.torch.source import Source
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.source import source_of, type_of
from stretto.program.paddle_tensors import from_paddle_tensors
from stretto.program.signature import Input


def load(model: Any, inputs: Sequence[tuple[str, Type]] | None = None) -> PaddleModule:
    """`inputs` is for a live layer, which declares none."""
    try:
        with TemporaryDirectory(prefix="stretto-") as scratch:
            if isinstance(model, str | os.PathLike):
                path = files.find_program(Path(model).expanduser())
            else:
                path = files.save_layer(model, inputs, Path(scratch))
            is_legacy = path.suffix.lower() == ".pdmodel"
            program = modernized(read_program(files.upgrade(path, Path(scratch)))) if is_legacy else read_program(path)
            weights, config = read_weights(files.weights_of(path), program.weights), files.config_of(path)
    except OSError as error:
        raise StrettoError(f"The model cannot be read ({error}). Check its path and permissions.") from error
    return PaddleModule(program, weights, config)


def prepare(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, shapes: Any) -> Source:
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    args, kwargs = from_paddle_tensors((args, dict(kwargs or {})))
    if not isinstance(model, str | os.PathLike | PaddleModule):
        model = load(model, _layer_inputs(model, args, kwargs, dynamic_shapes, shapes))
    module = model if isinstance(model, PaddleModule) else load(model)
    if module.config and shapes is None and not args and not kwargs:
        shapes = published_shapes(module, module.config)
    return source_of(module, args, kwargs or {}, dynamic_shapes, shapes)


def _type(spec: Input) -> Type:
    if spec.dtype is None:
        raise StrettoError(f"Input '{spec.name}' is not a tensor. A Paddle model takes only tensors.")
    return type_of(spec)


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
