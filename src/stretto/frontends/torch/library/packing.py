"""Packed sequences, traced as the padded batches that they came from.

A `PackedSequence` gets its true `data` and `batch_sizes`, whose lengths the data decides. Each also remembers its
padded form, which is all that networks and `pad` read. So the graph keeps the true ones only if the model uses them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils.rnn import PackedSequence

from stretto import compat
from stretto.errors import StrettoError
from stretto.targets.pytorch.library import PACKED_RNN

_PADDED = "_stretto_padded"


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:  # noqa: A002
    """`torch._pack_padded_sequence`."""
    x = input.transpose(0, 1) if batch_first else input
    torch._check(lengths.shape[0] == x.shape[1], lambda: "there must be one length for each sequence")
    live = torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device)
    batch_sizes = live.sum(1)[live[:, 0]].cpu()
    setattr(batch_sizes, _PADDED, live)
    return _data(_filled(x, live, 0), live), batch_sizes


def _filled(x: Tensor, live: Tensor, value: float) -> Tensor:
    return x.masked_fill(~live[(..., *[None] * (x.ndim - 2))], value)


def _data(padded: Tensor, live: Tensor) -> Tensor:
    data = padded[live]
    setattr(data, _PADDED, (padded, live, compat.count_writes(data)))
    return data


def _unpacked(sequence: PackedSequence) -> tuple[Tensor, Any]:
    """The padded batch, longest row first, and a mask [steps, rows] of what is not padding."""
    if (live := getattr(sequence.batch_sizes, _PADDED, None)) is None:
        raise StrettoError(
            "The model uses a `PackedSequence` that it did not pack itself. Give it the padded batch and the lengths, "
            "and call `pack_padded_sequence` inside `forward`."
        )
    padded, own, version = getattr(sequence.data, _PADDED, (None, None, None))
    if padded is None or own is not live or version != compat.count_writes(sequence.data):
        places = (live.flatten().cumsum(0) - 1).clamp(min=0)
        padded = _filled(sequence.data[places].unflatten(0, live.shape), live, 0)
    return padded, live


def _reordered(x: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return x if order is None else x.index_select(dim, order)


def network(original: Any, self: Any, input: Any, hx: Any = None) -> Any:  # noqa: A002
    if not isinstance(input, PackedSequence):
        return original(self, input, hx)
    x, live = _unpacked(input)
    if torch.is_autocast_enabled(x.device.type) or (self.training and self.dropout and self.num_layers > 1):
        raise StrettoError(
            "The model runs a recurrent network on packed sequences under autocast, or with dropout active. "
            "Call `model.eval()`, and use `precision` in place of autocast."
        )
    is_lstm = self.mode == "LSTM"
    widths = [self.proj_size or self.hidden_size, *[self.hidden_size] * is_lstm]
    shapes = [(self.num_layers * (1 + self.bidirectional), x.shape[1], width) for width in widths]
    states = [x.new_zeros(shape) for shape in shapes] if hx is None else list(hx) if is_lstm else [hx]
    weights = [weight for direction in self.all_weights for weight in direction]
    self.check_input(input.data, input.batch_sizes)
    for state, shape in zip(states, shapes, strict=True):
        self.check_hidden_size(state, shape)
    states = states if hx is None else [_reordered(state, 1, input.sorted_indices) for state in states]
    options = self.mode.lower(), self.bias, self.num_layers, self.bidirectional
    output, *last = PACKED_RNN(x, live.sum(0), states, weights, *options)
    last = [_reordered(state, 1, input.unsorted_indices) for state in last]
    return input._replace(data=_data(output, live)), tuple(last) if is_lstm else last[0]


def pad(
    original: Any,
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    x, live = _unpacked(sequence)
    lengths, steps = live.sum(0), x.shape[0]
    x = _reordered(_filled(x, live, padding_value), 1, sequence.unsorted_indices)
    if total_length is None:
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= steps)
        x = x.index_select(0, torch.arange(longest, device=x.device))
    elif not statically_known_true(total_length == steps):
        filled: Any = steps
        if not statically_known_true(total_length >= steps):
            filled = lengths.max().item()
            # A plain `<=` would only narrow the number's range, which no call tests if the engine alone uses it.
            torch._check(torch.sym_max(filled, total_length) == total_length)
        places = torch.arange(total_length, device=x.device)
        x = _filled(x.index_select(0, places.clamp(max=steps - 1)), (places < filled)[:, None], padding_value)
    return x.transpose(0, 1) if batch_first else x, _reordered(lengths, 0, sequence.unsorted_indices).cpu()
