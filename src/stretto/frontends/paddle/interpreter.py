"""Runs a block of Paddle ops."""

from collections.abc import Sequence
from typing import Any

import torch

from stretto.frontends.paddle import ops  # noqa: F401 (fills the registry)
from stretto.frontends.paddle.registry import translate
from stretto.frontends.translation.blocks import Op
from stretto.frontends.translation.interpreter import Routine, Values, branch, loop

CONTROL_FLOW = ("pd_op.if", "pd_op.while")


class PaddleRoutine(Routine):
    def apply(
        self, op: Op, operands: list[Any], blocks: list[Routine], values: Values, device: torch.device
    ) -> Sequence[Any]:
        if op.name == "pd_op.if":
            return branch(blocks, values, operands[0], device)
        if op.name == "pd_op.while":
            return loop(blocks[0], values, operands, device)
        return translate(op, operands, device)
