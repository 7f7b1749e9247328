"""Decides which kernel computes each value.

A kernel computes all that its result is made of, back to what is in memory, and also stores what later kernels need
of that. If that takes in all the reads of a product or an attention, the work is done in that one's epilogue.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stretto.targets.kernels.blocks.indices import claim_if, whole
from stretto.targets.kernels.blocks.values import (
    Attention,
    Count,
    Matrix,
    Output,
    Product,
    Routed,
    Stack,
    Stored,
    Value,
    matrices_read,
    walk,
)

MAX_ACCUMULATORS = 2
"""A gate reads a product at two columns."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Scratch memory with a row for each token."""

    dtype: str
    width: int


@dataclass(frozen=True, eq=False)
class Operation:
    """The work of one kernel."""

    core: Product | Attention | Routed | None
    width: int
    results: tuple[tuple[Value, Buffer | Output | Count], ...]
    reads: dict[Value | Matrix, Buffer]
    """Where the values and the matrices that it needs lie."""
    own: tuple[Value, ...] = ()
    """Its reads of the core."""
    summed: int = 0
    """How many neighbouring columns each of its sums takes, if it has any."""
    prologue: "Operation | None" = None
    """The work along a row that makes a product's operand, if each program of the product repeats it."""

    @property
    def buffers(self) -> list[Buffer]:
        own = [target for _, target in self.results if isinstance(target, Buffer)]
        return own + self.prologue.buffers if self.prologue else own

    @property
    def is_bare(self) -> bool:
        """Whether it only stores its core."""
        return [value for value, _ in self.results] == [*self.own] and len(self.buffers) == 1


def _needs(matrix: Matrix | Output) -> list[Value]:
    if isinstance(matrix, Attention):
        return [matrix.queries, matrix.keys, matrix.values]
    return [] if isinstance(matrix, Product | Routed) else [matrix.value]


def _is_embedded(value: Value) -> bool:
    return any(x.function == "lookup" for x in walk([value]))


class _Scheduler:
    def __init__(self, stack: Stack) -> None:
        self.operations: list[Operation] = []
        self._held: dict[Value | Matrix, Buffer] = {}
        self._users: defaultdict[object, set[object]] = defaultdict(set)
        seen: set[Value] = set()
        for matrix in (*stack.matrices, *stack.outputs):
            for value in _needs(matrix):
                self._users[value].add(matrix)
            for value in walk(_needs(matrix), seen.__contains__):
                seen.add(value)
                for used in (*value.args, *matrices_read([value])):
                    self._users[used].add(value)

    def _formula(self, roots: Sequence[Value]) -> list[Value]:
        """What a kernel would compute, or load, for them."""
        return walk(roots, self._held.__contains__)

    def add_bare(self, core: Product | Attention | Routed) -> None:
        reads: dict[Value | Matrix, Buffer]
        reads = {x: self._held[x] for x in core.operands} if isinstance(core, Routed) else self._reads([], core)
        value, buffer = Value("read", (), (core, whole("c", core.width)), core.dtype), Buffer(core.dtype, core.width)
        self.operations.append(Operation(core, core.width, ((value, buffer),), reads, (value,)))
        self._held[core] = buffer

    def _reads(self, roots: Sequence[Value], core: Product | Attention | None) -> dict[Value | Matrix, Buffer]:
        """Schedules the products and attentions that have no kernel yet."""
        formula = self._formula([*roots, *(_needs(core) if core else [])])
        matrices = [m for m in matrices_read(x for x in formula if x not in self._held) if m is not core]
        for matrix in matrices:
            if isinstance(matrix, Product | Attention) and matrix not in self._held:
                self.add_bare(matrix)
        needed = [*formula, *matrices, *([core.operand] if isinstance(core, Product) else [])]
        return {item: self._held[item] for item in needed if item in self._held}

    def _core(self, computed: Sequence[Value], width: int, users: set[object]) -> Product | Attention | None:
        """The product or attention in whose epilogue all this can be done."""
        for matrix in matrices_read(computed):
            if isinstance(matrix, Product | Attention) and matrix not in self._held:
                reads = [x for x in computed if x.function == "read" and x.detail[0] is matrix]
                in_order = all(x.detail[1].terms == whole("c", width).terms for x in reads)
                alone = len(reads) == len(self._users[matrix]) and all(self._users[x] <= users for x in reads)
                most = MAX_ACCUMULATORS if isinstance(matrix, Product) else width == matrix.width
                if in_order and alone and len(reads) <= most and width % 16 == 0:
                    return matrix
        return None

    def add(self, root: Stored | Count | Output) -> None:
        held = self._held.get(root.value)
        if isinstance(root, Stored) and held and held.width == root.width:
            self._held[root] = held
            return
        computed = [value for value in self._formula([root.value]) if value not in self._held]
        sums = {value.detail for value in computed if value.function in ("row_sum", "row_max")}
        claim_if(len(sums) <= 1 and all(root.width % count == 0 for count in sums))
        users: set[object] = {root, *computed}
        core = None if sums else self._core(computed, root.width, users)
        own = tuple(value for value in computed if value.function == "read" and value.detail[0] is core)
        reads = self._reads([root.value], core)
        shared = [x for x in computed if x.args and (not x.is_given or _is_embedded(x)) and not self._users[x] <= users]
        kept = {x: Buffer(x.dtype, root.width) for x in [*shared, *([root.value] if isinstance(root, Stored) else [])]}
        results: list[tuple[Value, Buffer | Output | Count]] = [*kept.items()]
        if isinstance(root, Stored):
            self._held[root] = kept[root.value]
        else:
            results.append((root.value, root))
        self._held.update(kept.items())
        self.operations.append(Operation(core, root.width, tuple(results), reads, own, max(sums, default=0)))


def schedule(stack: Stack) -> list[Operation]:
    """In the order in which they run. Raises `Unclaimed` if some value fits no kernel."""
    scheduler = _Scheduler(stack)
    for root in (*stack.matrices, *stack.outputs):
        if isinstance(root, Stored | Count | Output):
            scheduler.add(root)
        elif isinstance(root, Routed):
            scheduler.add_bare(root)
    return scheduler.operations
