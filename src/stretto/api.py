"""`stretto.compile`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from stretto.compiler.options import Options
from stretto.compiler.pipeline import compile_program
from stretto.frontends.shapes import Shapes
from stretto.frontends.torch.source import prepare
from stretto.runtime.module import CompiledModule


def compile(  # noqa: A001
    model: torch.nn.Module | torch.export.ExportedProgram | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Shapes | None = None,
    precision: str | None = None,
    fallback: bool = True,
    cuda_graphs: bool = True,
) -> CompiledModule:
    """Compile a model to TensorRT engines. The model itself is not changed.

    Args:
        model: A module, an exported program, or the path of a `.pt2` file.
        args: Example positional arguments. With `shapes` they may be left out.
        kwargs: Example keyword arguments.
        dynamic_shapes: The sizes that vary, as `torch.export.export` takes them.
        shapes: The same in short, by input name or in order: `{"x": "batch=1..8,3,64..1024/32@640"}`.
        precision: None keeps the model's dtypes; "fp16" and "bf16" narrow float32 where that is safe.
        fallback: If False, raise rather than leave an op to PyTorch.
        cuda_graphs: If False, launch every call afresh rather than replay a CUDA graph.

    Raises:
        StrettoError: With the cause and what to do about it.
    """
    options = Options(precision, fallback)
    source = prepare(model, args, kwargs, dynamic_shapes, shapes)
    return CompiledModule(compile_program(source, options), device=source.device, cuda_graphs=cuda_graphs)
