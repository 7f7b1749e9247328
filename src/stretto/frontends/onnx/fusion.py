"""Finds a log of summed exponentials that is written out. Step by step it overflows, or rounds to zero.

Log(ReduceSum(Exp(x)))    ->    ReduceLogSumExp(x)
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stretto.frontends.translation.blocks import Op


def fused(ops: Iterable[Op]) -> Iterator[Op]:
    makers: dict[int, Op] = {}

    def maker(op: Op | None, name: str) -> Op | None:
        found = makers.get(op.operands[0]) if op and op.operands else None
        return found if found and found.name == name else None

    for op in ops:
        makers.update(dict.fromkeys(op.results, op))
        total = maker(op, "ReduceSum") if op.name == "Log" else None
        if total and (powers := maker(total, "Exp")):
            operands = (*powers.operands, *total.operands[1:])
            yield replace(total, name="ReduceLogSumExp", operands=operands, results=op.results)
        else:
            yield op
