"""Inverses, solutions and determinants of small matrices, by Gauss-Jordan elimination with row exchanges.

It uses no matrix product, which would round to TF32.
"""

import math
from typing import NamedTuple

import torch

from stretto.errors import Unsupported
from stretto.graph import sizes
from stretto.graph.aten import Var
from stretto.graph.sizes import Size
from stretto.targets.tensorrt.builder.elementwise import where
from stretto.targets.tensorrt.builder.layout import concat, expand, gather_elements, iota, narrow, pad
from stretto.targets.tensorrt.builder.ordering import least_place
from stretto.targets.tensorrt.builder.value import Value, as_value, equal
from stretto.targets.tensorrt.converters.registry import aten, converts

MAX_ROWS = 8
"""Each row takes a step of its own in the engine."""


class _Eliminated(NamedTuple):
    solution: Value
    """NaN for a singular matrix, as an engine cannot raise."""
    determinant: Value
    info: Value
    """As LAPACK's: the number of the first step with no pivot, or 0."""


def _eliminate(a: Value, b: Value) -> _Eliminated:
    """For `a @ solution == b`, where both have the same batch axes."""
    *batch, size, _ = a.shape
    if not isinstance(size, int) or not 0 < size <= MAX_ROWS:
        raise Unsupported(f"its matrices have {size} rows, and an engine takes a fixed number from 1 to {MAX_ROWS}")
    table = concat([a, b], -1).reshape(math.prod(batch), size, size + b.shape[-1])
    # Rows of zeros keep each step's reductions from being written out into the next (`SHALLOW_REDUCTIONS`).
    table, rows = pad(table, {1: (0, MAX_ROWS - size)}), iota(MAX_ROWS).unsqueeze(1)
    determinant, info = as_value(1, a.dtype), as_value(0, torch.int32)
    for step in range(size):
        if step < size - 1:
            heights = where(rows < step, -1.0, abs(narrow(table, 2, 0, 1)))
            best = least_place("max", heights, 1, rows.unsqueeze(0), MAX_ROWS).unsqueeze(1)
            order = where(equal(rows, step), best, where(equal(rows, best), step, rows))
            table = gather_elements(table, 1, expand(order, table.shape))
            determinant = where(equal(best, step), determinant, -determinant)
        column, rest = narrow(table, 2, 0, 1), narrow(table, 2, 1, table.shape[2] - 1)
        pivot = narrow(column, 1, step, 1)
        determinant, info = determinant * pivot, where(equal(pivot, 0) & equal(info, 0), step + 1, info)
        row = narrow(rest, 1, step, 1) / where(equal(pivot, 0), 1.0, pivot)
        table = where(equal(rows, step), row, rest - column * row)
    solution = where(info > 0, math.nan, narrow(table, 1, 0, size)).reshape(*b.shape)
    return _Eliminated(solution, determinant.reshape(*batch), info.reshape(*batch))


def _inverted(a: Value) -> _Eliminated:
    identity = equal(iota(a.shape[-1]).unsqueeze(1), iota(a.shape[-1]))
    return _eliminate(a, expand(identity.to(a.dtype), a.shape))


@converts(aten.inverse.default, aten.linalg_inv.default)
def inverse(a: Value) -> Value:
    return _inverted(a).solution


@converts(aten.linalg_inv_ex.default)
def inverse_with_info(a: Value) -> tuple[Value, Value]:
    eliminated = _inverted(a)
    return eliminated.solution, eliminated.info


@converts(aten.det.default, aten.linalg_det.default)
def det(a: Value) -> Value:
    return _inverted(a).determinant


def _never_equal(a: Size, b: Size) -> bool:
    return sizes.known(a < b) or sizes.known(a > b)


@converts(aten.linalg_solve.default)
def solve(a: Value, b: Value, left: bool, *, out: Var) -> Value:
    if vectors := b.rank == 1 or b.shape == a.shape[:-1]:
        b = b.unsqueeze(-1)
    elif b.rank == a.rank - 1 and not any(map(_never_equal, a.shape, b.shape)):
        raise Unsupported("whether it solves for vectors or for matrices depends on its sizes")
    if not left:
        a, b = a.transpose(-1, -2), b.transpose(-1, -2)
    batch = out.shape[: -1 if vectors else -2]
    solution = _eliminate(*(expand(x, (*batch, *x.shape[-2:])) for x in (a, b))).solution
    return (solution if left else solution.transpose(-1, -2)).reshape(*out.shape)
