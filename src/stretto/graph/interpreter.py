"""Runs an ATen graph op by op in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.aten import COND, AtenGraph, Node, Var, map_leaves, run_op
from stretto.graph.sizes import Expr, Point, Symbol

aten = torch.ops.aten


@dataclass
class Run:
    values: dict[Var, torch.Tensor]
    point: dict[str, Any]
    """The inputs' sizes, and those that the data decided."""
    device: torch.device

    def resolve(self, leaf: Any) -> Any:
        if isinstance(leaf, Var):
            return self.values[leaf] if leaf.data is None else leaf.data.to(self.device)
        return sizes.evaluate(leaf, self.point) if isinstance(leaf, Expr) else leaf


@dataclass(frozen=True)
class Interpreter:
    device: torch.device
    keeps_all: bool = False
    """Whether to keep tensors after their last use."""
    before: Callable[[Node, tuple[Any, ...]], tuple[Any, ...]] = lambda node, args: args
    """Sees the arguments of each op, and gives those to run it on."""

    def run(self, graph: AtenGraph, leaves: Sequence[Any], point: Point, state: Mapping[Var, torch.Tensor]) -> Run:
        """Neither `leaves` nor `state` is written: the graph's `writes` say what they should become."""
        inputs = {var: leaf for var, leaf in zip(graph.inputs, leaves, strict=True) if var}
        run, uses = Run(inputs | dict(state), dict(point), self.device), graph.uses()
        for node in graph.nodes:
            args = map_leaves(run.resolve, node.args)
            if node.bodies:
                results = self._control(node.op, args, run.point)
            else:  # The traced tensor was laid out to suit a view, and ours may not be.
                op = aten.reshape.default if node.op is aten.view.default else node.op
                results = run_op(op, self.before(node, args), self.device)
            for result, value in zip(node.results, results, strict=True):
                if isinstance(result, Var):
                    run.values[result] = value
                measured = zip(result.shape, value.shape, strict=True) if isinstance(result, Var) else [(result, value)]
                run.point |= {size.name: actual for size, actual in measured if isinstance(size, Symbol)}
            uses.subtract(node.inputs)
            for var in () if self.keeps_all else (var for var in node.inputs if not uses[var]):
                run.values.pop(var, None)
        return run

    def _control(self, op: Any, args: tuple[Any, ...], point: Point) -> list[Any]:
        def results(body: AtenGraph, inputs: list[Any]) -> list[Any]:
            return list(map(self.run(body, inputs, point, {}).resolve, body.outputs))

        if op is COND:
            return results(args[1] if args[0] else args[2], args[3])
        test, step, carried, others = args
        while results(test, [*carried, *others])[0]:
            carried = results(step, [*carried, *others])
        return list(carried)
