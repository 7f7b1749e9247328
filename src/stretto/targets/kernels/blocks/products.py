"""The kernel for a product with a weight, and whatever is done to its result. Sums are float32, or int32."""

import math
from typing import NamedTuple

from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.values import Product
from stretto.targets.kernels.blocks.weights import Packed
from stretto.targets.kernels.blocks.writing import TYPES, Scope, Setting, Writer
from stretto.targets.kernels.kernel import ITEM_BYTES, Launch, LibraryProduct, Tiled

BAND = 8
"""Tiles are taken in bands of so many rows of them, so that the ones that run together share their operands."""
MIN_TILED_BYTES = 128 << 10
"""Drivers up to CUDA 13.1 make a faulty descriptor for a smaller matrix."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    """In bytes."""
    warps: int
    stages: int
    parts: int = 1
    """Into how many the sum is split, for the next kernel to add up. That gives a small product more programs."""
    mode: str = "pointers"


LIBRARY = Tile(0, 0, 0, 0, 0, mode="cuBLASLt")


def _operands(operation: Operation, setting: Setting) -> tuple[Product, Tiled, Tiled]:
    product = operation.core
    assert isinstance(product, Product)
    buffer = operation.reads[product.operand]
    matrix = Tiled(Packed(product.weights, "matrix"), buffer.dtype, product.width, buffer.width)
    return product, Tiled(buffer, buffer.dtype, setting.rows, buffer.width), matrix


def tiles(operation: Operation, setting: Setting, processors: int, may_split: bool) -> list[Tile]:
    """The few that are worth timing, the likeliest first."""
    return [Tile(64, 64, 128, 4, 4)]


def on_library(operation: Operation, setting: Setting) -> LibraryProduct:
    product, operand, matrix = _operands(operation, setting)
    bias = Tiled(Packed(product.weights, "bias"), product.dtype, 1, product.width) if product.weights.has_bias else None
    return LibraryProduct(
        operand, matrix, bias, Tiled(operation.buffers[0], product.dtype, setting.rows, product.width)
    )


def write_product(writer: Writer, operation: Operation, tile: Tile) -> Launch:
    setting = writer.setting
    product, operand, matrix = _operands(operation, setting)
    rows, columns, terms = tile.rows, tile.columns // len(operation.own), tile.depth // ITEM_BYTES[operand.dtype]
    totals = {f"total{number}": writer.integer(x.detail[1].offset, True) for number, x in enumerate(operation.own)}
    width, depth = writer.integer(operation.width, hints=True), writer.integer(operand.columns, hints=True)
    parts = writer.integer(tile.parts) if tile.parts > 1 else "1"
    steps = writer.integer(math.ceil(operand.columns / terms / tile.parts))
    by_tiles = tile.mode.startswith("tma")
    a = writer.tiled(operand, rows, terms) if by_tiles else writer.pointer(operand.memory, operand.dtype)
    b = writer.tiled(matrix, columns, terms) if by_tiles else writer.pointer(matrix.memory, matrix.dtype)

    def locate(number: str) -> None:
        writer.add(f"""
            part, within = {number} % {parts}, {number} // {parts} % ({BAND} * across)
            band = {number} // {parts} // ({BAND} * across) * {BAND}
            height = tl.maximum(tl.minimum(down - band, {BAND}), 1)
            top, left = (band + within % height) * {rows}, within // height * {columns}
            lines = tl.minimum(left + tl.arange(0, {columns}), {width} - 1)[:, None]
        """)

    writer.count_rows()
    writer.add(f"down, across = tl.cdiv(count, {rows}), tl.cdiv({width}, {columns})")
    if "all" in tile.mode:
        writer.add(f"if tl.program_id(0) >= down * across * {parts}:\n    return")
    if "prefetch" in tile.mode and setting.capability >= 90:
        locate("tl.program_id(0)")
        line = 128 // ITEM_BYTES[matrix.dtype]
        writer.add(f"""
            ahead = tl.minimum(tl.arange(0, 16) * {line}, {steps} * {terms} - 1)[None, :] + part * {steps} * {terms}
            ahead = {writer.pointer(matrix.memory, matrix.dtype)} + lines * {depth} + tl.minimum(ahead, {depth} - 1)
        """)
        for offset in totals.values():
            writer.add(f"tl.inline_asm_elementwise({_PREFETCH}, [ahead + {offset} * {depth}], tl.int32, False, 1)")
    writer.wait()
    flatten = ", flatten=True" * ("flat" in tile.mode)
    if "all" in tile.mode:
        writer.add("tile = tl.program_id(0)")
    else:
        writer.add(f"for tile in tl.range(tl.program_id(0), down * across * {parts}, tl.num_programs(0){flatten}):")
        writer.depth += 1
    locate("tile")
    writer.add(f"column = left + tl.arange(0, {columns})[None, :]\ninside = column < {width}")
    has_bias = product.weights.has_bias or operation.is_bare  # So that bare products share one kernel.

    def load_vectors() -> None:
        for total, offset in totals.items():
            if product.weights.eight_bits:
                scales = writer.pointer(Packed(product.weights, "scales"), "float32")
                writer.add(f"scale_{total} = tl.load({scales} + {offset} + column, inside, 0.0)")
            if has_bias:
                bias = writer.pointer(Packed(product.weights, "bias"), product.dtype)
                writer.add(f"bias_{total} = tl.load({bias} + {offset} + column, inside & (part == 0), 0.0)")

    if not flatten:
        load_vectors()
    kind = "tl.int32" if operand.dtype == "int8" else "tl.float32"
    writer.add(f"""
        row = top + tl.arange(0, {rows})[:, None]
        live, row = row < count, tl.minimum(row, count - 1)
        {"; ".join(f"{total} = tl.zeros(({rows}, {columns}), {kind})" for total in totals)}
        for step in range(part * {steps}, (part + 1) * {steps}):
    """)
    writer.depth += 1
    ragged = f", term < {depth}, 0.0" * (operand.columns % terms != 0)
    writer.add(f"term = step * {terms}" + f" + tl.arange(0, {terms})[None, :]" * (not by_tiles))
    writer.add(f"x = {a}.load([top, term])" if by_tiles else f"x = tl.load({a} + row * {depth} + term{ragged})")
    for total, offset in totals.items():
        load = f"tl.load({b} + (lines + {offset}) * {depth} + term{ragged})"
        writer.add(f"w = {f'{b}.load([left + {offset}, term])' if by_tiles else load}")
        writer.add(f"{total} = tl.dot(x, tl.trans(w), {total}, out_dtype={kind})")
    writer.depth -= 1
    if flatten:
        writer.add(f"column = left + tl.arange(0, {columns})[None, :]\ninside = column < {width}")
        load_vectors()
    scope = Scope(operation.width, {"c": "inside"})
    for read, total in zip(operation.own, totals, strict=True):
        scope.names[read] = f"y{total}"
        scaled = f"{total}.to(tl.float32)" + f" * scale_{total}" * bool(product.weights.eight_bits)
        writer.add(f"y{total} = {scaled}" + f" + bias_{total}.to(tl.float32)" * has_bias)

    def store_tile(buffer: Buffer, name: str) -> None:
        target = writer.tiled(Tiled(buffer, buffer.dtype, setting.rows, buffer.width), rows, columns)
        writer.add(f"{target}.store([top, left], {name}.to({TYPES[buffer.dtype][1]}))")

    def store_bare(buffer: Buffer, name: str) -> None:
        target = writer.pointer(buffer, "float32" if tile.parts > 1 else buffer.dtype)
        at = f"(part * {writer.integer(setting.rows)} + row) * {width} + column"
        writer.add(f"tl.store({target} + {at}, {name}, live & inside)")

    writer.find_tokens()
    writer.store_results(scope, store_tile if "store" in tile.mode else store_bare)
    programs = math.ceil(setting.rows / rows) * math.ceil(operation.width / columns) * tile.parts
    return writer.launch("product", programs, tile.warps, tile.stages, loops="all" not in tile.mode)


_PREFETCH = "'prefetch.global.L2 [$1]; mov.u32 $0, 0;', '=r,l'"
