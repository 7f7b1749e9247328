"""Runs an engine's layers on the reference evaluator, where there is no GPU."""

import math
from collections.abc import Sequence
from functools import cache

import torch

from stretto.graph.sizes import Point, evaluate, evaluate_shape
from stretto.runtime.loading import EngineCall
from stretto.runtime.table import BucketTable
from stretto.targets.tensorrt import reference
from stretto.targets.tensorrt.build.rows import by_rows
from stretto.targets.tensorrt.layers.graph import Graph, Tensor
from stretto.targets.tensorrt.padding import padded
from stretto.targets.tensorrt.step import Ranges

WILD = 0x7FFF7FFF


def _corner(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x[tuple(map(slice, shape))]


def _spoiled(tensor: Tensor, x: torch.Tensor) -> torch.Tensor:
    """`x` in its bucket, whose padding is what would do most harm if anything read it."""
    buffer = torch.full(evaluate_shape(tensor.shape, {}), math.nan if x.is_floating_point() else WILD).to(x.dtype)
    _corner(buffer, x.shape).copy_(x)
    return buffer


def evaluated_engine(table: BucketTable) -> EngineCall:
    graph = table.step.graph

    @cache
    def as_tensorrt_gets_it(ranges: Ranges | None) -> Graph:
        return by_rows(graph if ranges is None else padded(graph, ranges, table.padding.sizes))

    def call(inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
        carried = [x.to(getattr(torch, t.dtype)) for t, x in zip(graph.inputs, inputs, strict=True)]
        with torch.autocast("cpu", enabled=False):
            if (found := table.find(point)) is None:
                return reference.evaluate(as_tensorrt_gets_it(None), carried, point)
            static = as_tensorrt_gets_it(found[0].ranges)
            true = torch.tensor([evaluate(size, point) for size in table.padding.sizes], dtype=torch.int64)
            results = reference.evaluate(static, [*map(_spoiled, static.inputs, carried), true], {})
        cut = (_corner(x, evaluate_shape(t.shape, point)) for t, x in zip(graph.outputs, results, strict=True))
        return [x.clone(memory_format=torch.contiguous_format) for x in cut]

    return call
