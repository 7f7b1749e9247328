"""The kernel for attention. A program takes some queries of one head, and keeps a running softmax over the keys."""

import math

from stretto.targets.kernels.blocks.indices import Position, whole
from stretto.targets.kernels.blocks.masks import when_open, window_of
from stretto.targets.kernels.blocks.schedule import Operation
from stretto.targets.kernels.blocks.tiles import AttentionTile, suits_copy_engine
from stretto.targets.kernels.blocks.values import Attention, Value, walk
from stretto.targets.kernels.blocks.writing import LOG2_E, TYPES, Scope, Table, Writer, dot, next_power_of_two
from stretto.targets.kernels.kernel import Launch, Tiled


def lanes_of(attention: Attention) -> int:
    return next_power_of_two(max(attention.size, 16))


def start_softmax(writer: Writer, attention: Attention, tile: AttentionTile, masks: dict[str, str]) -> None:
    """Waits for the queries `q`, and starts `highest`, `total` and `mixed`."""
    writer.wait([attention.queries], scope := Scope(attention.width, masks, head_size=attention.size))
    queries = writer.value(attention.queries, scope)
    writer.add(f"""
        q = tl.where(live & inside, {queries}, 0.0).to({TYPES[attention.dtype][1]})
        highest, total = tl.full(({tile.queries},), -float('inf'), tl.float32), tl.zeros(({tile.queries},), tl.float32)
        mixed = tl.zeros(({tile.queries}, {lanes_of(attention)}), tl.float32)
    """)


def add_to_softmax(writer: Writer, attention: Attention, is_masked: bool, scale: str = "1.0") -> None:
    """Takes `scores` times a positive `scale`, and their values `v`, into `highest`, `total` and `mixed`."""
    exponent = f"scores * ({scale} * {LOG2_E}) - shift[:, None] * {LOG2_E}"
    if is_masked:  # A mask may hold numbers so large that multiplying them first would spoil their difference.
        exponent = f"(scores * {scale} - shift[:, None]) * {LOG2_E}"
    writer.add(f"""
        higher = tl.maximum(highest, tl.max(scores, 1) * {scale})
        shift = tl.where(higher == -float('inf'), 0.0, higher)
        weights, fade = tl.exp2({exponent}), tl.exp2((highest - shift) * {LOG2_E})
        total, highest = total * fade + tl.sum(weights, 1), higher
        mixed = {dot("weights.to(v.dtype)", "v", "mixed * fade[:, None]", attention.dtype)}
    """)


def _only_scale(scores: Value, scope: Scope) -> float | None:
    """If the scores are just the products times a positive number, which then need not multiply each of them."""
    if scores.function == "sum" and scope.names.get(scores.args[1]) == "0.0":
        return _only_scale(scores.args[0], scope)
    if [x.function for x in (scores, *scores.args)] != ["prod", "scores", "number"]:
        return None
    return float(scale) if 0 < (scale := scores.args[1].detail) < math.inf else None


def _lies_by_heads(matrix: Tiled, at: Position, size: int) -> bool:
    """Whether the GPU's copy engine can fetch the keys of one head."""
    (lowest, step), *others = at.terms
    is_dense = at.variables == {"c"} and (lowest.unit, step, lowest.extent % size) == (1, 1, 0)
    is_aligned = not any(number % 8 for number in (at.offset, *(step for _, step in others)))
    return is_dense and is_aligned and suits_copy_engine(matrix)


def _write_keys(writer: Writer, operation: Operation, tile: AttentionTile, keys: str, masks_keys: bool) -> None:
    """One loop, from the first of `keys` to the second. Unless it `masks_keys`, all of them are there and open."""
    attention = operation.core
    assert isinstance(attention, Attention)
    ragged = {"column": "inside"} if lanes_of(attention) != attention.size else {}
    writer.add(f"for left in range({keys}, {tile.keys}):")
    writer.depth += 1
    writer.add(f"""
        others = left + tl.arange(0, {tile.keys})
        key, present = first + others[None, :], others[None, :] < length
    """)
    masks = [*ragged.values(), *["(others[:, None] < length)"] * masks_keys]
    guard = f", {' & '.join(masks)}, 0.0" if masks else ""
    for name, read in (("k", attention.keys), ("v", attention.values)):
        if read in operation.reads:
            buffer, at = operation.reads[read], whole("c", operation.reads[read].width)
        else:
            buffer, at = operation.reads[read.detail[0]], read.detail[1]
        matrix = Tiled(buffer, buffer.dtype, writer.setting.room, buffer.width)
        if tile.copies and not masks and _lies_by_heads(matrix, at, attention.size):
            head = writer.position(at, Scope(attention.width, {})).replace("column", "origin")
            writer.add(f"{name} = {writer.tiled(matrix, tile.keys, attention.size)}.load([start + left, {head}])")
        else:
            address = writer.address(buffer, at, Scope(attention.width, {}), "(start + others[:, None])")
            writer.add(f"{name} = tl.load({address}{guard})")
    writer.add("raw = tl.dot(q, tl.trans(k))")
    terms = walk([attention.scores])
    scope = Scope(attention.width, {"key": "present"} if masks_keys else {}, head_size=attention.size)
    scope.names |= {value: "raw" for value in terms if value.function == "scores"}
    scope.names |= {} if masks_keys else {mask: when_open(mask) for mask in writer.setting.masks}
    is_masked = any(value.function in ("outside", "select") and value not in scope.names for value in terms)
    scale = _only_scale(attention.scores, scope)
    writer.add(f"scores = {'raw' if scale else writer.value(attention.scores, scope)}")
    if masks_keys:
        seen = "present & (others[None, :] <= own)" if attention.causal else "present"
        writer.add(f"scores = tl.where({seen}, scores, -float('inf'))")
    add_to_softmax(writer, attention, is_masked, writer.number(scale) if scale else "1.0")
    writer.depth -= 1


def write_attention(writer: Writer, operation: Operation, tile: AttentionTile) -> Launch:
    attention = operation.core
    assert isinstance(attention, Attention)
    setting, size, heads = writer.setting, attention.size, attention.width // attention.size
    lanes, blocks = lanes_of(attention), math.ceil(setting.length / tile.queries)
    count = writer.integer(blocks)
    # The last queries of a causal sequence take longest, so they start first.
    writer.add(f"""
        top = ({count} - 1 - tl.program_id(0) % {count}) * {tile.queries}
        origin, sequence = tl.program_id(0) // {count} % {heads} * {size}, tl.program_id(0) // {count} // {heads}
    """)
    if setting.is_packed:
        writer.add(f"""
            span = {writer.pointer(Table.SPANS, "int32")} + 3 * sequence
            start, first, length = tl.load(span), tl.load(span + 1), tl.load(span + 2)
            if top >= length:
                return
        """)
    else:
        writer.add(f"length = {writer.integer(setting.length, hints=True)}\nstart, first = sequence * length, 0")
    writer.add(f"""
        own = top + tl.arange(0, {tile.queries})[:, None]
        live, row, place = own < length, start + tl.minimum(own, length - 1), first + tl.minimum(own, length - 1)
        lane = tl.arange(0, {lanes})[None, :]
        column, inside = origin + lane, lane < {size}
    """)
    keys = f"{writer.pointer(Table.KEYS, 'int32')} + 2 * sequence" if setting.masks else ""
    writer.add(f"clear, end = tl.load({keys}), tl.load({keys} + 1)" if keys else "clear, end = length, length")
    if attention.causal:
        writer.add(f"clear, end = tl.minimum(clear, top), tl.minimum(end, top + {tile.queries})")
    writer.add("begin = 0")
    if window := window_of(attention):
        reach = f"{writer.pointer(window, 'int32')} + 2 * place"
        reach += f" + 2 * sequence * {writer.integer(setting.length)}" if window.is_per_sequence else ""
        writer.add(f"""
            begin = tl.maximum(tl.min(tl.load({reach})) - first, 0) // {tile.keys} * {tile.keys}
            end = tl.minimum(end, tl.max(tl.load({reach} + 1)) - first)
            clear = tl.maximum(begin, tl.minimum(clear, end + {tile.keys - 1}))
        """)
    masks = {"column": "inside"} if lanes != size else {}
    start_softmax(writer, attention, tile, masks)
    writer.add(f"edge = clear // {tile.keys} * {tile.keys}")
    is_even = not (setting.is_packed or setting.masks or attention.causal or setting.length % tile.keys)
    if tile.two_loops and not is_even:
        _write_keys(writer, operation, tile, "begin, edge", masks_keys=False)
        _write_keys(writer, operation, tile, "edge, end", masks_keys=True)
    else:
        _write_keys(writer, operation, tile, "begin, end", masks_keys=not is_even)
    writer.add("result = mixed * (1.0 / total)[:, None]")
    writer.store_results(Scope(attention.width, masks, dict.fromkeys(operation.own, "result"), size))
    return writer.launch("attention", blocks * heads * setting.sequences, tile.warps, tile.stages, tile.registers)
