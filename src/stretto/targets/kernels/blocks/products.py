"""The kernel for a product with a weight, and whatever is done to its result. Sums are float32, or int32."""

import math
from dataclasses import replace

from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.values import Product, Weights
from stretto.targets.kernels.blocks.weights import Packed
from stretto.targets.kernels.blocks.writing import TYPES, Scope, Setting, Writer, dot
from stretto.targets.kernels.kernel import ITEM_BYTES, Launch, LibraryProduct, Tiled

BAND = 8
"""Tiles are taken in bands of so many rows of them, so that the ones that run together share their operands."""
PREFETCH = "tl.inline_asm_elementwise('prefetch.global.L2 [$1]; mov.u32 $0, 0;', '=r,l', [{}], tl.int32, False, 1)"


def _operands(operation: Operation, rows: int) -> tuple[Product, Tiled, Tiled]:
    product = operation.core
    assert isinstance(product, Product)
    buffer = operation.reads[product.operand]
    matrix = Tiled(Packed(product.weights, "matrix"), buffer.dtype, product.width, buffer.width)
    if widened := product.weights.widened:
        matrix = matrix._replace(dtype="int8", columns=buffer.width * widened.bits // 8)
    return product, Tiled(buffer, buffer.dtype, rows, buffer.width), matrix


def rows_of(writer: Writer, weights: Weights, dtype: str, lines: str, depth: str) -> str:
    """The address of the weights for each of the result's columns in `lines`."""
    if writer.setting.joins_weights or weights.widened:
        return f"{writer.pointer(Packed(weights, 'matrix'), dtype)} + {lines} * {depth}"
    address, start = "", 0
    for linear in weights.linears:
        matrix = writer.pointer(Packed(replace(weights, linears=(linear,)), "matrix"), dtype)
        first = writer.integer(start, hints=True) if start else "0"
        own = f"{matrix} + ({lines} - {first}) * {depth}"
        address, start = f"tl.where({lines} < {first}, {address}, {own})" if start else own, start + linear.width
    return address


def on_library(operation: Operation, setting: Setting) -> LibraryProduct:
    product, operand, matrix = _operands(operation, setting.rows)
    weights, result = product.weights, Tiled(operation.buffers[0], product.dtype, setting.rows, product.width)
    bias = Tiled(Packed(weights, "bias"), product.dtype, 1, product.width) if weights.has_bias else None
    if not weights.eight_bits:
        return LibraryProduct(operand, matrix, bias, result)
    one, scale = Tiled(Packed(weights, "one"), "float32", 1, 1), Tiled(Packed(weights, "scales"), "float32", 1, 1)
    return LibraryProduct(operand, matrix, bias, result, one, scale)


class _ProductWriter:
    """Each of the operation's reads of the product gets a sum of its own, as the two halves of a gate do."""

    def __init__(self, writer: Writer, operation: Operation, tile: ProductTile) -> None:
        self.writer, self.operation, self.tile = writer, operation, tile
        self.product, self.operand, self.matrix = _operands(operation, writer.setting.room)
        self.columns, self.terms = tile.columns // len(operation.own), tile.depth // ITEM_BYTES[self.operand.dtype]
        self.offsets = [writer.integer(read.detail[1].offset, hints=True) for read in operation.own]
        self.width, self.depth = (writer.integer(x, hints=True) for x in (operation.width, self.matrix.columns))
        self.parts = writer.integer(tile.parts) if tile.parts > 1 else "1"
        self.steps = writer.integer(math.ceil(self.matrix.columns / self.terms / tile.parts))
        self.has_bias = self.product.weights.has_bias or operation.is_bare  # So that bare products share one kernel.

    def locate(self) -> None:
        self.writer.add(f"""
            part, within = tile % {self.parts}, tile // {self.parts} % ({BAND} * across)
            band = tile // {self.parts} // ({BAND} * across) * {BAND}
            height = tl.minimum(down - band, {BAND})
            top, left = (band + within % height) * {self.tile.rows}, within // height * {self.columns}
            row = top + tl.arange(0, {self.tile.rows})[:, None]
            lines = tl.minimum(left + tl.arange(0, {self.columns}), {self.width} - 1)[:, None]
        """)

    def rows_at(self, offset: str) -> str:
        return rows_of(self.writer, self.product.weights, self.matrix.dtype, f"(lines + {offset})", self.depth)

    def prefetch(self) -> None:
        """The start of the tile's weights, into the GPU's cache, while the kernel before is still running."""
        line, share = 128 // ITEM_BYTES[self.matrix.dtype], f"{self.steps} * {self.terms}"
        self.writer.add(f"ahead = tl.minimum(tl.arange(0, 16) * {line}, {share} - 1)[None, :] + part * {share}")
        for offset in self.offsets:
            self.writer.add(PREFETCH.format(f"{self.rows_at(offset)} + tl.minimum(ahead, {self.depth} - 1)"))

    def load_vectors(self) -> None:
        writer, weights = self.writer, self.product.weights
        writer.add(f"column = left + tl.arange(0, {self.columns})[None, :]\ninside = column < {self.width}")
        for number, offset in enumerate(self.offsets):
            if weights.eight_bits:
                scales = writer.pointer(Packed(weights, "scales"), "float32")
                writer.add(f"scale{number} = tl.load({scales} + {offset} + column, inside, 0.0)")
            if self.has_bias:
                bias = writer.pointer(Packed(weights, "bias"), self.product.dtype)
                writer.add(f"bias{number} = tl.load({bias} + {offset} + column, inside & (part == 0), 0.0)")

    def multiply(self) -> None:
        """A buffer has room for whole tiles, and what lies in its spare rows reaches only spare rows."""
        writer, rows, terms, depth = self.writer, self.tile.rows, self.terms, self.depth
        kind = "tl.int32" if self.operand.dtype == "int8" else "tl.float32"
        for number in range(len(self.offsets)):
            writer.add(f"total{number} = tl.zeros(({rows}, {self.columns}), {kind})")
        writer.add(f"for step in range(part * {self.steps}, (part + 1) * {self.steps}):")
        writer.depth += 1
        if self.tile.mode == "pointers":
            a = writer.pointer(self.operand.memory, self.operand.dtype)
            ragged = f", term < {depth}, 0.0" * (self.operand.columns % terms != 0)
            writer.add(f"term = step * {terms} + tl.arange(0, {terms})[None, :]")
            writer.add(f"x = tl.load({a} + row * {depth} + term{ragged})")
            loads = [f"tl.load({self.rows_at(offset)} + term{ragged})" for offset in self.offsets]
        else:
            a, b = writer.tiled(self.operand, rows, terms), writer.tiled(self.matrix, self.columns, terms)
            writer.add(f"x = {a}.load([top, step * {terms}])")
            loads = [f"{b}.load([left + {offset}, step * {terms}])" for offset in self.offsets]
        for number, load in enumerate(loads):
            total = f"total{number}, out_dtype={kind}"
            writer.add(f"total{number} = {dot('x', f'tl.trans({load})', total, self.operand.dtype)}")
        writer.depth -= 1

    def finish(self) -> None:
        writer, scope = self.writer, Scope(self.operation.width, {"column": "inside"})
        for number, read in enumerate(self.operation.own):
            scope.names[read] = f"y{number}"
            scaled = f"total{number}.to(tl.float32)" + f" * scale{number}" * bool(self.product.weights.eight_bits)
            writer.add(f"y{number} = {scaled}" + f" + bias{number}.to(tl.float32)" * self.has_bias)
        writer.add("live, row = row < count, tl.minimum(row, count - 1)")
        writer.find_tokens()
        writer.store_results(scope, self.store)

    def store(self, buffer: Buffer, name: str) -> None:
        writer, room = self.writer, self.writer.setting.room
        if self.tile.mode in ("stores", "loops"):
            target = writer.tiled(Tiled(buffer, buffer.dtype, room, buffer.width), self.tile.rows, self.columns)
            writer.add(f"{target}.store([top, left], {name}.to({TYPES[buffer.dtype][1]}))")
        else:
            target = writer.pointer(buffer, "float32" if self.tile.parts > 1 else buffer.dtype)
            at = f"(part * {writer.integer(room)} + row) * {self.width} + column"
            writer.add(f"tl.store({target} + {at}, {name}, live & inside)")


class _WideningWriter(_ProductWriter):
    """For weights that are laid out by `packed_steps`."""

    def multiply(self) -> None:
        """The weight is the left operand, which is the only one that Hopper's tensor cores take from registers."""
        writer, rows, terms, depth = self.writer, self.tile.rows, self.terms, self.depth
        widened, matrix = self.product.weights.widened, self.matrix
        assert widened and math.gcd(widened.group, matrix.columns) % terms == 0
        assert matrix.columns % (terms * self.tile.parts) == 0
        bits, digits, half = widened.bits, 8 // widened.bits, TYPES[self.operand.dtype][1]
        a, b = (writer.pointer(x.memory, x.dtype) for x in (self.operand, matrix))
        factors = writer.pointer(matrix.memory, "float32", matrix.rows * matrix.columns // 4)
        all_lines = writer.integer(matrix.rows, hints=True)
        for number in range(len(self.offsets)):
            writer.add(f"total{number} = tl.zeros(({self.columns}, {rows}), tl.float32)")
        writer.add(f"for step in range(part * {self.steps}, (part + 1) * {self.steps}):")
        writer.depth += 1
        writer.add(f"term = step * {terms} + tl.arange(0, {terms})[None, :]")
        for number, offset in enumerate(self.offsets):
            writer.add(f"bytes{number} = tl.load({b} + (lines + {offset}) * {depth} + term).to(tl.int32)")
        for digit in range(digits):
            writer.add(f"""
                x = tl.trans(tl.load({a} + (row * {digits} + {digit}) * {depth} + term))
                group = {factors} + ({digit} * {depth} + step * {terms}) // {widened.group} * 2 * {all_lines} + lines
            """)
            # The digit becomes the first bits of a mantissa, which spares a conversion from an integer.
            shift, mask, exponent = 23 - bits * (digit + 1), ((1 << bits) - 1) << (23 - bits), (127 + bits) << 23
            for number, offset in enumerate(self.offsets):
                writer.add(f"""
                    raised = ((bytes{number} << {shift}) & {mask} | {exponent}).to(tl.float32, bitcast=True)
                    weight = raised * tl.load(group + {offset}) + tl.load(group + {all_lines} + {offset})
                    total{number} = tl.dot(weight.to({half}), x, total{number})
                """)
        writer.depth -= 1
        for number in range(len(self.offsets)):
            writer.add(f"total{number} = tl.trans(total{number})")


def write_product(writer: Writer, operation: Operation, tile: ProductTile) -> Launch:
    assert isinstance(operation.core, Product)
    product = (_WideningWriter if operation.core.weights.widened else _ProductWriter)(writer, operation, tile)
    writer.count_rows()
    writer.add(f"down, across = tl.cdiv(count, {tile.rows}), tl.cdiv({product.width}, {product.columns})")
    if tile.mode == "loops":
        writer.wait()
        tiles = f"tl.program_id(0), down * across * {product.parts}, tl.num_programs(0)"
        writer.add(f"for tile in tl.range({tiles}, flatten=True):")
        writer.depth += 1
        product.locate()
        product.multiply()
        product.load_vectors()
    else:
        writer.add(f"tile = tl.program_id(0)\nif tile >= down * across * {product.parts}:\n    return")
        product.locate()
        if tile.mode != "stores" and writer.setting.capability >= 90:
            product.prefetch()
        product.load_vectors()
        writer.wait()
        product.multiply()
    product.finish()
    programs = math.ceil(writer.setting.rows / tile.rows) * math.ceil(operation.width / product.columns) * tile.parts
    return writer.launch("product", programs, tile.warps, tile.stages)._replace(loops=tile.mode == "loops")
