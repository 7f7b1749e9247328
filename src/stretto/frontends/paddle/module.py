"""A Paddle model as a PyTorch module."""

import torch

from stretto.frontends.paddle.interpreter import PaddleRoutine
from stretto.frontends.paddle.program import Program
from stretto.frontends.paddle.simplify import simplify
from stretto.frontends.translation.module import TranslatedModule


class PaddleModule(TranslatedModule):
    other_inputs = "save the model with another `InputSpec`"

    def __init__(self, program: Program, weights: dict[str, torch.Tensor]) -> None:
        body, constants = simplify(program, weights)
        named = {value: (name, weights[name]) for value, name in program.parameters.items()}
        super().__init__(program.inputs, PaddleRoutine(body), constants, named)
