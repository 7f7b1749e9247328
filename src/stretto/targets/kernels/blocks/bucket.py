"""A stack at the sizes of one bucket: its scratch memory, the tiles that it may use, and its launches with those."""

import math
from collections.abc import Hashable, Mapping, Sequence

from stretto.graph import sizes
from stretto.graph.sizes import Expr, Size
from stretto.targets.kernels.blocks import attention, packing, products
from stretto.targets.kernels.blocks.indices import claim_if
from stretto.targets.kernels.blocks.masks import key_masks, may_trim_keys, window_of
from stretto.targets.kernels.blocks.operations import Operations, Tile, aligned
from stretto.targets.kernels.blocks.rows import write_rows
from stretto.targets.kernels.blocks.schedule import Buffer, Operation, schedule
from stretto.targets.kernels.blocks.tiles import LIBRARY, AttentionTile, ProductTile, attention_tiles, product_tiles
from stretto.targets.kernels.blocks.values import Count, Product, Stack
from stretto.targets.kernels.blocks.writing import Setting, Table, Writer
from stretto.targets.kernels.kernel import ITEM_BYTES, Action, Clear, Launch
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.padding.capacity import capacity, narrowed, settled
from stretto.targets.tensorrt.step import Ranges

MAX_ELEMENTS = 2**31 - 1
"""Kernels count elements in 32 bits."""


class Blocks(Operations):
    """What all buckets of a stack share."""

    def __init__(self, stack: Stack, skips_padding: bool) -> None:
        super().__init__(schedule(stack))
        self.stack, self.needs = stack, packing.needs(stack, skips_padding)
        self.masks, self.windows = key_masks(stack), list(filter(None, dict.fromkeys(map(window_of, stack.attentions))))


class BlocksInBucket:
    def __init__(self, blocks: Blocks, ranges: Ranges, true: Sequence[Expr], capability: int, processors: int) -> None:
        """`true` are the sizes that a call writes for the bucket. Raises `Unclaimed` if the kernels cannot take it."""
        self.blocks, self._bucket, stack = blocks, narrowed(ranges), blocks.stack
        varying = [size if isinstance(self._within(size), Expr) else None for size in (stack.sequences, stack.length)]
        claim_if(all(size is None or size in true for size in varying))
        first, second = (None if size is None else true.index(size) for size in varying)
        self._true = first, second
        sequences, length = (capacity(self._within(size)) for size in (stack.sequences, stack.length))
        is_packed = blocks.needs is not None or self._true != (None, None)
        self.setting = Setting(capability, processors, sequences, length, is_packed, blocks.masks, self.shape_of)
        self.inputs, self.outputs = stack.inputs, tuple(output.tensor for output in stack.outputs)
        self.skips_rows = blocks.needs is not None
        claim_if(0 < self.setting.room * max(buffer.width for buffer in blocks.readers) <= MAX_ELEMENTS)
        claim_if(all(0 < math.prod(self.shape_of(tensor)) <= MAX_ELEMENTS for tensor in (*self.inputs, *self.outputs)))
        self.choices: list[Sequence[Tile]] = [
            product_tiles(first, self.setting, blocks.may_split(first))
            if isinstance(first.core, Product)
            else attention_tiles(first, self.setting)
            for first, *_ in blocks.kinds
        ]
        """For each kind of operation, the tiles that may suit it."""
        self.offsets, self.scratch_bytes = self._place_buffers()
        self._written: dict[Hashable, Action] = {}

    def _within(self, size: Size) -> Size:
        return settled(sizes.substitute(size, self._bucket))

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(capacity(self._within(size)) for size in tensor.shape)

    def _counts(self) -> list[Count]:
        return [matrix for matrix in self.blocks.stack.matrices if isinstance(matrix, Count)]

    def _place_buffers(self) -> tuple[dict[Hashable, int], int]:
        rows, counts = self.setting.room, self._counts()
        offsets: dict[Hashable, int] = {count: 16 * number for number, count in enumerate(counts)}
        end = aligned(16 * len(counts))
        sequences = self.setting.sequences
        numbers = {Table.COUNT: 1, Table.SPANS: 3 * sequences, Table.KEYS: 2 * sequences, Table.PLACES: 2 * rows}
        for table, count in [*numbers.items(), *((window, 2 * rows) for window in self.blocks.windows)]:
            offsets[table], end = end, end + aligned(4 * count)
        buffers, end = self.blocks.place_buffers(self.choices, rows, end)
        return offsets | buffers, end

    def _action(self, operation: Operation, tile: Tile | None, parts: Mapping[Buffer, int]) -> Action:
        writer = Writer(self.setting, operation, parts)
        if isinstance(tile, AttentionTile):
            return attention.write_attention(writer, operation, tile)
        if tile == LIBRARY:
            return products.on_library(operation, self.setting)
        if isinstance(tile, ProductTile):
            return products.write_product(writer, operation, tile)
        return write_rows(writer, operation)

    def actions(self, chosen: Sequence[Tile]) -> list[Action]:
        """With one tile for each kind."""
        actions = self.blocks.written(chosen, self._action, self._written)
        assert isinstance(actions[0], Launch)
        # Every later kernel may then read the table of rows before it waits.
        return [*self._preparation(), actions[0]._replace(overlaps=False), *actions[1:]]

    def _preparation(self) -> list[Action]:
        needs, counts = self.blocks.needs, self._counts()
        actions: list[Action] = [Clear(counts[0], 16 * len(counts))] if counts else []
        for tensor in (output.tensor for output in needs.zeroed) if needs else ():
            actions.append(Clear(tensor, math.prod(self.shape_of(tensor)) * ITEM_BYTES[tensor.dtype]))
        if self.setting.is_packed or self.setting.masks:
            actions.append(packing.write_spans(self.setting, self._true, needs, may_trim_keys(self.blocks.stack)))
        actions += [packing.write_places(self.setting)] if self.setting.is_packed else []
        return actions + [packing.write_reach(self.setting, window) for window in self.blocks.windows]
