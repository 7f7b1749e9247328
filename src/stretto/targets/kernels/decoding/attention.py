"""The kernel for attention over a cache. It reads only the keys that are in use, and that a window lets it see."""

import math

from stretto.targets.kernels.blocks.attention import add_to_softmax, lanes_of, start_softmax
from stretto.targets.kernels.blocks.schedule import Operation
from stretto.targets.kernels.blocks.tiles import AttentionTile
from stretto.targets.kernels.blocks.values import Attention, walk
from stretto.targets.kernels.blocks.writing import LOG2_E, Scope, Writer, dot
from stretto.targets.kernels.decoding.decoder import Decoder
from stretto.targets.kernels.decoding.tables import Shared, read_step
from stretto.targets.kernels.kernel import Launch

LEAST_TILES = 2
"""Of keys, for each of the programs that share a head."""


def _write_keys(writer: Writer, attention: Attention, tile: AttentionTile, is_own: bool) -> None:
    writer.add(f"for left in range(begin, end, {tile.keys}):")
    writer.depth += 1
    writer.add(f"others = left + tl.arange(0, {tile.keys})\nkey, present = others[None, :], others[None, :] < end")
    guard = "(others[:, None] < end)" + " & inside" * (lanes_of(attention) != attention.size)
    for name, (tensor, at) in (("k", attention.keys.detail), ("v", attention.values.detail)):
        _, room, width = writer.setting.shape_of(tensor)
        rows = f"(sequence * {writer.integer(room)} + others[:, None]) * {width}"
        address = f"{writer.pointer(tensor, tensor.dtype)} + {rows} + {writer.position(at, Scope(attention.width, {}))}"
        writer.add(f"{name} = tl.load({address}, {guard}, 0.0)")
    writer.add(f"raw = {dot('q', 'tl.trans(k)', 'None', attention.dtype)}")
    scope = Scope(attention.width, {"key": "present"}, head_size=attention.size)
    scope.names |= {value: "raw" for value in walk([attention.scores]) if value.function == "scores"}
    seen = "present & (key <= place)" if is_own else "present"
    writer.add(f"scores = tl.where({seen}, {writer.value(attention.scores, scope)}, -float('inf'))")
    add_to_softmax(writer, attention, is_masked=True)
    writer.depth -= 1


def _join_shares(writer: Writer, heads: int, lanes: int, most: int) -> None:
    """Each program that shares a head leaves its sums in memory. The last to arrive adds them up, and goes on alone."""
    writer.add(f"""
        if shares > 1:
            mine = {writer.pointer(Shared.PARTS, "float32")} + (row * {heads} + head) * {most * (lanes + 16)}
            tl.store(mine + share * {lanes + 16} + lane, mixed, live)
            tl.store(mine + share * {lanes + 16} + {lanes}, highest[:, None], live)
            tl.store(mine + share * {lanes + 16} + {lanes + 1}, total[:, None], live)
            tl.debug_barrier()
            arrivals = {writer.pointer(Shared.ARRIVALS, "int32")} + tl.program_id(0) // {most}
            is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == shares - 1
            live = live & is_last
            if is_last:
                tl.store(arrivals, 0)
                peak = tl.full(row.shape, -float('inf'), tl.float32)
                for other in tl.static_range({most}):
                    at, there = mine + other * {lanes + 16}, other < shares
                    peak = tl.maximum(peak, tl.load(at + {lanes}, there, -float('inf'), volatile=True))
                peak = tl.where(peak == -float('inf'), 0.0, peak)
                mixed, summed = tl.zeros(mixed.shape, tl.float32), tl.zeros(row.shape, tl.float32)
                for other in tl.static_range({most}):
                    at, there = mine + other * {lanes + 16}, other < shares
                    scale = tl.exp2((tl.load(at + {lanes}, there, -float('inf'), volatile=True) - peak) * {LOG2_E})
                    summed += scale * tl.load(at + {lanes + 1}, there, 0.0, volatile=True)
                    mixed += scale * tl.load(at + lane, there, 0.0, volatile=True)
                total = tl.sum(summed, 1)
    """)


def write_attention(
    writer: Writer, decoder: Decoder, operation: Operation, tile: AttentionTile, sequences: int, shares: int
) -> Launch:
    """There are at most so many `sequences`. With few queries, up to `shares` programs share the keys of a head."""
    attention = operation.core
    assert isinstance(attention, Attention)
    size, heads, lanes = attention.size, attention.width // attention.size, lanes_of(attention)
    read_step(writer)
    writer.add(f"""
        share, head = tl.program_id(0) % {shares}, tl.program_id(0) // {shares} % {heads}
        block, blocks = tl.program_id(0) // {shares * heads}, tl.cdiv(new, {tile.queries})
        origin, sequence, top = head * {size}, block // blocks, (blocks - 1 - block % blocks) * {tile.queries}
    """)
    if attention in decoder.own:
        window = writer.integer(decoder.own[attention] or 2**30)
        writer.add(f"begin = tl.maximum(first + top + 1 - {window}, 0)")
        writer.add(f"end = first + tl.minimum(top + {tile.queries}, new)")
    else:
        writer.add("begin, end = 0, source")
    if shares > 1:
        writer.add(f"""
            each = tl.maximum(tl.cdiv(end - begin, {shares * tile.keys}), {LEAST_TILES}) * {tile.keys}
            shares, begin = tl.cdiv(end - begin, each), begin + share * each
            end = tl.minimum(end, begin + each)
        """)
    writer.add(f"""
        if (sequence >= sequences) | (begin >= end):
            return
        own = top + tl.arange(0, {tile.queries})[:, None]
        live, own = own < new, tl.minimum(own, new - 1)
        row, place, lane = sequence * new + own, first + own, tl.arange(0, {lanes})[None, :]
        column, inside = origin + lane, lane < {size}
    """)
    masks = {"column": "inside"} if lanes != size else {}
    start_softmax(writer, attention, tile, masks)
    _write_keys(writer, attention, tile, attention in decoder.own)
    if shares > 1:
        _join_shares(writer, heads, lanes, shares)
    writer.add("result = mixed * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None]")
    writer.store_results(Scope(attention.width, masks, dict.fromkeys(operation.own, "result"), size))
    return writer.launch(
        "attention", blocks_of(writer.setting.rows, sequences, tile) * heads * shares, tile.warps, tile.stages
    )


def blocks_of(rows: int, sequences: int, tile: AttentionTile) -> int:
    """The most tiles of queries that there can be, as no tile has those of two sequences."""
    sequences = min(sequences, rows)
    return sequences + math.floor((rows - sequences) / tile.queries)
