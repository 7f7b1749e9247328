"""Tests whether traced ops keep their results' shapes at sizes that the trace did not promise."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch

from stretto import compat
from stretto.frontends.torch.bounds import slice_length
from stretto.frontends.torch.domain import Domain, Mask
from stretto.frontends.torch.equivalence import frozen
from stretto.frontends.torch.intercept import RECURRENT
from stretto.frontends.torch.symbolic import defined
from stretto.frontends.torch.trace import quietly
from stretto.graph import sizes
from stretto.graph.aten import Node, Var, data_dependent_symbols, map_leaves, run_op, symbols_in
from stretto.graph.sizes import Condition, Point

aten = torch.ops.aten


def _results(node: Node) -> list[Any]:
    """Without what only training needs, such as a norm's saved mean, which has another shape on the meta device."""
    return [None if index and "batch_norm" in str(node.op) else result for index, result in enumerate(node.results)]


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    """One node for each way in which an op is called on dynamic sizes."""

    def summary(leaf: Any) -> Any:
        return (leaf.dtype, leaf.shape) if isinstance(leaf, Var) else leaf

    by_call = {
        (node.op, frozen(map_leaves(summary, (node.args, _results(node))))): node
        for node in nodes
        if isinstance(node.op, compat.OpOverload)
        and node.op not in RECURRENT  # Any length but 0 will do, and asking would unroll them.
        and symbols_in(node.args)
        and not data_dependent_symbols((node.args, node.results))
    }
    return list(by_call.values())


def _keeps_shape(node: Node) -> Any:
    """Exactly where a slice has its traced length. Its ends are clamped in more ways than probes find."""
    if node.op is not aten.slice.Tensor:
        return True
    return defined(sizes.apply("eq", slice_length(*node.args), node.results[0].shape[node.args[1]]))


class ShapeCheck:
    """Asks each op for its result's shape at concrete sizes, and compares with the traced one."""

    def __init__(self, nodes: Iterable[Node], domain: Domain) -> None:
        self._nodes, self._domain = _distinct(nodes), domain
        self._verdicts: dict[object, bool] = {}
        self.exact: list[Condition] = [c for c in dict.fromkeys(map(_keeps_shape, self._nodes)) if c is not True]
        """Conditions that shapes need, and that take no probe."""
        self._kept = reduce(np.logical_and, map(domain.where, self.exact), domain.where(True))

    def holds(self, mask: Mask, thorough: bool = True) -> bool:
        """Whether the shapes are as traced throughout `mask`."""
        if (mask & ~self._kept).any():
            return False
        with quietly():
            points = self._domain.probes(mask, thorough)
            return all(self._node_holds(node, point) for point in points for node in self._nodes)

    def _node_holds(self, node: Node, point: Point) -> bool:
        def concrete(leaf: Any) -> Any:
            if isinstance(leaf, Var):
                return compat.meta_tensor(sizes.evaluate_shape(leaf.shape, point), leaf.dtype)
            return sizes.evaluate(leaf, point)

        key = node, tuple(point[symbol.name] for symbol in sorted(symbols_in((node.args, node.results)), key=repr))
        if key not in self._verdicts:
            try:
                results = run_op(node.op, map_leaves(concrete, node.args), torch.device("meta"))
                self._verdicts[key] = all(
                    tuple(got.shape) == sizes.evaluate_shape(want.shape, point)
                    for got, want in zip(results, _results(node), strict=True)
                    if isinstance(want, Var) and got is not None
                )
            except Exception:  # The op refuses these sizes, in whatever way it likes.
                self._verdicts[key] = False
        return self._verdicts[key]
