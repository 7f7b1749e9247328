"""Compiles kernels with Triton. It runs in a build process, since Triton can crash, and needs no GPU."""

import linecache
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stretto.errors import summarize
from stretto.targets.kernels.kernel import Binary, Kernel

_SMALLEST = Kernel("def clear(p0):\n    tl.store(p0, 0)\n", "clear", ("*i32",), warps=1, stages=1)
"""Compiling it makes a process load all of Triton."""


def function_of(kernel: Kernel) -> Any:
    import triton.language  # noqa: PLC0415 (Triton is optional)

    name = f"stretto_kernel_{hash(kernel.source):x}.py"
    linecache.cache[name] = len(kernel.source), None, kernel.source.splitlines(keepends=True), name
    found = {"tl": triton.language, "__name__": __name__}
    exec(compile(kernel.source, name, "exec"), found)
    return found[kernel.name]


def compile_kernel(kernel: Kernel, capability: int) -> Binary:
    import triton  # noqa: PLC0415
    from triton.backends.compiler import GPUTarget  # noqa: PLC0415

    types = {f"p{number}": kind.removesuffix(":16") for number, kind in enumerate(kernel.types)}
    hints = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(kernel.types) if kind.endswith(":16")}
    source = triton.compiler.ASTSource(triton.jit(function_of(kernel)), types, {}, hints)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "maxnreg": kernel.registers or None}
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    about = compiled.metadata
    if about.global_scratch_size or about.profile_scratch_size:
        raise ValueError("Triton's settings give it scratch memory of its own")
    boxes = tuple((*box["block_size"], box["swizzle"]) for box in getattr(about, "tensordesc_meta", None) or ())
    return Binary(compiled.asm["cubin"], about.shared, 32 * about.num_warps, boxes)


def compile_all(bench: object, kernels: Sequence[Kernel], capability: int, threads: int) -> list[Binary | str]:
    """A job that gives each binary, or why there is none. Stretto's own cache keeps them, and not Triton's."""

    def attempt(kernel: Kernel) -> Binary | str:
        try:
            return compile_kernel(kernel, capability)
        except Exception as error:
            return getattr(error, "error_message", None) or summarize(error)  # Triton's first line is only a place.

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(threads) as pool:
        os.environ |= {"TRITON_CACHE_DIR": folder, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
        attempt(_SMALLEST)  # Alone, as Triton first imports and hashes itself.
        return list(pool.map(attempt, kernels))
