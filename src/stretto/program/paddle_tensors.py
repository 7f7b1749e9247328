"""Lets a call take `paddle.Tensor`s and answer in kind. Memory is shared, and Paddle is never imported here."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from stretto.compat import pytree
from stretto.program.tree import Tree


def _is_paddles(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def from_paddle_tensors(value: Any) -> Any:
    """A nested value with PyTorch's tensors for Paddle's. It is `value` itself if that holds none."""
    if "paddle" not in sys.modules or not any(map(_is_paddles, pytree.tree_leaves(value))):
        return value
    return pytree.tree_map(lambda x: from_dlpack(x.detach()) if _is_paddles(x) else x, value)


def call_in_kind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = from_paddle_tensors(given := (args, kwargs))
    result = function(*call[0], **call[1])
    if call is given:
        return result
    leaves: list[Any] = []
    tree, convert = Tree.of(result, leaves), sys.modules["paddle"].utils.dlpack.from_dlpack
    return tree.build(convert(x.detach().contiguous()) if isinstance(x, torch.Tensor) else x for x in leaves)
