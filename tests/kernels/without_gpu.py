"""Two things to do with a launch of a Triton kernel where there is no GPU: interpret it, or only compile it."""

import contextlib
import functools
import inspect
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from stretto.targets.kernels.compiling import function_of

_POINTERS = {
    torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64",
}  # fmt: skip
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
core = tl.core
"""The interpreter patches those of Triton's modules that a function's globals name, and `tl.sum` needs this one."""
_numpy_type = functools.cache(interpreter._get_np_dtype)


@functools.cache
def jitted(kernel):
    """The interpreter rewrites each new function that it meets."""
    return triton.jit(function_of(kernel))


def _spare_waste(patch):
    """For each op, the interpreter builds its table of types, and a test for overflow whose result it then drops."""
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", lambda x: _numpy_type(tl.uint64 if x.scalar.is_ptr() else x.scalar))


@contextlib.contextmanager
def interpreted():
    """`TRITON_INTERPRET` would have to be set before Triton is imported, and would then rule out compiling."""

    def run(kernel, *args, **kwargs):
        patches = interpreter._patch_lang(run)
        try:
            return interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)
        finally:
            patches.restore()

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    def convert(data, source, target, rounding, others=interpreter._convert_float):
        """To FP8, the interpreter loses a carry when it rounds up, and does not saturate as a GPU does."""
        if (source, target) != (tl.float32, tl.float8e4nv):
            return others(data, source, target, rounding)
        return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(JITFunction, "__call__", call)
        patch.setattr(interpreter, "_convert_float", convert)
        _spare_waste(patch)
        yield


@contextlib.contextmanager
def compiled_for(capability):
    """Gives the list of the kernels that were launched, compiled."""
    compiled = []

    def run(kernel, *args, grid, warmup, **options):
        values = inspect.signature(kernel.fn).bind(*args).arguments
        fixed = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        types = {
            name: "constexpr" if name in fixed else _POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            for name, value in values.items()
        }
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind.startswith("*")}
        source = ASTSource(kernel, types, fixed, aligned)
        compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield compiled
