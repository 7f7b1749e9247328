"""Sums, means and maxima over bags of embeddings, and limits on their norms."""

import math
from typing import Any

import torch

from stretto.errors import Unsupported
from stretto.graph.aten import Var
from stretto.targets.tensorrt.builder import grouping, ordering
from stretto.targets.tensorrt.builder.elementwise import maximum, minimum, reduce, where
from stretto.targets.tensorrt.builder.layout import gather, iota, scatter_elements
from stretto.targets.tensorrt.builder.value import Value, binary, equal
from stretto.targets.tensorrt.converters.indexing import from_front
from stretto.targets.tensorrt.converters.registry import aten, converts

_SUM, _MEAN, _MAX = range(3)


@converts(aten.embedding_bag.default, aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding: int = -1,
    *,
    out: tuple[Var, ...],
) -> list[Value | None]:
    count, places = out[0].shape[0], iota(indices.numel)
    bags = (ordering.bisect(offsets, places.shape, lambda start: start <= places) - 1).unsqueeze(1)
    counted = bags < count
    if padding >= 0:
        counted = counted & ~equal(indices.reshape(-1, 1), padding)
    rows = gather(table, 0, indices.reshape(-1)).widened()
    if weights is not None:
        rows = rows * weights.reshape(-1, 1)
    function: grouping.Reduction = "max" if mode == _MAX else "sum"
    rows, bags = where(counted, rows, grouping.neutral(function, rows.dtype)), minimum(bags, count - 1)
    result = grouping.grouped(function, rows, 0, bags, count, ordered=True)
    if mode != _SUM:
        members = grouping.grouped("sum", counted.to(torch.int32), 0, bags, count, ordered=True)
        result = result / maximum(members, 1) if mode == _MEAN else where(members > 0, result, 0)
    return [result, None, None, None]


@converts(aten.embedding_bag.padding_idx)
def padded_embedding_bag(table: Value, *args: Any, out: tuple[Var, ...]) -> list[Value | None]:
    """In this overload alone, a negative padding index counts from the back."""
    *others, padding = args
    arguments: list[Any] = [*others, -1 if padding is None else padding % table.shape[0]]
    return embedding_bag(table, *arguments, out=out)


@converts(aten.embedding_renorm.default)
def embedding_renorm(table: Value, indices: Value, limit: float, power: float) -> Value:
    if power <= 0:
        raise Unsupported(f"it takes a norm of order {power}")
    places = from_front(indices.reshape(-1), table.shape[0])
    rows = gather(table, 0, places).widened()
    if power == math.inf:
        norms = reduce("max", abs(rows), 1, keep=True)
    else:
        norms = binary("pow", reduce("sum", binary("pow", abs(rows), power), 1, keep=True), 1 / power)
    limited = where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return scatter_elements(table, 0, places.unsqueeze(1), limited.to(table.dtype))
