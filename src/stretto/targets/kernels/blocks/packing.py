"""Packs the tokens that can reach a result into consecutive rows, so that no kernel works on padding.

A token reaches another only as a key. So it can be left out if every attention's mask closes its key, and no output
needs its row. Each sequence keeps the span from its first such token to its last, which the GPU finds at each call.
"""

from dataclasses import dataclass

from stretto.targets.kernels.blocks.masks import CLOSED, Window, is_float, key_masks
from stretto.targets.kernels.blocks.values import Count, Output, Stack, Value, variables
from stretto.targets.kernels.blocks.writing import Scope, Setting, Table, Writer
from stretto.targets.kernels.kernel import Launch

_BLOCK = 256


def _factor(output: Output) -> Value | None:
    """A given number for each token, where the output is zero wherever that is."""
    value = output.value
    while value.function == "cast":
        value = value.args[0]
    zeroed = value.function == "select" and (value.args[2].function, value.args[2].detail) == ("number", 0)
    candidates = value.args if value.function == "prod" else value.args[:1] if zeroed else ()
    return next((x for x in candidates if x.is_given and "s" in variables(x) and "c" not in variables(x)), None)


@dataclass(frozen=True)
class Needs:
    """The tokens that a stack's outputs need: where a factor is not zero, and at some fixed places."""

    factors: tuple[Value, ...]
    places: tuple[range, ...]
    zeroed: tuple[Output, ...]
    """The outputs that must be zero at the tokens that are left out."""


def needs(stack: Stack, skips_padding: bool) -> Needs | None:
    """None if any token may be needed. If it `skips_padding`, outputs are not needed where keys are closed."""
    factors = {output: _factor(output) for output in stack.outputs if output.places is None}
    proved = None not in factors.values() and not any(isinstance(matrix, Count) for matrix in stack.matrices)
    if not key_masks(stack) or not (proved or skips_padding):
        return None
    places = tuple(output.places for output in stack.outputs if output.places is not None)
    return Needs(tuple(filter(None, factors.values())), places, tuple(factors))


def write_spans(setting: Setting, true: tuple[int | None, int | None], found: Needs | None, trims: bool) -> Launch:
    """`true` says where the true count and length of the sequences are among the sizes, unless they are fixed.

    A token whose own key is closed may see no open key, and then its softmax takes in the closed ones. So if such a
    token is needed, its sequence is kept whole, and so is a sequence with no open key.
    """
    writer, masks = Writer(setting), setting.masks
    for name, at, most in zip(("sequences", "length"), true, (setting.sequences, setting.length), strict=True):
        size = writer.integer(most) if at is None else f"tl.load({writer.pointer(Table.SIZES, 'int64', at)})"
        writer.add(f"{name} = tl.cast({size}, tl.int32)")
    writer.add("""
        sequence = tl.program_id(0)
        length = tl.where(sequence < sequences, length, 0)
        first, end = length * 0, length
    """)

    def scan(start: str) -> tuple[Scope, list[str]]:
        writer.add(f"for left in range({start}, length, {_BLOCK}):")
        writer.depth += 1
        writer.add(f"place = left + tl.arange(0, {_BLOCK})\nkey, real = place, place < length")
        scope = Scope(1, {"place": "real", "key": "real"})
        return scope, [writer.value(mask, scope) for mask in masks]

    if masks:
        writer.add("low, high, opened, doubtful = length, length * 0, length * 0, length * 0")
        scope, names = scan("0")
        opens = [f"(({x} <= {CLOSED}) == 0)" if is_float(m) else x for m, x in zip(masks, names, strict=True)]
        wanted = [f"({writer.value(factor, scope)} != 0)" for factor in (found.factors if found else ())]
        for places in found.places if found else ():
            wanted.append(f"((place >= {writer.integer(places.start)}) & (place < {writer.integer(places.stop)}))")
        writer.add(f"""
            wanted, is_open = real & ({" | ".join(wanted or ["(place < 0)"])}), real & {" & ".join(opens)}
            kept = real & ({" | ".join(opens)})
            low = tl.minimum(low, tl.min(tl.where(kept, place, length)))
            high = tl.maximum(high, tl.max(tl.where(kept, place + 1, 0)))
            opened += tl.sum(is_open.to(tl.int32))
            doubtful += tl.sum((wanted & (is_open == 0)).to(tl.int32))
        """)
        writer.depth -= 1
        writer.add("high = tl.where(opened == 0, length, high)")
        if found:
            writer.add("is_whole = (opened == 0) | (doubtful > 0)")
            writer.add("first, end = tl.where(is_whole, 0, low), tl.where(is_whole, length, high)")
        writer.add("clear = end" if trims else "clear, high = end, end")
        _, names = scan("first")
        plain = " & ".join(f"({x} == 0.0)" if is_float(m) else x for m, x in zip(masks, names, strict=True))
        writer.add(f"clear = tl.minimum(clear, tl.min(tl.where({plain}, length, place)))")
        writer.depth -= 1
        keys = writer.pointer(Table.KEYS, "int32")
        writer.add(f"tl.store({keys} + 2 * sequence, clear - first)\ntl.store({keys} + 2 * sequence + 1, high - first)")
    writer.add(f"""
        span = {writer.pointer(Table.SPANS, "int32")} + 3 * sequence
        tl.store(span + 1, first)
        tl.store(span + 2, end - first)
    """)
    return writer.launch("spans", setting.sequences, 2)._replace(overlaps=False)


def write_places(setting: Setting) -> Launch:
    writer = Writer(setting)
    spans, places = writer.pointer(Table.SPANS, "int32"), writer.pointer(Table.PLACES, "int32")
    writer.wait()
    writer.add(f"""
        sequence = tl.program_id(0)
        first, length = tl.load({spans} + 3 * sequence + 1), tl.load({spans} + 3 * sequence + 2)
        start = length * 0
        for left in range(0, sequence, {_BLOCK}):
            earlier = left + tl.arange(0, {_BLOCK})
            start += tl.sum(tl.load({spans} + 3 * earlier + 2, earlier < sequence, 0))
        tl.store({spans} + 3 * sequence, start)
        tl.store({writer.pointer(Table.COUNT, "int32")}, start + length, sequence == tl.num_programs(0) - 1)
        for left in range(0, length, {_BLOCK}):
            own = left + tl.arange(0, {_BLOCK})
            tl.store({places} + 2 * (start + own), sequence, own < length)
            tl.store({places} + 2 * (start + own) + 1, first + own, own < length)
    """)
    return writer.launch("places", setting.sequences, 2)


def write_reach(setting: Setting, window: Window) -> Launch:
    """For each query, the first key that its window holds, and the one after the last."""
    writer = Writer(setting)
    length = writer.integer(setting.length)
    writer.wait()
    writer.add(f"""
        sequence, place = tl.program_id(0) // {length}, tl.program_id(0) % {length}
        low, high = place * 0 + {length}, place * 0
        for left in range(0, {length}, {_BLOCK}):
            key = left + tl.arange(0, {_BLOCK})
            real = key < {length}
    """)
    writer.depth += 1
    writer.add(f"""
        is_open = real & ({writer.value(window.mask, Scope(1, {"key": "real"}))} == {window.when_open:d})
        low = tl.minimum(low, tl.min(tl.where(is_open, key, {length})))
        high = tl.maximum(high, tl.max(tl.where(is_open, key + 1, 0)))
    """)
    writer.depth -= 1
    reach = f"{writer.pointer(window, 'int32')} + 2 * tl.program_id(0)"
    writer.add(f"tl.store({reach}, low)\ntl.store({reach} + 1, high)")
    return writer.launch("reach", setting.rows if window.is_per_sequence else setting.length, 2)
