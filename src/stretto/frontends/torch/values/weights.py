"""Works out a tensor that depends on no input, so that Python may test it: `if self.enabled[0] == 1`."""

import operator
from functools import cache
from typing import Any

import torch
from torch import fx

from stretto import compat
from stretto.frontends.torch.values.history import History, Unknown, aten, literal
from stretto.graph.aten import map_leaves


def from_weights(node: fx.Node, weights: dict[Any, tuple[str, torch.Tensor]]) -> tuple[Any, dict[str, torch.Tensor]]:
    """The real value, and the weights that it came from. `weights` has the name and data for each one's node."""
    history, read, order = History(node.graph), {}, {node: None}
    pending = [node]
    for current in pending:  # Nothing is computed until no input has turned up.
        if current in weights:
            name, data = weights[current]
            read[name] = data
        elif current.target is aten.lift_fresh_copy.default:
            pass
        elif current.target is operator.getitem or _is_repeatable(current, history):
            pending += [operand for operand in current.all_input_nodes if operand not in order]
            order |= dict.fromkeys(current.all_input_nodes)
        else:
            raise Unknown
        if not history.is_intact(current):
            raise Unknown

    @cache
    def value(current: Any) -> Any:
        if current in weights:
            return weights[current][1].detach()
        if current.target is aten.lift_fresh_copy.default:
            return literal(current).clone()
        args = map_leaves(real, current.args)
        return current.target(*args, **{name: map_leaves(real, given) for name, given in current.kwargs.items()})

    def real(leaf: Any) -> Any:
        return value(leaf) if isinstance(leaf, fx.Node) else leaf

    with compat.untraced():
        for current in sorted(order):
            value(current)
        return value(node), {name: data.detach().to("cpu", copy=True) for name, data in read.items()}


def _is_repeatable(node: Any, history: History) -> bool:
    name = history.call(node)[0]
    return "empty" not in name and torch.Tag.nondeterministic_seeded not in node.target.tags
