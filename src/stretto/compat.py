"""Everything that Stretto takes from PyTorch's private modules (PyTorch 2.11 to 2.14)."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "pytree"]


def raw_stream(device_index: int) -> int:
    """The current CUDA stream's handle, at a tenth of the cost of a `Stream` object."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors, fake ones too, that share memory."""
    return int(tensor.untyped_storage()._cdata)


def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """PyTorch's functions that compute `op` from other ops: its composite kernel, then its table's."""
    from torch._decomp import decomposition_table  # noqa: PLC0415 (slow, and loading needs none)

    return [op.decompose] * op._can_decompose() + ([decomposition_table[op]] if op in decomposition_table else [])


def symbol_of(size: Any) -> Any:
    """The SymPy symbol that a traced input's size began as."""
    return size.node._expr


def allow_size(size: Any, low: int, high: int) -> None:
    """Give a traced size its true range. Export assumes that every size is at least 2."""
    ranges = size.node.shape_env.var_to_range
    ranges[symbol_of(size)] = type(ranges[symbol_of(size)])(low, high)


def watch_decisions(shape_env: Any, record: Callable[[Any, Any, FrameType], None]) -> None:
    """Call `record(expression, answer, frame)` whenever tracing turns a size into a plain value.

    The environment's own guards will not do: they leave out whatever an earlier guard implies.
    """
    evaluate = shape_env.evaluate_sym_node

    def watched(node: Any, *args: Any, **kwargs: Any) -> Any:
        expression = node.expr
        answer = evaluate(node, *args, **kwargs)
        record(expression, answer, sys._getframe(1))
        return answer

    shape_env.evaluate_sym_node = watched
