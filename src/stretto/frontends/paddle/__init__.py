"""PaddlePaddle models, read without Paddle and translated to torch calls."""

import os
from pathlib import Path
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.frontends.paddle import files
from stretto.frontends.paddle.layers import by_weights
from stretto.frontends.paddle.module import PaddleModule
from stretto.frontends.paddle.source import load, prepare

__all__ = ["PaddleModule", "by_weights", "from_paddle", "is_paddle", "prepare"]


def is_paddle(model: Any) -> bool:
    """Whether `model` is meant as a Paddle model: a path to one, a live layer, or one already translated."""
    if isinstance(model, str | os.PathLike):
        path = os.path.expanduser(model)
        named = path.lower().endswith((*files.PROGRAMS, files.WEIGHTS, ".pdparams"))
        return named or os.path.isdir(path) or (not os.path.exists(path) and bool(files.programs_at(Path(path))))
    return isinstance(model, PaddleModule) or any(
        kind.__name__ == "Layer" and kind.__module__.startswith("paddle.") for kind in type(model).__mro__
    )


def from_paddle(path: str | os.PathLike[str]) -> torch.nn.Module:
    """Load a Paddle inference model as a PyTorch module.

    The module takes the model's inputs by position or name, and returns its output, or a tuple if it
    has several, which can be indexed by their names too.

    Args:
        path: The model's folder, its `.json` or `.pdmodel` file, or the prefix given to `paddle.jit.save`.

    Raises:
        StrettoError: If the files are damaged, or hold ops that have no translation.
    """
    if not isinstance(path, str | os.PathLike):
        raise StrettoError(
            f"`from_paddle` is given a {type(path).__name__}. Give the path of a model saved by `paddle.jit.save`."
        )
    return load(path)
