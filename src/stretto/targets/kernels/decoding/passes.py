"""A pass runs some number of new tokens through a decoder: its scratch memory, its tiles and its launches."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from stretto.targets.kernels.blocks.attention import lanes_of
from stretto.targets.kernels.blocks.operations import Operations, Tile, aligned
from stretto.targets.kernels.blocks.products import write_product
from stretto.targets.kernels.blocks.rows import write_rows
from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.tiles import LIBRARY, AttentionTile, ProductTile, VectorTile, product_tiles
from stretto.targets.kernels.blocks.values import Attention, Count, Output, Product, Routed
from stretto.targets.kernels.blocks.writing import MAX_PARTS, Setting, Table, Writer
from stretto.targets.kernels.decoding.attention import write_attention
from stretto.targets.kernels.decoding.decoder import Decoder
from stretto.targets.kernels.decoding.experts import expert_tiles, write_grouped, write_sort
from stretto.targets.kernels.decoding.tables import Shared, write_tables
from stretto.targets.kernels.decoding.vectors import vector_tiles, with_prologues, write_vector
from stretto.targets.kernels.kernel import ITEM_BYTES, Action, Clear, Launch
from stretto.targets.tensorrt.layers.graph import Tensor


class Kind(NamedTuple):
    rows: int
    """The most tokens, over all sequences."""
    gives_logits: bool
    """If not, it stops once it has written the cache."""


KINDS = (*(Kind(rows, True) for rows in (1, 16, 64, 256)), *(Kind(rows, False) for rows in (128, 512, 2048)))
SHARES = {1: 8, 16: 4}
"""By a pass's rows, how many programs may share the keys of one head."""
FEW_ROWS = 16


def _thin_tiles(operation: Operation, processors: int, may_split: bool) -> list[ProductTile]:
    """Narrow, so that there are enough programs to keep the GPU's memory busy."""
    assert isinstance(operation.core, Product)
    row_bytes = operation.core.operand.width * ITEM_BYTES[operation.core.operand.value.dtype]

    def tile(columns: int, depth: int, stages: int) -> ProductTile:
        programs = math.ceil(operation.width * len(operation.own) / columns)
        splits = (n for n in range(MAX_PARTS, 1, -1) if row_bytes % (n * depth) == 0 and programs * n <= 4 * processors)
        return ProductTile(FEW_ROWS, columns, depth, 4, stages, next(splits, 1) if may_split else 1)

    return [tile(32, 256, 5), tile(64, 256, 4), tile(32, 512, 3)]


def _attention_tiles(attention: Attention, kind: Kind) -> list[AttentionTile]:
    key_bytes = lanes_of(attention) * ITEM_BYTES[attention.dtype]
    keys = min(max((16 << 10) // key_bytes // (2 if attention.dtype == "float32" else 1), 16), 128)
    if not kind.gives_logits:
        return [AttentionTile(64 if key_bytes <= 256 else 32, min(keys, 64), 4, 2)]
    return [AttentionTile(16, keys, 4, 2), AttentionTile(16, keys, 8, 2)]


class Pass(Operations):
    def __init__(self, decoder: Decoder, kind: Kind, capability: int, processors: int) -> None:
        operations = list(decoder.operations)
        while not kind.gives_logits and not any(isinstance(target, Output) for _, target in operations[-1].results):
            operations.pop()
        super().__init__(with_prologues(operations) if kind.rows == 1 else operations)
        self.decoder, self.kind, self._shares = decoder, kind, SHARES.get(kind.rows, 1)
        self._setting = Setting(capability, processors, 1, kind.rows, True, (), lambda _: (), joins_weights=False)
        self._counts = [target for x in self.operations for _, target in x.results if isinstance(target, Count)]
        self.choices = [self._tiles(first) for first, *_ in self.kinds]
        """For each kind of operation, the tiles that may suit it, the likeliest first."""
        self.offsets, self.scratch_bytes = self._place()

    def _tiles(self, operation: Operation) -> Sequence[Tile]:
        rows, may_split = self.kind.rows, self.may_split(operation)
        if isinstance(core := operation.core, Routed):
            return expert_tiles(core, rows)[: None if core.weight else 1]
        if not isinstance(core, Product):
            assert core
            return _attention_tiles(core, self.kind)
        if operation.prologue or (rows == 1 and vector_tiles(operation)):
            return vector_tiles(operation)
        if rows <= FEW_ROWS and not core.weights.widened:
            return _thin_tiles(operation, self._setting.processors, may_split)
        # The copy engine cannot read several matrices as one.
        tiles = (
            x._replace(mode="pointers") for x in product_tiles(operation, self._setting, may_split) if x != LIBRARY
        )
        return list(dict.fromkeys(tiles))

    def _place(self) -> tuple[dict[Hashable, int], int]:
        offsets: dict[Hashable, int] = {count: 16 * number for number, count in enumerate(self._counts)}
        end, room = aligned(16 * len(self._counts)), self._setting.room
        attentions = [x.core for x in self.operations if isinstance(x.core, Attention) and self._shares > 1]
        heads = max((x.width // x.size for x in attentions), default=0) * self.kind.rows
        parts = heads * self._shares * (max(map(lanes_of, attentions), default=0) + 16)
        for table, numbers in {
            Table.COUNT: 1,
            Table.PLACES: 2 * room,
            Shared.ARRIVALS: heads,
            Shared.PARTS: parts,
        }.items():
            offsets[table], end = end, end + aligned(4 * numbers)
        buffers, end = self.place_buffers(self.choices, room, end)
        return offsets | buffers, end

    def _action(self, setting: Setting, operation: Operation, tile: Tile | None, parts: Mapping[Buffer, int]) -> Action:
        writer = Writer(setting, operation, parts)
        if isinstance(operation.core, Routed):
            assert isinstance(tile, ProductTile)
            return write_grouped(writer, operation, tile) if operation.core.weight else write_sort(writer, operation)
        if isinstance(tile, AttentionTile):
            sequences = setting.shape_of(self.decoder.tokens)[0]
            return write_attention(writer, self.decoder, operation, tile, sequences, self._shares)
        if isinstance(tile, VectorTile):
            return write_vector(writer, operation, tile)
        return (
            write_product(writer, operation, tile) if isinstance(tile, ProductTile) else write_rows(writer, operation)
        )

    def actions(
        self, chosen: Sequence[Tile], shape_of: Callable[[Tensor], tuple[int, ...]], known: dict[Hashable, Action]
    ) -> list[Action]:
        """With one tile for each kind, on tensors of those shapes. `known` has what was written for them before."""
        setting = replace(self._setting, shape_of=shape_of)
        first, *rest = self.written(chosen, partial(self._action, setting), known)
        assert isinstance(first, Launch)
        # The counts of infinities and of arrivals come first. Every later kernel may read the tables before it waits.
        cleared = Clear(self._counts[0] if self._counts else Table.COUNT, self.offsets[Shared.PARTS])
        return [cleared, write_tables(setting), first._replace(overlaps=False), *rest]
