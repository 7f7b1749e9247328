"""Turns the fused op of quantisation-aware training into a plain rounding, if its observer is off.

observe_and_fake_quantize(x, off, on, low, high, scale, zero)    ->    fake_quantize(x, scale, zero)

The op writes to four buffers even then, but only what it wrote before. So they are constants.
"""

from dataclasses import replace
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var, run_op

aten = torch.ops.aten
_FUSED = aten._fused_moving_avg_obs_fq_helper_functional.default
_BUFFERS, _UPDATED = slice(3, 7), slice(2, 6)
_CPU = torch.device("cpu")


def _is_frozen(node: Node) -> bool:
    observes, rounds = (flag.data for flag in node.args[1:3])
    return observes is not None and rounds is not None and not observes.any()


def _steady_buffers(graph: AtenGraph) -> dict[Var, torch.Tensor]:
    """The first values of the buffers that only frozen observers write to."""
    before = {
        new: old
        for node in graph.nodes
        if node.op is _FUSED and _is_frozen(node)
        for old, new in zip(node.args[_BUFFERS], node.results[_UPDATED], strict=True)
    }

    def origin(value: Any) -> Any:
        return origin(before[value]) if isinstance(value, Var) and value in before else value

    return {var: data for var, data in graph.state.items() if var in graph.writes and origin(graph.writes[var]) is var}


def _rounding(node: Node, scale: Var, zero: Var) -> Node:
    x, _, rounds, *_, low, high, axis, per_channel, _ = node.args
    call: tuple[Any, ...] = aten.clone.default, x
    if rounds.data.any() and per_channel:
        call = aten.fake_quantize_per_channel_affine.default, x, scale, zero, axis % x.rank, low, high
    elif rounds.data.any():
        call = aten.fake_quantize_per_tensor_affine.tensor_qparams, x, scale, zero, low, high
    return Node.call(*call, result=node.results[0], origin=node.origin)


def freeze_observers(graph: AtenGraph) -> AtenGraph:
    if not any(node.op is _FUSED for node in graph.nodes):
        return graph
    steady, uses = _steady_buffers(graph), graph.uses()

    def freeze(node: Node, renamed: dict[Var, Var]) -> list[Node]:
        if node.op is not _FUSED or node.refusal:
            return [node]
        if not _is_frozen(node):
            return [replace(node, refusal="its observer is on; apply `torch.ao.quantization.disable_observer`")]
        held = [steady.get(var, var.data) for var in node.args[1:7]]
        if uses[node.results[1]] or any(data is None for data in held):
            return [node]
        x, axis, per_channel = node.args[0], *node.args[10:12]
        shape = [int(size) if per_channel and index == axis % x.rank else 1 for index, size in enumerate(x.shape)]
        operands = torch.zeros(shape, device=_CPU), *(data.cpu() for data in held if data is not None)
        updated = run_op(_FUSED, (*operands, *node.args[7:]), _CPU)[_UPDATED]
        for old, new, was, data in zip(
            node.args[_BUFFERS], node.results[_UPDATED], operands[_BUFFERS], updated, strict=True
        ):
            renamed[new] = old if torch.equal(was, data) else Var.constant(data)
        return [_rounding(node, *map(Var.constant, updated[2:]))]

    graph = graph.rewritten(freeze)
    writes = {target: value for target, value in graph.writes.items() if value is not target or target not in steady}
    return replace(graph, writes=writes)
