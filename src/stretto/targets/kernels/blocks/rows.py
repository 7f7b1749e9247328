"""The kernel for work along a row: norms with their residual, rotary embeddings, and copies in and out."""

import math

from stretto.targets.kernels.blocks.schedule import Operation
from stretto.targets.kernels.blocks.writing import Scope, Writer, next_power_of_two
from stretto.targets.kernels.kernel import Launch

ELEMENTS = 1024
"""What a program takes at least: 16 bytes of each half tensor for each thread of four warps."""


def write_rows(writer: Writer, operation: Operation) -> Launch:
    width = operation.width
    group = operation.summed or (math.gcd(width, ELEMENTS) if width % 64 == 0 else min(width, ELEMENTS))
    columns, groups = next_power_of_two(group), math.ceil(width / group)
    rows = max(ELEMENTS // columns, 1)
    writer.count_rows()
    writer.add(f"""
        top = tl.program_id(0) // {groups} * {rows}
        if top >= count:
            return
        row = top + tl.arange(0, {rows})[:, None]
        live, row = row < count, tl.minimum(row, count - 1)
        lane = tl.arange(0, {columns})[None, :]
        column = tl.program_id(0) % {groups} * {group} + lane
        inside = (lane < {group}) & (column < {width})
    """)
    writer.find_tokens()
    scope = Scope(width, {"column": "inside"} if groups * columns > width else {})
    writer.wait([value for value, _ in operation.results], scope)
    writer.store_results(scope)
    warps = min(max(4, rows * columns // 512), 16)
    return writer.launch("norm" if operation.summed else "rows", math.ceil(writer.setting.rows / rows) * groups, warps)
