"""Keeps work in the engine that would otherwise wait for the host to look at the data."""

from dataclasses import replace
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Origin, Var, data_dependent_symbols, leaves, map_leaves
from stretto.graph.sizes import Shape, Size

aten = torch.ops.aten


class _Nodes(list[Node]):
    def call(self, origin: Origin, op: Any, *args: Any, like: tuple[torch.dtype, Shape], **kwargs: Any) -> Var:
        result = Var(*like)
        self.append(Node.call(op, *args, result=result, origin=origin, **kwargs))
        return result


def _indexed(node: Node, renamed: dict[Var, Var]) -> list[Node]:
    if node.refusal or not data_dependent_symbols(node.args) or data_dependent_symbols(node.results):
        return [node]
    nodes, origin = _Nodes(), node.origin
    writes = node.op in (aten.select_scatter.default, aten.slice_scatter.default)
    if not writes and node.op not in (aten.select.int, aten.slice.Tensor, aten.narrow.default):
        return [node]
    x, (dim, start), part = (
        node.args[0],
        node.args[1 + writes : 3 + writes],
        (node.args if writes else node.results)[writes],
    )
    if not data_dependent_symbols(start):
        return [node]
    start = sizes.apply("where", start < 0, start + x.shape[dim], start)
    single = part.rank < x.rank
    start = start if single else sizes.maximum(start, 0)
    index = nodes.call(origin, aten.scalar_tensor.default, start, dtype=torch.int64, like=(torch.int64, ()))
    if not single:
        length, step = part.shape[dim], node.named_args.get("step", 1)
        like = torch.int64, (length,)
        offsets = nodes.call(origin, aten.arange.start_step, 0, length * step, step, dtype=torch.int64, like=like)
        index = nodes.call(origin, aten.add.Tensor, offsets, index, like=like)
    op = aten.index_put.default if writes else aten.index.Tensor
    indices = [*[None] * (dim % x.rank), index]
    return [*nodes, Node.call(op, x, indices, *[part] * writes, result=node.results[0], origin=origin)]


def index_by_tensor(graph: AtenGraph) -> AtenGraph:
    """A slice needs its start on the host, and a gather does not.

    x[i.item()]    ->    x[i]
    """
    return graph.rewritten(_indexed)


def _selection(node: Node) -> tuple[Var, Var] | None:
    """The tensor and the mask, if `node` picks rows or elements by a mask on its leading axes."""
    if node.refusal or node.op not in (aten.index.Tensor, aten.masked_select.default):
        return None
    x, *masks = leaves(node.args)
    if len(masks) != 1 or masks[0].dtype != torch.bool or not masks[0].rank:
        return None
    covered = x.shape if node.op is aten.masked_select.default else x.shape[: masks[0].rank]
    return (x, masks[0]) if masks[0].shape == covered else None


class _Postponing:
    def __init__(self) -> None:
        self.nodes = _Nodes()
        self.selections: dict[Var, tuple[Var, Var]] = {}
        self.waiting: dict[Var, Node] = {}
        """Selections that nothing has yet needed as such."""
        self.measured: set[sizes.Symbol] = set()

    def need(self, read: Any) -> None:
        """Make the selections among these arguments, and one for each size of theirs that is still unknown."""
        for var in [leaf for leaf in leaves(read) if isinstance(leaf, Var)]:
            self._select(var)
        for var in reversed(list(self.waiting)):
            if (data_dependent_symbols(var) & data_dependent_symbols(read)) - self.measured:
                self._select(var)

    def _select(self, var: Var) -> None:
        if var in self.waiting:
            self.nodes.append(self.waiting.pop(var))
            self.measured |= data_dependent_symbols(var)

    def take(self, node: Node) -> None:
        if not node.refusal and (self._pointwise(node) or self._total(node) or self._put_back(node)):
            return
        self.need(node.args)
        if selection := _selection(node):
            self.selections[node.results[0]], self.waiting[node.results[0]] = selection, node
        else:
            self.nodes.append(node)

    def _pointwise(self, node: Node) -> bool:
        picked = [self.selections[var] for var in node.inputs if var in self.selections]
        if (
            not picked
            or torch.Tag.pointwise not in getattr(node.op, "tags", ())
            or node.random
            or len(node.results) > 1
        ):
            return False
        (x, mask), result = picked[0], node.results[0]
        # An integer op, such as a division, may fail on just the elements that the mask leaves out.
        if any(m is not mask or y.rank != x.rank or not y.dtype.is_floating_point for y, m in picked):
            return False
        others = [leaf for leaf in leaves(node.args) if not (isinstance(leaf, Var) and leaf in self.selections)]
        if data_dependent_symbols(others) or any(isinstance(v, Var) and v.rank > x.rank - mask.rank for v in others):
            return False
        self.need(others)
        whole = Var(result.dtype, (*mask.shape, *result.shape[1:]))
        args = map_leaves(
            lambda v: self.selections[v][0] if isinstance(v, Var) and v in self.selections else v, node.args
        )
        self.nodes.append(replace(node, args=args, results=(whole,)))
        first = next(var for var in node.inputs if var in self.selections)
        origin = self.waiting.get(first, node).origin
        self.selections[result] = whole, mask
        self.waiting[result] = Node.call(aten.index.Tensor, whole, [mask], result=result, origin=origin)
        return True

    def _broadcastable(self, mask: Var, x: Var, origin: Origin) -> Var:
        shape: tuple[Size, ...] = (*mask.shape, *[1] * (x.rank - mask.rank))
        return self.nodes.call(origin, aten.reshape.default, mask, list(shape), like=(torch.bool, shape))

    def _put_back(self, node: Node) -> bool:
        if node.op is not aten.index_put.default or node.args[2] not in self.selections or node.args[3]:
            return False
        (target, indices, picked, _), origin = node.args, node.origin
        x, mask = self.selections[picked]
        if list(indices) != [mask] or (x.dtype, x.shape) != (target.dtype, target.shape):
            return False
        self.need([target])
        mask = self._broadcastable(mask, x, origin)
        self.nodes.append(Node.call(aten.where.self, mask, x, target, result=node.results[0], origin=origin))
        return True

    def _total(self, node: Node) -> bool:
        if node.op not in (aten.sum.default, aten.mean.default) or node.args[0] not in self.selections:
            return False
        (x, mask), result, origin, call = self.selections[node.args[0]], node.results[0], node.origin, self.nodes.call
        mask = self._broadcastable(mask, x, origin)
        zero = Var.constant(torch.zeros((), dtype=x.dtype, device="cpu"))
        kept = call(origin, aten.where.self, mask, x, zero, like=(x.dtype, x.shape))
        if node.op is aten.sum.default:
            self.nodes.append(replace(node, args=(kept, *node.args[1:])))
            return True
        wide = torch.promote_types(result.dtype, torch.float32)
        mask = call(origin, aten.expand.default, mask, list(x.shape), like=(torch.bool, x.shape))
        count = call(origin, aten.sum.default, mask, like=(torch.int64, ()))
        total = call(origin, aten.sum.default, kept, dtype=wide, like=(wide, ()))
        mean = call(origin, aten.div.Tensor, total, count, like=(wide, ()))
        self.nodes.append(Node.call(aten._to_copy.default, mean, dtype=result.dtype, result=result, origin=origin))
        return True


def postpone_selections(graph: AtenGraph) -> AtenGraph:
    """Picks by mask as late as possible, or never, since each pick ends an engine.

    x[mask].exp()        ->    x.exp()[mask]
    x[mask].sum()        ->    where(mask, x, 0).sum()
    y[mask] = x[mask]    ->    where(mask, x, y)
    """
    postponing = _Postponing()
    for node in graph.nodes:
        postponing.take(node)
    postponing.need([graph.outputs, list(graph.writes.values())])
    if any(data_dependent_symbols(check) for check in graph.checks):
        postponing.need(graph.checks)
    return replace(graph, nodes=tuple(postponing.nodes))
