"""A counting sort of rows by expert, on the GPU. It is stable, and uses no atomics.

There is one program for each chunk of the rows and each expert, and one more expert for the rows that have none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK, COUNTS = 4096, 256
"""How many rows a program takes, and how many chunks' counts it reads at a time."""


@triton.jit
def _chunk(choices, rows, EXPERTS: tl.constexpr, CHUNK: tl.constexpr):
    row = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    choice = tl.load(choices + row, mask=row < rows, other=0).to(tl.int64)
    return row, tl.where((row < rows) & (choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)


@triton.jit(do_not_specialize=["rows"])
def count_rows(choices, below, rows, EXPERTS: tl.constexpr, CHUNK: tl.constexpr):
    """`below[expert, chunk]` is how many of the chunk's rows go to earlier experts."""
    _, choice = _chunk(choices, rows, EXPERTS, CHUNK)
    expert = tl.program_id(1)
    tl.store(below + expert * tl.num_programs(0) + tl.program_id(0), tl.sum((choice < expert).to(tl.int32), 0))


@triton.jit(do_not_specialize=["rows"])
def place_rows(choices, below, order, starts, rows, EXPERTS: tl.constexpr, CHUNK: tl.constexpr, COUNTS: tl.constexpr):
    """`below` is None if there is one chunk."""
    row, choice = _chunk(choices, rows, EXPERTS, CHUNK)
    chunk, chunks, expert = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    if below is None:
        start = tl.sum((choice < expert).to(tl.int32), 0)
    else:
        # Before this program's rows come those of earlier experts, and in earlier chunks this expert's too.
        sums = tl.zeros((COUNTS,), tl.int32)
        done = chunk * 0
        while done < chunks:
            other = done + tl.arange(0, COUNTS)
            line = tl.minimum(expert + (other < chunk).to(tl.int32), EXPERTS)
            sums += tl.load(below + line * chunks + other, mask=other < chunks, other=0)
            done += COUNTS
        start = tl.sum(sums, 0)
    tl.store(starts + expert, start, mask=chunk == 0)
    own = (choice == expert) & (expert < EXPERTS)
    tl.store(order + start + tl.cumsum(own.to(tl.int32), 0) - 1, row, mask=own)


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """`order[starts[e] : starts[e + 1]]` are the places in `choices` that hold `e`. The rest of `order` is not set."""
    rows = choices.numel()
    grid = (-(-rows // CHUNK), experts + 1)
    order, starts = (choices.new_empty(size, dtype=torch.int32) for size in (rows, experts + 1))
    below = None
    if grid[0] > 1:
        below = order.new_empty(grid[::-1])
        count_rows[grid](choices, below, rows, experts, CHUNK, num_warps=8)
    place_rows[grid](choices, below, order, starts, rows, experts, CHUNK, COUNTS, num_warps=8)
    return order, starts
