"""Finds limits for the sizes that data decides. An engine needs them, and export gives almost none."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import COND, AtenGraph, Node, Var, data_dependent_symbols
from stretto.graph.sizes import Call, Condition, Size, Symbol

aten = torch.ops.aten
_AT_MOST_ALL = {
    aten.nonzero, aten.nonzero_numpy, aten.argwhere, aten.where, aten._unique, aten._unique2, aten.unique_consecutive,
}  # fmt: skip
_FAR = 2**31
_READS = (aten.item, aten._local_scalar_dense)


def _numel(var: Var) -> Size:
    return math.prod(var.shape)


def _packet(node: Node | None) -> Any:
    return node and getattr(node.op, "overloadpacket", None)


def _limits_from_op(node: Node, result: int, axis: int, makers: dict[Var, Node]) -> Iterator[Any]:
    packet, args = _packet(node), node.args
    if packet in _AT_MOST_ALL:
        yield _numel(args[0])
    elif packet is aten.unique_dim:
        yield args[0].shape[args[1]]
    elif packet is aten.masked_select:
        rank = max(args[0].rank, args[1].rank)
        shapes = ((1,) * (rank - var.rank) + var.shape for var in args[:2])
        yield math.prod(map(sizes.maximum, *shapes))
    elif packet is aten.index:
        yield from (_numel(index) for index in args[1] if index and index.dtype in (torch.bool, torch.uint8))
    elif packet is aten.tensor_split:
        yield args[0].shape[axis]
    elif str(packet) in ("torchvision.nms", "stretto.batched_nms"):
        yield args[0].shape[0]
    elif node.op is COND:
        yield sizes.maximum(*(body.outputs[result].shape[axis] for body in node.bodies))
    elif packet in _READS and (maker := makers.get(args[0])):
        counts = _packet(maker) is aten.sum and maker.args[0].dtype == torch.bool
        if counts or _packet(maker) in (aten.count_nonzero, aten.argmax, aten.argmin):
            yield _numel(maker.args[0])


def _limits_from_checks(symbol: Symbol, checks: tuple[Condition, ...]) -> Iterator[Any]:
    """From `torch._check(n <= limit)`, which PyTorch turns into a range only if the limit is fixed."""
    for check in checks:
        match check:
            case Call("lt", (small, large)):
                limit = symbol + large - small - 1
            case Call("not", (Call("lt", (large, small)),)):
                limit = symbol + large - small
            case _:
                continue
        if sizes.kind_of(limit) is int and symbol not in set(sizes.symbols(limit)):
            yield limit
        elif math.isinf(symbol.high) and set(sizes.symbols(check)) == {symbol}:
            yield from _last_to_pass(symbol, symbol - limit)


def _last_to_pass(symbol: Symbol, excess: Size) -> Iterator[int]:
    """A limit past which `excess` is sure to be positive, as in `256 * n - 1000`."""

    def fails_from(low: int) -> bool:
        tail = replace(symbol, low=low, high=_FAR, tuned=low)
        return bool(sizes.bounds(sizes.substitute(excess, {symbol.name: tail}))[0] > 0)

    if sizes.kind_of(excess) is int and (first := bisect_left(range(_FAR), True, key=fails_from)) < _FAR:
        yield first - 1


def slice_length(x: Var, dim: int, start: Any, end: Any, step: Size) -> Size:
    size = x.shape[dim]

    def clamped(index: Size) -> Size:
        return sizes.minimum(sizes.maximum(sizes.apply("where", index < 0, index + size, index), 0), size)

    length = (size if end is None else clamped(end)) - (0 if start is None else clamped(start))
    return -(-sizes.maximum(length, 0) // step)


def _bound(graph: AtenGraph, checks: tuple[Condition, ...], found: dict[str, Size]) -> None:
    makers = {var: node for node in graph.nodes for var in node.outputs}
    for node in graph.nodes:
        for body in node.bodies:
            _bound(body, checks, found)
        for index, result in enumerate(node.results):
            for axis, size in enumerate(result.shape if isinstance(result, Var) else [result]):
                if not isinstance(size, Symbol) or size.name in found or not data_dependent_symbols(size):
                    continue
                if node.op is aten.slice.Tensor:  # Export gives up on this size, which would cost a break.
                    x, *bounds = node.args
                    known_x = replace(x, shape=tuple(sizes.substitute(part, found) for part in x.shape))
                    found[size.name] = slice_length(known_x, *(sizes.substitute(part, found) for part in bounds))
                    continue
                symbol = size
                limits = [*_limits_from_op(node, index, axis, makers)]
                if limits:
                    symbol = replace(symbol, low=max(symbol.low, 0))
                for limit in (*limits, *_limits_from_checks(size, checks)) if sizes.kind_of(size) is int else ():
                    known = sizes.substitute(limit, found)
                    if (high := sizes.bounds(known)[1]) <= symbol.high and symbol.low <= high < math.inf:
                        # TensorRT wants all of a network's conditions to hold at the sizes that it tunes for.
                        symbol = replace(symbol, high=high, tuned=max(sizes.tuned(known), symbol.low))
                found[size.name] = symbol


def _squeeze_checks(graph: AtenGraph) -> Iterator[Condition]:
    """Export takes a size that it does not know to be other than 1, but at 1 `squeeze` gives another rank."""
    for node in graph.walk():
        if _packet(node) is aten.squeeze and (shape := node.args[0].shape):
            dims = node.args[1] if len(node.args) > 1 else range(len(shape))
            for size in (shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)):
                if data_dependent_symbols(size) and size in node.results[0].shape:
                    yield sizes.apply("not", sizes.apply("eq", size, 1))


def with_bounds(graph: AtenGraph) -> AtenGraph:
    if not any(data_dependent_symbols(node.results) for node in graph.walk()):
        return graph
    found: dict[str, Size] = {}
    _bound(graph, graph.checks, found)
    return replace(graph, checks=(*graph.checks, *_squeeze_checks(graph))).substituted(found)
