"""Makes a read of a part of an updated tensor cost that part. The update is applied to the part alone.

index_copy(cache, 1, places, new)[:, :n]    ->    index_copy(cache[:, : n + 1], 1, places.clamp(max=n), new)[:, :n]
"""

import math
from collections.abc import Set
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import AtenGraph, Node, Origin, Var
from stretto.graph.sizes import Shape, Size

aten = torch.ops.aten
VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
"""For each op that writes through a view, that view."""
_ALONG_AN_AXIS = (aten.slice_scatter.default, aten.select_scatter.default)
_INDEX_PUT = aten.index_put.default


def _resized(x: Var, axis: int, *lengths: Size) -> Shape:
    return (*x.shape[:axis], *lengths, *x.shape[axis + 1 :])


def _place(x: Var, dim: int, start: Any, *rest: Any) -> tuple[Any, ...]:
    """The arguments of a `slice` or a `select`, in one spelling."""
    return dim % x.rank, 0 if start is None else start, *rest


class _Reader:
    def __init__(self, written: Set[Var]) -> None:
        self._written, self._writes = written, dict[Var, Node]()
        self._nodes: list[Node] = []
        self._origin = Origin("")

    def _call(self, op: Any, x: Var, *args: Any, shape: "Shape | None" = None) -> Var:
        result = Var(x.dtype, x.shape if shape is None else shape)
        self._nodes.append(node := Node.call(op, x, *args, result=result, origin=self._origin))
        if op in (aten.slice_scatter.default, aten.index_copy.default):
            self._writes[result] = node
        return result

    def _slice(self, x: Var, place: tuple[Any, ...], length: Size) -> Var:
        shape = _resized(x, place[0], length)
        return self._part(aten.slice.Tensor, x, place, length) or self._call(aten.slice.Tensor, x, *place, shape=shape)

    def _by_index(self, write: Node) -> tuple[int, Var, Var] | None:
        """As the axis, the places and the source of an `index_copy`."""
        old, *args = write.args
        if write.op is aten.index_copy.default:
            return (args[0] % old.rank, args[1], args[2]) if args[1].rank else None
        given = [(axis, index) for axis, index in enumerate(args[0]) if index] if write.op is _INDEX_PUT else []
        if len(given) != 1 or args[1].rank >= old.rank + given[0][1].rank:
            return None
        ((axis, index),) = given
        spread, shape = _resized(old, axis, *index.shape), _resized(old, axis, count := math.prod(index.shape))
        source = self._call(aten.expand.default, args[1], list(spread), shape=spread)
        places = self._call(aten.reshape.default, index, [count], shape=(count,))
        places = self._call(aten.remainder.Scalar, places, old.shape[axis])
        return axis, places, self._call(aten.reshape.default, source, list(shape), shape=shape)

    def _part(self, view: Any, x: Var, place: tuple[Any, ...], length: Size) -> Var | None:
        """That view of `x`, if it can be had without the rest of `x`. `length` is that of a slice."""
        if not (write := self._writes.get(x)):
            return None
        old, (axis, start, *rest) = write.args[0], place
        theirs = _place(old, *write.args[2:]) if write.op in _ALONG_AN_AXIS else None
        if VIEWS.get(write.op) is view and theirs == place and write.args[1].dtype == x.dtype:
            return write.args[1]  # type: ignore[no-any-return]
        if view is aten.select.int:
            both = (start, theirs[1]) if theirs and VIEWS[write.op] is view and theirs[0] == axis else (0, 0)
            if not all(type(index) is int and index >= 0 for index in both) or both[0] == both[1]:
                return None
            return self._part(view, old, place, length) or self._call(view, old, *place, shape=_resized(x, axis))
        is_front = start == 0 and rest[1] == 1
        if theirs and write.op is aten.slice_scatter.default:
            if theirs[0] != axis:
                return self._call(write.op, *(self._slice(y, place, length) for y in write.args[:2]), *theirs)
            if not (is_front and theirs[2] == rest[0] and sizes.known(theirs[1] >= 0)):
                return None
            return self._call(write.op, self._slice(old, place, length), write.args[1], *theirs[:2], None, theirs[3])
        if not (found := self._by_index(write)) or (found[0] == axis and not is_front):
            return None
        along, places, source = found
        if along != axis:
            old, source = self._slice(old, place, length), self._slice(source, place, length)
            return self._call(aten.index_copy.default, old, along, places, source)
        room = sizes.minimum(length + 1, x.shape[axis])  # What is written past the end goes to one more place.
        places = self._call(aten.clamp_max.default, places, room - 1)
        new = self._call(aten.index_copy.default, self._slice(old, (axis, 0, room, 1), room), axis, places, source)
        return self._call(view, new, axis, 0, length, 1, shape=_resized(x, axis, length))

    def __call__(self, node: Node, renamed: dict[Var, Var]) -> list[Node]:
        self._writes |= {var: node for var in node.outputs if var in self._written}
        if node.op not in (aten.slice.Tensor, aten.select.int) or node.refusal:
            return [node]
        (result,), place = node.results, _place(*node.args)
        self._nodes, self._origin = [], node.origin
        length = result.shape[place[0]] if node.op is aten.slice.Tensor else 1
        if not (part := self._part(node.op, node.args[0], place, length)):
            return [node]
        if part in self._writes:
            self._writes[result] = self._writes[part]
        return [*self._nodes, Node.call(aten.clone.default, part, result=result, origin=node.origin)]


def read_in_parts(graph: AtenGraph, written: Set[Var]) -> AtenGraph:
    """For the slices of those tensors, each of which is another with a part replaced."""
    return graph.rewritten(_Reader(written))
