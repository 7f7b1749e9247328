"""A Paddle model as a PyTorch module."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from stretto.frontends.paddle.interpreter import PaddleRoutine
from stretto.frontends.paddle.layers import SCOPE, resolved, with_scopes
from stretto.frontends.paddle.program import Program
from stretto.frontends.paddle.simplify import simplify
from stretto.frontends.translation.module import TranslatedModule
from stretto.program.paddle_tensors import call_in_kind


class PaddleModule(TranslatedModule):
    other_inputs = "save the model with another `InputSpec`"

    def __init__(self, program: Program, weights: dict[str, torch.Tensor], config: Path | None = None) -> None:
        """`config` is the file beside the model that may give its inputs' ranges."""
        body, constants = simplify(program, weights)
        named = {value: (name, weights[name]) for value, name in program.parameters.items()}
        super().__init__(program.inputs, PaddleRoutine(with_scopes(body, program.parameters)), constants, named)
        self.output_names, self.config = program.outputs, config

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_in_kind(super().forward, args, kwargs)

    def layers(self, names: Iterable[str]) -> tuple[str, ...]:
        """Paddle's names for layers and ops, as the names that their nodes have in a trace."""
        return resolved(names, {op.attributes[SCOPE] for op in self._routine.block.walk()})
