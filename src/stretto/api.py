"""`stretto.compile`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from stretto.archive.cache import CacheOption, open_cache
from stretto.compiled import CompiledModule
from stretto.compiler import tuning
from stretto.compiler.head_start import head_start
from stretto.compiler.options import Options, names_of, precision_of
from stretto.compiler.pipeline import Compiler, building_for, trace_model, trace_sparing
from stretto.compiler.recipe import Recipe
from stretto.compiler.specialize import check_buckets, listed_points
from stretto.errors import StrettoError
from stretto.frontends import onnx, paddle
from stretto.frontends.shapes import Shapes
from stretto.frontends.torch.capture import Capture
from stretto.frontends.torch.check import checked
from stretto.frontends.torch.source import Source, prepare
from stretto.frontends.torch.ties import tied
from stretto.runtime.calls import read_calls
from stretto.runtime.store import gpu_capability
from stretto.targets.tensorrt import library


def _checked(source: Source, captured: Capture) -> tuple[Source, Capture]:
    try:
        return checked(source, captured), captured
    except StrettoError:
        if source.conversions:  # The model may tell that `len(x)` is no plain int. With few paths, it can have one.
            with suppress(StrettoError):
                captured = trace_model(source := replace(source, conversions=None))
                return checked(source, captured), captured
        raise


def _check_early(options: Options, calibrates: bool, tune: bool) -> None:
    """Refuses what cannot work before any time is spent."""
    gpu, kind = gpu_capability(), options.eight_bits
    if tune and gpu is None:
        raise StrettoError("`tune` times the model on a GPU, and there is no usable one. Compile without it.")
    if calibrates and not kind:
        raise StrettoError("`calibration` is only for 8 bits. Set `precision` to 'fp8' or 'int8', or leave it out.")
    if kind and not calibrates:
        raise StrettoError(f"In {kind}, scales come from sample inputs. Give a few dozen real ones as `calibration`.")
    if kind and (obstacle := library.load(library.choose(gpu is not None)).obstacle_to(kind, gpu)):
        raise StrettoError(obstacle)


def compile(  # noqa: A001
    model: torch.nn.Module | torch.export.ExportedProgram | str | os.PathLike[str],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Shapes | None = None,
    precision: str | torch.dtype | None = None,
    fallback: bool = True,
    calibration: Any = None,
    tune: bool = False,
    in_pytorch: Any = (),
    in_fp32: Any = (),
    cuda_graphs: bool = True,
    specialize: bool | Sequence[Mapping[str, int]] = True,
    cache: CacheOption = True,
    buckets: bool | None = None,
    kernels: bool = True,
    skip_padding: bool = False,
) -> CompiledModule:
    """Compile a model to TensorRT engines. The model itself is not changed.

    Args:
        model: A module, an exported program, or the path of a `.pt2` file, an `.onnx` file or a Paddle model.
        args: Example positional arguments. With `shapes` they may be left out.
        kwargs: Example keyword arguments.
        dynamic_shapes: The sizes that vary, as `torch.export.export` takes them.
        shapes: The same in short, by input name or in order: `{"x": "batch=1..8,3,64..1024/32@640"}`.
            An entry may also be the input's smallest, tuned and largest shapes.
        precision: None keeps the model's dtypes; "fp16" and "bf16" narrow float32 where that is safe;
            "fp8" and "int8" are "fp16" with linear layers in 8 bits. A dtype stands for its name.
        fallback: If False, raise rather than leave an op to PyTorch.
        calibration: For "fp8" and "int8", a few dozen real calls: each a tensor, a tuple of arguments or a dict.
        tune: If True, time other ways to run the model on this GPU, with the example, and keep the fastest.
        in_pytorch: Ops, such as "aten.softmax", or submodules, such as "encoder.0", to leave to PyTorch.
        in_fp32: Ops or submodules that `precision` must not narrow.
        cuda_graphs: If False, launch every call afresh rather than replay a CUDA graph.
        specialize: Sizes to build static engines for, such as `[{"batch": 1, "length": 128}]`. If False,
            no static engine is built, not even a bucket.
        cache: Where to keep engines and kernels for next time: True for the usual folder, False, or a folder.
        buckets: Whether to cover the range with static engines, to which calls are padded. By default they are
            built now if there is a GPU, and else when the saved model is first loaded on one.
        kernels: If False, use none of Stretto's own GPU kernels, which need Triton. `fallback=False` implies that.
        skip_padding: If True, a transformer need not compute the positions that its attention mask hides, and results
            at those positions mean nothing.

    Raises:
        StrettoError: With the cause and what to do about it.
    """
    in_pytorch, in_fp32 = paddle.by_weights(in_pytorch, model), paddle.by_weights(in_fp32, model)
    selections = names_of(in_pytorch, model), names_of(in_fp32, model)
    options = Options(precision_of(precision), fallback, *selections, kernels=kernels, skip_padding=skip_padding)
    _check_early(options, calibration is not None, tune)
    check_buckets(buckets, specialize)
    store = open_cache(cache)
    front_end = onnx.prepare if onnx.is_onnx(model) else paddle.prepare if paddle.is_paddle(model) else prepare
    source = tied(front_end(model, args, kwargs, dynamic_shapes, shapes), shapes)
    if isinstance(module := source.module, paddle.PaddleModule):
        options = replace(options, in_pytorch=module.layers(options.in_pytorch), in_fp32=module.layers(options.in_fp32))
    if tune and source.example is None:
        raise StrettoError(
            "`tune` times the model on its example inputs, and there are none. Pass real ones as `args`."
        )
    listed = listed_points(source.symbols, specialize)
    with head_start(source, options):
        captured, options = trace_sparing(source, options)
        source, captured = _checked(source, captured)
        compiler = Compiler(source.signature, captured, store)
        with building_for(source.device):
            if options.eight_bits:
                compiler.calibrate(options, read_calls(source.signature, calibration))
            if tune and source.example is not None:
                program, options = tuning.tune(compiler, options, list(source.example))
            else:
                program = compiler.build(options)
    recipe = Recipe.of(source, captured, options)
    return CompiledModule(
        replace(program, listed=listed, buckets=buckets),
        recipe=recipe,
        device=source.device,
        cuda_graphs=cuda_graphs,
        adapt=specialize is not False,
        store=store,
    )
