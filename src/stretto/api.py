"""`stretto.compile`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stretto.archive.cache import CacheOption, open_cache
from stretto.compiled import CompiledModule
from stretto.compiler.options import Options, names_of
from stretto.compiler.pipeline import build_program, trace_model
from stretto.compiler.specialize import with_specialized
from stretto.compiler.weights import Recipe
from stretto.frontends import paddle
from stretto.frontends.shapes import Shapes
from stretto.frontends.torch.source import prepare


def compile(  # noqa: A001
    model: torch.nn.Module | torch.export.ExportedProgram | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Shapes | None = None,
    precision: str | None = None,
    fallback: bool = True,
    in_pytorch: Any = (),
    in_fp32: Any = (),
    cuda_graphs: bool = True,
    specialize: bool | Sequence[Mapping[str, int]] = True,
    cache: CacheOption = True,
) -> CompiledModule:
    """Compile a model to TensorRT engines. The model itself is not changed.

    Args:
        model: A module, an exported program, or the path of a `.pt2` file or of a Paddle model.
        args: Example positional arguments. With `shapes` they may be left out.
        kwargs: Example keyword arguments.
        dynamic_shapes: The sizes that vary, as `torch.export.export` takes them.
        shapes: The same in short, by input name or in order: `{"x": "batch=1..8,3,64..1024/32@640"}`.
        precision: None keeps the model's dtypes; "fp16" and "bf16" narrow float32 where that is safe.
        fallback: If False, raise rather than leave an op to PyTorch.
        in_pytorch: Ops, such as "aten.softmax", or submodules, such as "encoder.0", to leave to PyTorch.
        in_fp32: Ops or submodules that `precision` must not narrow.
        cuda_graphs: If False, launch every call afresh rather than replay a CUDA graph.
        specialize: Sizes to build static engines for, such as `[{"batch": 1, "length": 128}]`. Sizes that
            turn out hot get one too, unless this is False.
        cache: Where to keep engines and kernels for next time: True for the usual folder, False, or a folder.

    Raises:
        StrettoError: With the cause and what to do about it.
    """
    options = Options(precision, fallback, names_of(in_pytorch, model), names_of(in_fp32, model))
    store = open_cache(cache)
    source = (paddle.prepare if paddle.is_paddle(model) else prepare)(model, args, kwargs, dynamic_shapes, shapes)
    captured = with_specialized(trace_model(source), source.symbols, specialize)
    program = build_program(source.signature, captured, options, store)
    recipe = Recipe.of(source, captured, options)
    return CompiledModule(
        program,
        recipe=recipe,
        device=source.device,
        cuda_graphs=cuda_graphs,
        adapt=specialize is not False,
        store=store,
    )
