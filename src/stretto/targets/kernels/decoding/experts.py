"""The kernels for a mixture of experts. An *entry* is one choice of one token.

One kernel sorts the entries by expert, and two grouped products follow. Each reads only the chosen experts' weights.
"""

import math

from stretto.graph.experts import Gate
from stretto.targets.kernels.blocks.schedule import Operation
from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.values import Routed
from stretto.targets.kernels.blocks.writing import FORMULAS, Writer, dot, next_power_of_two
from stretto.targets.kernels.kernel import ITEM_BYTES, Launch

_ACTIVATIONS = {
    "silu": "g * " + FORMULAS["sigmoid"].format("(g * slope)"),
    "gelu": FORMULAS["gelu_erf"].format("g"),
    "gelu_tanh": FORMULAS["gelu_tanh"].format("g"),
    "relu": FORMULAS["relu"].format("g"),
    "relu_squared": "g * " + FORMULAS["relu"].format("g"),
}


def expert_tiles(routed: Routed, rows: int) -> list[ProductTile]:
    """With few entries for each expert, reading weights is all the work, and narrow tiles spread it over the GPU."""
    each = rows * routed.chosen / routed.experts
    if each <= 8:
        return [ProductTile(16, 32, 256, 4, 4), ProductTile(16, 64, 128, 4, 5), ProductTile(16, 16, 512, 4, 4)]
    return [ProductTile(32 if each <= 24 else 64, 64, 128, 4, 3)]


def _choice(writer: Writer, operation: Operation, routed: Routed) -> str:
    """The address of the entry's expert. That of its share is `routed.chosen` further."""
    routing = operation.reads[routed.operands[0]]
    row = f"entry // {routed.chosen} * {routing.width}"
    return f"{writer.pointer(routing, routing.dtype)} + {row} + entry % {routed.chosen}"


def write_sort(writer: Writer, operation: Operation) -> Launch:
    """A program for each expert, and one for the end of the last. It writes where the expert's entries start."""
    routed = operation.core
    assert isinstance(routed, Routed)
    entries = writer.setting.rows * routed.chosen
    writer.count_rows()
    writer.wait()
    writer.add(f"""
        expert, entry = tl.program_id(0), tl.arange(0, {next_power_of_two(max(entries, 32))})
        choice = tl.load({_choice(writer, operation, routed)}, entry < count * {routed.chosen}, -1.0)
        order = {writer.pointer(operation.buffers[0], "int32")}
        start, own = tl.sum(((choice >= 0) & (choice < expert)).to(tl.int32)), choice == expert
        tl.store(order + {entries} + expert, start)
        tl.store(order + start + tl.cumsum(own.to(tl.int32)) - 1, entry, own & (expert < {routed.experts}))
    """)
    return writer.launch("sort", routed.experts + 1, 1 if entries <= 256 else 8)


def _find_entries(writer: Writer, operation: Operation, routed: Routed, tile: ProductTile, tiles: int) -> None:
    """Neighbouring programs take the same columns, so that an expert's tiles find its weights in the cache."""
    writer.wait()
    writer.add(f"""
        order = {writer.pointer(operation.reads[routed.operands[1]], "int32")}
        each = tl.arange(0, {next_power_of_two(routed.experts)})
        starts = order + {writer.integer(writer.setting.rows * routed.chosen)} + each
        start, end = tl.load(starts, each < {routed.experts}, 0), tl.load(starts + 1, each < {routed.experts}, 0)
        tiles, most = tl.cdiv(end - start, {tile.rows}), {writer.integer(tiles)}
        within = tl.program_id(0) % most - (tl.cumsum(tiles) - tiles)
        own = (within >= 0) & (within < tiles)
        first, last = tl.sum(tl.where(own, start + within * {tile.rows}, 0)), tl.sum(tl.where(own, end, 0))
        if first >= last:
            return
        expert, line = tl.sum(tl.where(own, each, 0)).to(tl.int64), first + tl.arange(0, {tile.rows})[:, None]
        entry, column = tl.load(order + tl.minimum(line, last - 1)), tl.program_id(0) // most * {tile.columns}
        column += tl.arange(0, {tile.columns})[None, :]
    """)


def _write_gate(writer: Writer, gate: Gate) -> None:
    writer.add(f"slope, limit, shift = {', '.join(map(writer.number, gate[2:]))}")
    writer.add(f"g = tl.where(total0 > limit, limit, total0)\nresult = {_ACTIVATIONS[gate.activation]}")
    if gate.layout != "plain":
        writer.add(f"result *= {FORMULAS['clip'].format('total1', '-limit', 'limit')} + shift")


def write_grouped(writer: Writer, operation: Operation, tile: ProductTile) -> Launch:
    """The first product reads a row for each token, and the second a row for each entry. Both write the latter."""
    routed = operation.core
    assert isinstance(routed, Routed) and routed.weight
    (_, outputs, depth), chosen, gate, dtype = routed.weight.shape, routed.chosen, routed.gate, routed.dtype
    width, entries, step = routed.width // chosen, writer.setting.rows * chosen, tile.depth // ITEM_BYTES[dtype]
    tiles = (entries + min(routed.experts, entries) * (tile.rows - 1)) // tile.rows
    lines = {"plain": ["kept"], "halves": ["kept", f"(kept + {width})"], "interleaved": ["2 * kept", "(2 * kept + 1)"]}
    lines_read = lines[gate.layout if gate else "plain"]
    weight, is_turned = routed.weight.as_it_lies
    across, along = (1, outputs) if is_turned else (depth, 1)
    _find_entries(writer, operation, routed, tile, tiles)
    writer.add(f"""
        kept = {"column" if width % tile.columns == 0 else f"tl.minimum(column, {width - 1})"}
        term = tl.arange(0, {step})
        x = {writer.pointer(operation.reads[routed.operands[2]], dtype)} + entry // {chosen if gate else 1} * {depth}
        matrix = {writer.pointer(weight, dtype)} + expert * {outputs * depth} + term[:, None] * {along}
    """)
    for number in range(len(lines_read)):
        writer.add(f"total{number} = tl.zeros(({tile.rows}, {tile.columns}), tl.float32)")
    guards = [f", done + term[{axes}] < {depth}, 0.0" * bool(depth % step) for axes in ("None, :", ":, None")]
    writer.add(f"for done in range(0, {depth}, {step}):\n    a = tl.load(x + done + term[None, :]{guards[0]})")
    writer.depth += 1
    for number, line in enumerate(lines_read):
        b = f"tl.load(matrix + done * {along} + {line} * {across}{guards[1]})"
        writer.add(f"total{number} = {dot('a', b, f'total{number}', dtype)}")
    writer.depth -= 1
    for number, line in enumerate(lines_read if routed.bias else ()):
        bias = writer.pointer(routed.bias, dtype)
        writer.add(f"total{number} += tl.load({bias} + expert * {outputs} + {line}).to(tl.float32)")
    if gate:
        _write_gate(writer, gate)
    else:
        writer.add(f"result = total0 * tl.load({_choice(writer, operation, routed)} + {chosen})")
    stored = f"{writer.pointer(operation.buffers[0], dtype)} + entry * {width} + column"
    writer.add(f"tl.store({stored}, result, (line < last) & (column < {width}))")
    return writer.launch("experts", tiles * math.ceil(width / tile.columns), tile.warps, tile.stages)
