"""Launches compiled kernels through the CUDA driver. Triton's own launcher would need Triton and a C compiler."""

import ctypes
import types
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from cuda.bindings import driver

from stretto import compat
from stretto.errors import StrettoError
from stretto.targets.kernels.kernel import ITEM_BYTES, Argument, Binary, Kernel, Launch, LibraryProduct, Pointer, Tiled

Locate: TypeAlias = Callable[[Hashable], int]
"""Gives the address of some memory."""
Enqueue: TypeAlias = Callable[[int], object]
"""Takes a stream."""

_SLOT = 128
"""The bytes that are set aside for each parameter. A descriptor takes them all, and must be aligned as much."""
_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32"}


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise StrettoError(f"One of Stretto's kernels failed with {result[0].name}. Compile with `kernels=False`.")
    return result[-1]


def _descriptor(matrix: Tiled, address: int, box: tuple[int, int, int]) -> bytes:
    size, (rows, columns, swizzle) = ITEM_BYTES[matrix.dtype], box
    made = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENTS[size]}"),
        2,
        address,
        [driver.cuuint64_t(matrix.columns), driver.cuuint64_t(matrix.rows)],
        [driver.cuuint64_t(matrix.columns * size)],
        [driver.cuuint32_t(columns), driver.cuuint32_t(rows)],
        [driver.cuuint32_t(1), driver.cuuint32_t(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(swizzle),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(made).getPtr(), _SLOT)


def parameter_bytes(kernel: Kernel) -> list[int]:
    """How Triton passes a kernel's parameters. A descriptor is followed by its matrix's shape and strides."""
    sizes = {"*": [8], "t": [_SLOT, 4, 4, 8, 8], "i": [4], "f": [4]}
    return [size for kind in kernel.types for size in sizes[kind[0]]] + [8, 8]


class LoadedKernel:
    """On the current GPU."""

    def __init__(self, kernel: Kernel, binary: Binary) -> None:
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        self._binary, self._function = binary, _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        expected = parameter_bytes(kernel)
        found = [driver.cuFuncGetParamInfo(self._function, number) for number in range(len(expected) + 1)]
        if [size for failure, _, size in found if not failure] != expected:
            raise StrettoError("This release of Triton passes a kernel's parameters in a way that Stretto cannot.")
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, shared, binary.shared_bytes))
        each = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, binary.threads, binary.shared_bytes)
        gpu = torch.cuda.get_device_properties()
        self._at_once, self._may_overlap = max(_checked(each), 1) * gpu.multi_processor_count, gpu.major >= 9

    def _encoded(self, arguments: tuple[Argument, ...], locate: Locate) -> Iterator[bytes]:
        boxes = iter(self._binary.boxes)
        for x in arguments:
            if isinstance(x, Pointer):
                yield (locate(x.memory) + x.offset * ITEM_BYTES[x.dtype]).to_bytes(8, "little")
            elif isinstance(x, Tiled):
                yield _descriptor(x, locate(x.memory), next(boxes))
                yield from (number.to_bytes(8, "little") for number in (x.rows, x.columns, x.columns, 1))
            else:
                yield bytes(ctypes.c_float(x) if isinstance(x, float) else ctypes.c_int32(x))
        yield from (b"", b"")  # For scratch memory, which these kernels do not use.

    def prepared(self, launch: Launch, locate: Locate) -> Enqueue:
        slots = b"".join(part.ljust(_SLOT, b"\0") for part in self._encoded(launch.arguments, locate))
        memory = np.empty(len(slots) + _SLOT, np.uint8)
        start = -memory.ctypes.data % _SLOT
        memory[start : start + len(slots)] = np.frombuffer(slots, np.uint8)
        pointers = np.arange(0, len(slots), _SLOT, dtype=np.uint64) + np.uint64(memory.ctypes.data + start)
        address, config = pointers.ctypes.data, driver.CUlaunchConfig()
        config.gridDimX = min(launch.programs, self._at_once) if launch.loops else launch.programs
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = self._binary.threads, self._binary.shared_bytes
        if launch.overlaps and self._may_overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1

        def enqueue(stream: int, held: object = (memory, pointers)) -> None:
            config.hStream = stream
            _checked(driver.cuLaunchKernelEx(config, self._function, address, 0))

        return enqueue


def _tensor_at(matrix: Tiled, locate: Locate) -> torch.Tensor:
    shape, kind = (matrix.rows, matrix.columns), f"<i{ITEM_BYTES[matrix.dtype]}"
    interface = {"shape": shape, "typestr": kind.replace("<i1", "|i1"), "data": (locate(matrix.memory), False)}
    found = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}), device="cuda")
    return found.view(torch.float8_e4m3fn if matrix.dtype == "fp8" else getattr(torch, matrix.dtype))


def on_library(product: LibraryProduct, locate: Locate) -> Enqueue:
    """It runs on the current stream."""
    with torch.inference_mode(False):
        tensors: list[Any] = [x and _tensor_at(x, locate) for x in product]
    operand, matrix, bias, result, *scales = tensors
    bias = bias if bias is None else bias[0]
    if product.matrix_scale:
        return lambda stream: compat.scaled_product(operand, matrix.T, *scales, bias=bias, out=result)
    run = partial(torch.mm, operand) if bias is None else partial(torch.addmm, bias, operand)
    return lambda stream: run(matrix.T, out=result)


def clearing(address: int, size: int) -> Enqueue:
    return lambda stream: _checked(driver.cuMemsetD8Async(address, 0, size, stream))
