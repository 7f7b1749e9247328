"""The two grouped products of a mixture of experts, and the sum over each token's rows."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stretto.graph.experts import Gate
from stretto.targets.kernels.experts.tiles import Tile

_GROUP = 8
"""So many tiles of rows go through the columns together, so that the cache holds both their rows and their weights."""


@triton.jit
def _find_tile(starts, tile, EXPERTS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr):
    """The tile's expert, its first row, and the end of that expert's rows. Both are 0 for a tile past the last."""
    expert = tl.arange(0, LANES)
    start = tl.load(starts + expert, mask=expert < EXPERTS, other=0)
    end = tl.load(starts + expert + 1, mask=expert < EXPERTS, other=0)
    tiles = (end - start + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    own = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(own, start + within * ROWS, 0), 0)
    return tl.sum(tl.where(own, expert, 0), 0), first, tl.sum(tl.where(own, end, 0), 0)


@triton.jit
def _activated(g, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    if LIMIT is not None:
        g = tl.where(g > LIMIT, LIMIT, g)
    if ACTIVATION == "silu":
        g = g * tl.sigmoid(g * SLOPE)
    elif ACTIVATION == "gelu":
        g = g * 0.5 * (1 + tl.erf(g * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        g = g * tl.sigmoid(1.5957691216057308 * (g + 0.044715 * g * g * g))
    else:
        g = tl.where(g < 0, 0.0, g)
        if ACTIVATION == "relu_squared":
            g = g * g
    return g


@triton.jit
def multiply_rows(
    x,
    weights,
    biases,
    order,
    starts,
    result,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAYOUT: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
):
    """With an activation, it reads tokens and writes sorted rows. With none, it reads those and unsorts them."""
    PROGRAMS: tl.constexpr = GROUP * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    program = tl.program_id(0)
    across = program % PROGRAMS // GROUP
    expert, first, end = _find_tile(starts, program // PROGRAMS * GROUP + program % GROUP, EXPERTS, LANES, ROWS)
    if first >= end:
        return

    # Past the last row or column, it reads the last again and stores nothing, which spares the loop its masks.
    row = first + tl.arange(0, ROWS)
    place = tl.load(order + tl.minimum(row, end - 1))
    if ACTIVATION is None:
        source, target = tl.minimum(row, end - 1), place
    else:
        source, target = place // CHOSEN, row
    column = across * COLUMNS + tl.arange(0, COLUMNS)
    if OUTPUTS % COLUMNS != 0:
        column = tl.minimum(column, OUTPUTS - 1)
    if LAYOUT == "halves":  # Each `g` is put beside its `u`, so that one thread holds both.
        column = column // 2 + column % 2 * (OUTPUTS // 2)

    step = tl.arange(0, DEPTH)
    left = x + source.to(tl.int64)[:, None] * INPUTS + step[None, :]
    right = weights + expert.to(tl.int64) * EXPERT_STRIDE
    right += column.to(tl.int64)[None, :] * OUTPUT_STRIDE + step[:, None] * INPUT_STRIDE
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            a, b = tl.load(left), tl.load(right)
        else:
            a = tl.load(left, mask=step[None, :] < INPUTS - done, other=0.0)
            b = tl.load(right, mask=step[:, None] < INPUTS - done, other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += DEPTH
        right += DEPTH * INPUT_STRIDE
    if biases is not None:
        total += tl.load(biases + expert * OUTPUTS + column).to(tl.float32)[None, :]

    JOINED: tl.constexpr = 1 if LAYOUT == "plain" else 2
    if JOINED == 2:
        g, u = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        if LIMIT is not None:
            u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
        if SHIFT != 0:
            u += SHIFT
        values = _activated(g, ACTIVATION, SLOPE, LIMIT) * u
    elif ACTIVATION is not None:
        values = _activated(total, ACTIVATION, SLOPE, LIMIT)
    else:
        values = total
    output = across * (COLUMNS // JOINED) + tl.arange(0, COLUMNS // JOINED)
    tl.store(
        result + target.to(tl.int64)[:, None] * (OUTPUTS // JOINED) + output[None, :],
        values.to(result.dtype.element_ty),
        mask=(row < end)[:, None] & (output < OUTPUTS // JOINED)[None, :],
    )


def grouped_product(
    x: Tensor,
    weights: Tensor,
    biases: Tensor | None,
    order: Tensor,
    starts: Tensor,
    tile: Tile,
    gate: Gate | None,
    chosen: int,
) -> Tensor:
    """The first product if there is a `gate`, and else the second. Rows that have no expert are not set."""
    (experts, outputs, inputs), rows = weights.shape, len(order)
    activation, layout, slope, limit, shift = gate or (None, "plain", 1.0, math.inf, 0.0)
    result = x.new_empty((rows, outputs if layout == "plain" else outputs // 2))
    most_tiles = (rows + min(experts, rows) * (tile.rows - 1)) // tile.rows
    grid = (math.ceil(most_tiles / _GROUP) * _GROUP * math.ceil(outputs / tile.columns),)
    multiply_rows[grid](
        *(x, weights, None if biases is None else biases.contiguous(), order, starts, result),
        *(experts, max(32, 1 << (experts - 1).bit_length()), outputs, inputs, *weights.stride(), chosen),
        *(tile.rows, tile.columns, tile.depth, _GROUP, "tf32x3" if x.dtype == torch.float32 else None),
        *(activation, layout, slope, None if limit == math.inf else limit, shift),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result


@triton.jit
def sum_rows(
    rows, choices, shares, result, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(CHOSEN):
        row = token * CHOSEN + place
        choice = tl.load(choices + row).to(tl.int64)
        values = tl.load(rows + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        total += tl.where((choice >= 0) & (choice < EXPERTS), values * tl.load(shares + row).to(tl.float32), 0.0)
    tl.store(result + token * WIDTH + column, total.to(result.dtype.element_ty), mask=column < WIDTH)


def weighted_sum(rows: Tensor, choices: Tensor, shares: Tensor, experts: int, result: Tensor) -> None:
    """Each token's rows are added in the order of its choices, so the result is the same at every call."""
    chosen, width, block = choices.shape[-1], rows.shape[1], 1024
    grid = (len(rows) // chosen, math.ceil(width / block))
    sum_rows[grid](rows, choices, shares, result, experts, chosen, width, block, num_warps=4)
