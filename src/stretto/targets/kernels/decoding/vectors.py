"""The kernel for the product of one row with a weight, whose time is that of reading the weight.

A program loads all of its few rows of the weight before it waits for the kernel before it. Each program also computes
the norm that gives the operand, which costs less than a kernel for it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from stretto.targets.kernels.blocks.products import rows_of
from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.tiles import VectorTile
from stretto.targets.kernels.blocks.values import Product, Routed
from stretto.targets.kernels.blocks.weights import Packed
from stretto.targets.kernels.blocks.writing import Scope, Writer, cast, next_power_of_two
from stretto.targets.kernels.kernel import ITEM_BYTES, Launch

MAX_ROW_BYTES = 64 << 10
"""Of the weights that one column of the result needs. A program holds them in registers."""
MAX_PROLOGUE = 8192
_ONCE = "eviction_policy='evict_first'"


def _row_bytes(operation: Operation) -> int:
    product = operation.core
    assert isinstance(product, Product)
    bits = widened.bits if (widened := product.weights.widened) else 8 * ITEM_BYTES[product.operand.value.dtype]
    return next_power_of_two(product.operand.width * bits // 8) * len(operation.own)


def vector_tiles(operation: Operation) -> list[VectorTile]:
    """By the bytes of weights that a program takes. Steps that are widened need more registers."""
    assert isinstance(operation.core, Product)
    if (row := _row_bytes(operation)) > MAX_ROW_BYTES:
        return []
    shares = ((16, 4), (8, 4), (16, 8)) if operation.core.weights.widened else ((16, 4), (8, 4), (32, 8))
    tiles = (VectorTile(min(max((kib << 10) // row, 1), 16), max(warps, row >> 13)) for kib, warps in shares)
    return list(dict.fromkeys(tiles))


def _takes(operation: Operation, before: Operation) -> bool:
    product = operation.core
    if before.core or not isinstance(product, Product) or product.weights.widened or not vector_tiles(operation):
        return False
    if any(isinstance(item, Routed) for item in before.reads):  # Each program would add up all experts' results.
        return False
    made = [target for _, target in before.results]
    needed = [item for item, buffer in operation.reads.items() if buffer in made]
    is_whole = before.width == product.operand.width <= MAX_PROLOGUE and before.summed in (0, before.width)
    return is_whole and needed == [product.operand] and all(isinstance(target, Buffer) for target in made)


def with_prologues(operations: Sequence[Operation]) -> list[Operation]:
    joined: list[Operation] = []
    for operation in operations:
        if joined and _takes(operation, before := joined[-1]):
            joined[-1] = replace(operation, reads=before.reads | operation.reads, prologue=before)
        else:
            joined.append(operation)
    return joined


def _operand(writer: Writer, operation: Operation, product: Product) -> str:
    depth, buffer = product.operand.width, operation.reads[product.operand]
    if not (prologue := operation.prologue):
        writer.wait()
        return f"tl.load({writer.pointer(buffer, buffer.dtype)} + column, inside, 0.0).to(tl.float32)"
    scope = Scope(depth, {"column": "inside"} if next_power_of_two(depth) > depth else {})
    writer.wait([value for value, _ in prologue.results], scope)
    writer.add("live = tl.program_id(0) == 0")
    writer.store_results(scope, of=prologue)
    value = next(value for value, target in prologue.results if target is buffer)
    return f"tl.where(inside, {cast(scope.names[value], buffer.dtype)}, 0.0)"


def _multiply(writer: Writer, operation: Operation, product: Product, offsets: Sequence[str]) -> None:
    depth, dtype = product.operand.width, product.operand.value.dtype
    writer.add(f"column = tl.arange(0, {next_power_of_two(depth)})[None, :]\ninside = column < {depth}")
    for number, offset in enumerate(offsets):
        rows = rows_of(writer, product.weights, dtype, f"(lines[:, None] + {offset})", str(depth))
        writer.add(f"weights{number} = tl.load({rows} + column, inside, 0.0, {_ONCE})")
    writer.add(f"x = {_operand(writer, operation, product)}")
    for number in range(len(offsets)):
        writer.add(f"total{number} = tl.sum(weights{number}.to(tl.float32) * x, 1)")


def _multiply_widened(writer: Writer, operation: Operation, product: Product, offsets: Sequence[str]) -> None:
    """For weights that are laid out by `packed_steps`. A thread takes a piece of 16 bytes, which lie in one group."""
    widened, buffer = product.weights.widened, operation.reads[product.operand]
    assert widened
    bits, depth, matrix = widened.bits, buffer.width * widened.bits // 8, Packed(product.weights, "matrix")
    steps, factors = writer.pointer(matrix, "int8"), writer.pointer(matrix, "float32", product.width * depth // 4)
    operand, all_lines = writer.pointer(buffer, buffer.dtype), writer.integer(product.width, hints=True)
    writer.add(f"""
        piece = tl.arange(0, {next_power_of_two(depth // 16)})[None, :, None] * 16
        inside, term, line = piece < {depth}, piece + tl.arange(0, 16)[None, None, :], lines[:, None, None]
    """)
    for number, offset in enumerate(offsets):
        writer.add(f"bytes{number} = tl.load({steps} + (line + {offset}) * {depth} + term, inside, 0, {_ONCE})")
    writer.wait()
    for digit in range(8 // bits):
        writer.add(f"""
            x = tl.load({operand} + {digit * depth} + term, inside, 0.0).to(tl.float32)
            group = {factors} + ({digit * depth} + piece) // {widened.group} * 2 * {all_lines} + line
        """)
        shift, mask, exponent = 23 - bits * (digit + 1), ((1 << bits) - 1) << (23 - bits), (127 + bits) << 23
        for number, offset in enumerate(offsets):
            writer.add(f"""
                raised = ((bytes{number}.to(tl.int32) << {shift}) & {mask} | {exponent}).to(tl.float32, bitcast=True)
                part = tl.sum(raised * x, 2, keep_dims=True) * tl.load(group + {offset}, inside, 0.0)
                part += tl.sum(x, 2, keep_dims=True) * tl.load(group + {all_lines} + {offset}, inside, 0.0)
                parts{number} {"+=" if digit else "="} part
            """)
    for number in range(len(offsets)):
        writer.add(f"total{number} = tl.sum(tl.sum(parts{number}, 2), 1)")


def write_vector(writer: Writer, operation: Operation, tile: VectorTile) -> Launch:
    product = operation.core
    assert isinstance(product, Product)
    offsets, width = [writer.integer(read.detail[1].offset) for read in operation.own], writer.integer(operation.width)
    writer.add(f"""
        row, own = tl.zeros((1, 1), tl.int32), tl.program_id(0) * {tile.columns} + tl.arange(0, {tile.columns})
        lines = tl.minimum(own, {width} - 1)
    """)
    writer.find_tokens()
    for number, offset in enumerate(offsets if product.weights.has_bias else ()):
        bias = writer.pointer(Packed(product.weights, "bias"), product.dtype)
        writer.add(f"bias{number} = tl.load({bias} + {offset} + lines).to(tl.float32)")
    (_multiply_widened if product.weights.widened else _multiply)(writer, operation, product, offsets)
    writer.add(f"column, live = own[None, :], row == 0\ninside = column < {width}")
    scope = Scope(operation.width, {"column": "inside"})
    for number, read in enumerate(operation.own):
        scope.names[read] = f"y{number}"
        writer.add(f"y{number} = (total{number}{f' + bias{number}' * product.weights.has_bias})[None, :]")
    writer.store_results(scope)
    return writer.launch("vector", math.ceil(operation.width / tile.columns), tile.warps)
