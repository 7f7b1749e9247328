"""Puts right what Paddle's rewrite of a legacy program leaves unlike a program that Paddle 3 saves.

A legacy branch is two blocks that each may run, and then a choice between their results:

    a = if(c) {A}; b = if(not c) {B}; y = select_input(cast(c), b, a)    ->    y = if(c) {A} else {B}
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stretto.frontends.paddle.program import Program
from stretto.frontends.translation.blocks import ABSENT, Block, Op

LEGACY = "legacy"
"""The attribute that marks each op of such a program."""
_SELECT = "pd_op.select_input"
_BEFORE_THE_START = -(2**31)


def modernized(program: Program) -> Program:
    return replace(program, body=_Modernizer(program.body).block(program.body))


class _Modernizer:
    def __init__(self, body: Block) -> None:
        self.makers = {value: op for op in body.walk() for value in op.results}
        self.new_ids = itertools.count(2**63)

    def block(self, block: Block) -> Block:
        ops = [new for op in block.ops for new in self.op(op)]
        while select := next((op for op in ops if op.name == _SELECT and len(op.operands) == 3), None):
            condition = self.source(select.operands[0], "pd_op.cast") or select.operands[0]
            start, end = self.span(ops, select.operands[0], condition)
            later = set(Block((), tuple(ops[end:]), block.results).free())
            ops[start:end] = self.branch(ops[start:end], select, condition, later)
        return replace(block, ops=tuple(ops))

    def op(self, op: Op) -> Iterator[Op]:
        op = replace(op, attributes=op.attributes | {LEGACY: True}, blocks=tuple(map(self.block, op.blocks)))
        bounds = [self.makers.get(value) for value in op.operands[2:4]] if op.name == "pd_op.strided_slice" else []
        if len(found := [made for made in bounds if made and made.name == "pd_op.full_int_array"]) == 2:
            # Going backwards, an end of -1 once meant that there is none.
            pairs = zip(found[0].attributes["value"], found[1].attributes["value"], strict=False)
            values = [_BEFORE_THE_START if end == -1 and step < 0 else end for end, step in pairs]
            yield (ends := replace(found[0], results=(next(self.new_ids),), attributes={"value": values}))
            op = replace(op, operands=(*op.operands[:2], *ends.results, *op.operands[3:]))
        yield op

    def source(self, value: int, name: str) -> int | None:
        """The bool that `value` is made from, if an op of that name makes it."""
        op = self.makers.get(value)
        return op.operands[0] if op and op.name == name and op.operands else None

    def sense(self, op: Op, condition: int) -> bool | None:
        """The value of `condition` at which `op` runs its first block, if it is one side of a branch on that."""
        if op.name != "pd_op.if" or not op.attributes.get("fake_false_branch"):
            return None
        tested = op.operands[0]
        return True if tested == condition else False if self.source(tested, "pd_op.logical_not") == condition else None

    def span(self, ops: Sequence[Op], mask: int, condition: int) -> tuple[int, int]:
        """From the branch's first side to its last choice."""
        choices = [index for index, op in enumerate(ops) if op.name == _SELECT and op.operands[0] == mask]
        sides = {self.sense(op, condition): index for index, op in enumerate(ops[: choices[0]])}
        return min(sides.get(sense, choices[0]) for sense in (True, False)), choices[-1] + 1

    def branch(self, ops: Sequence[Op], select: Op, condition: int, later: set[int]) -> list[Op]:
        made = {value: kind for op in ops for value, kind in zip(op.results, op.types, strict=True) if value in later}
        arms = tuple(self.arm(ops, select.operands[0], condition, holds, list(made)) for holds in (True, False))
        return [Op("pd_op.if", (condition,), tuple(made), tuple(made.values()), {LEGACY: True}, arms, select.layer)]

    def arm(self, ops: Sequence[Op], mask: int, condition: int, holds: bool, results: Sequence[int]) -> Block:
        """`ops` as they run where `condition` is known, with ids of their own."""
        renamed: dict[int, int] = {}
        kept: list[Op] = []

        def current(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(renamed.get(value, value) for value in values)

        def copied(op: Op) -> Op:
            blocks = tuple(Block(b.arguments, tuple(map(copied, b.ops)), current(b.results)) for b in op.blocks)
            operands = current(op.operands)
            renamed.update((value, next(self.new_ids)) for value in op.results if value != ABSENT)
            return replace(op, operands=operands, results=current(op.results), blocks=blocks)

        for op in ops:
            if (sense := self.sense(op, condition)) is not None:
                taken = op.blocks[sense != holds]
                kept += map(copied, taken.ops)
                renamed.update(zip(op.results, current(taken.results), strict=True))
            elif op.name == _SELECT and op.operands[0] == mask:
                renamed[op.results[0]] = current(op.operands)[1 + holds]
            else:
                kept.append(copied(op))
        return Block((), tuple(kept), current(results))
