"""Brings the source of a compiled model, in any form, to a module that takes the same calls."""

import itertools
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from stretto import compat
from stretto.compiled import CompiledModule
from stretto.errors import StrettoError
from stretto.frontends import paddle
from stretto.frontends.paddle.source import load as load_paddle
from stretto.frontends.torch.source import Source, prepare
from stretto.frontends.translation.blocks import Type
from stretto.program.ports import by_position, dims, input_ports
from stretto.program.signature import Signature


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function
        compat.spare_global_hooks(self)


def runnable(model: Any, signature: Signature) -> Source:
    if isinstance(model, CompiledModule):
        raise StrettoError("The source is a compiled model too. Pass the model that it was compiled from.")
    if paddle.is_paddle(model):
        module = _from_paddle(model)
    elif isinstance(model, str | os.PathLike | ExportedProgram):
        with warnings.catch_warnings(action="ignore"):  # They are about ranges, which `signature` has settled.
            module = prepare(model if isinstance(model, ExportedProgram) else Path(model), (), None, None, None).module
    elif callable(model):
        module = model if isinstance(model, torch.nn.Module) else _Function(model)
    else:
        raise StrettoError(f"The source is a {type(model).__name__}. Pass the model, its path, or a function.")
    weights = itertools.chain(module.parameters(), module.buffers())
    device = next((weight.device for weight in weights), torch.device("cpu"))
    return Source(module, signature, by_position(signature), device)


def traceable(model: Any, source: Source) -> Source:
    """A live Paddle layer gives the right results itself, but only its translation has ops to name."""
    if not paddle.is_paddle(model) or not isinstance(source.module, _Function):
        return source
    inputs = [(port.name, Type(port.dtype, tuple(dims(port.shape)))) for port in input_ports(source.signature)]
    return replace(source, module=load_paddle(model, inputs))


def _from_paddle(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    if isinstance(model, str | os.PathLike):
        return paddle.from_paddle(model)

    def run_in_paddle(*args: torch.Tensor, **kwargs: torch.Tensor) -> Any:
        import paddle as framework  # noqa: PLC0415 (it is installed, since the layer exists)

        given = [framework.to_tensor(x.numpy()) for x in (*args, *kwargs.values())]
        results = framework.utils.flatten(model(*given))
        return [torch.as_tensor(x.numpy()) for x in results]

    return _Function(run_in_paddle)
