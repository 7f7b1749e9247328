"""Ops that each stand for a call to a library which tracing cannot follow."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from stretto.errors import StrettoError

_LIBRARY = torch.library.Library("stretto", "FRAGMENT")


def _define(schema: str, run: Any, shapes: Any) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"stretto::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.stretto, name).default


def _batched_nms(*args: Any) -> Any:
    try:
        ops = importlib.import_module("torchvision.ops")
    except ImportError:
        raise StrettoError("The model calls torchvision's `batched_nms`. Install torchvision.") from None
    return ops.batched_nms(*args)


BATCHED_NMS = _define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor",
    _batched_nms,
    lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
)


def _packed_rnn(
    x: Tensor, lengths: Tensor, states: list[Tensor], weights: list[Tensor], mode: str, *options: Any
) -> list[Tensor]:
    has_biases, layers, bidirectional = options
    packed = rnn.pack_padded_sequence(x, lengths.cpu())
    first = states if mode == "lstm" else states[0]
    network = getattr(torch, mode)
    data, *last = network(packed.data, packed.batch_sizes, first, weights, has_biases, layers, 0, False, bidirectional)
    return [rnn.pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *last]


def _packed_rnn_shapes(x: Tensor, lengths: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + rest[-1]))
    return [output, *(x.new_empty(state.shape) for state in states)]


PACKED_RNN = _define(
    "packed_rnn(Tensor x, Tensor lengths, Tensor[] states, Tensor[] weights, str mode, bool has_biases, int layers, "
    "bool bidirectional) -> Tensor[]",
    _packed_rnn,
    _packed_rnn_shapes,
)
"""A recurrent network on a padded batch [steps, rows, width], longest row first. Each row stops at its own length."""
