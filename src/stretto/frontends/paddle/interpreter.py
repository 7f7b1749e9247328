"""Runs a block of Paddle ops."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from stretto.frontends.paddle import ops  # noqa: F401 (fills the registry)
from stretto.frontends.paddle.layers import SCOPE
from stretto.frontends.paddle.legacy import LEGACY
from stretto.frontends.paddle.registry import translate
from stretto.frontends.torch.lines import in_layer
from stretto.frontends.translation.blocks import Op, Type
from stretto.frontends.translation.interpreter import Routine, Values, branch, loop
from stretto.frontends.translation.values import Known, surely

CONTROL_FLOW = ("pd_op.if", "pd_op.while")


class PaddleRoutine(Routine):
    def apply(
        self, op: Op, operands: list[Any], blocks: list[Routine], values: Values, device: torch.device
    ) -> Sequence[Any]:
        if op.name == "pd_op.if":
            return branch(blocks, values, operands[0], device)
        if op.name == "pd_op.while":
            return loop(blocks[0], values, operands, device)
        with in_layer(op.attributes.get(SCOPE, "")) if torch.compiler.is_exporting() else nullcontext():
            results = translate(op, operands, device)
            return list(map(_in_declared_rank, results, op.types)) if LEGACY in op.attributes else results


def _in_declared_rank(value: Any, declared: Any) -> Any:
    """Before Paddle 2.5 there were no tensors of rank 0, and a lone number had the shape [1]."""
    if not isinstance(declared, Type) or not isinstance(value, Known | torch.Tensor):
        return value
    if {value.ndim, len(declared.shape)} != {0, 1} or not all(surely(size == 1) for size in value.shape):
        return value
    rank = len(declared.shape)
    return replace(value, ndim=rank) if isinstance(value, Known) else value.reshape([1] * rank)
