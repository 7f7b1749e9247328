"""The operations of a stack as a whole: which of them are alike, and where their buffers lie."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.tiles import ProductTile
from stretto.targets.kernels.blocks.values import Attention, Routed, walk
from stretto.targets.kernels.kernel import ITEM_BYTES, Action
from stretto.targets.tensorrt.execution import ALIGNMENT

Tile: TypeAlias = tuple[int | str, ...]
"""One of the kinds of tile, each of which is a named tuple."""
Write: TypeAlias = Callable[[Operation, Tile | None, Mapping[Buffer, int]], Action]
"""It is also told which of the operation's buffers hold partial sums, and how many."""


def aligned(size: int) -> int:
    return (size // ALIGNMENT + 1) * ALIGNMENT


class Operations:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self.readers: defaultdict[Buffer, list[Operation]] = defaultdict(list)
        for operation in operations:
            for buffer in operation.reads.values():
                self.readers[buffer].append(operation)
        alike = defaultdict(list)
        for operation in operations:
            if operation.core:
                alike[self._form(operation)].append(operation)
        self.kinds = list(alike.values())
        """The products and attentions, by what decides their speed. All of one kind get the same tile."""

    def may_split(self, operation: Operation) -> bool:
        readers = self.readers.get(operation.buffers[0]) if operation.is_bare else None
        return bool(readers) and not any(reader.core for reader in readers or ())

    def _form(self, operation: Operation) -> Hashable:
        if isinstance(core := operation.core, Attention):
            return core.width, core.size, core.causal, tuple(value.function for value in walk([core.scores]))
        if isinstance(core, Routed):
            return core.experts, core.chosen, core.dtype, core.weight and core.weight.shape
        assert core
        operand, stored = core.operand, tuple(buffer.dtype for buffer in operation.buffers)
        shape = operation.width, operand.width, operand.value.dtype, len(operation.own)
        widened = core.weights.widened
        return *shape, widened and (widened.bits, widened.group), stored, operation.is_bare, self.may_split(operation)

    def place_buffers(self, choices: Sequence[Sequence[Tile]], rows: int, end: int) -> tuple[dict[Hashable, int], int]:
        """From `end` on. A buffer takes over the memory of one of its size that has been read for the last time."""
        parts = {
            operation: max(getattr(tile, "parts", 1) for tile in tiles)
            for kind, tiles in zip(self.kinds, choices, strict=True)
            for operation in kind
        }
        offsets: dict[Hashable, int] = {}
        free: defaultdict[int, list[int]] = defaultdict(list)
        held: dict[Buffer, int] = {}
        for operation in self.operations:
            for buffer in operation.buffers:
                each = 4 * parts[operation] if parts.get(operation, 1) > 1 else ITEM_BYTES[buffer.dtype]
                held[buffer] = size = aligned(rows * buffer.width * each)
                offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)
            for buffer in [x for x in held if self.readers.get(x, [operation])[-1] is operation]:
                free[held.pop(buffer)].append(offsets[buffer])
        return offsets, end

    def written(self, chosen: Sequence[Tile], write: Write, known: dict[Hashable, Action]) -> list[Action]:
        """With one tile for each kind. What has been written before is `known`."""
        tiles = {operation: tile for kind, tile in zip(self.kinds, chosen, strict=True) for operation in kind}
        split = {x.buffers[0]: t.parts for x, t in tiles.items() if isinstance(t, ProductTile) and t.parts > 1}
        actions = []
        for operation in self.operations:
            parts = {buffer: split[buffer] for buffer in operation.reads.values() if buffer in split}
            if (key := (operation, tiles.get(operation), *parts.items())) not in known:
                known[key] = write(operation, tiles.get(operation), parts)
            actions.append(known[key])
        return actions
