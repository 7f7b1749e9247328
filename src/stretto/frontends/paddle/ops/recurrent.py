"""LSTM, GRU and plain recurrent layers. Sequences are [time, batch, features], with PyTorch's order of gates."""

from typing import Any

import torch
from torch import Tensor

from stretto.frontends.paddle.registry import translates

_LAYERS: dict[str, Any] = {"LSTM": torch.lstm, "GRU": torch.gru, "RNN_TANH": torch.rnn_tanh, "RNN_RELU": torch.rnn_relu}
_SATURATED = 1e4


@translates("rnn")
def rnn(
    x: Tensor,
    pre_state: list[Tensor],
    weight_list: list[Tensor],
    sequence_length: Tensor | None,
    dropout_state: Any,
    *,
    mode: str,
    is_bidirec: bool = False,
    num_layers: int = 1,
) -> tuple[Tensor, None, list[Tensor]]:
    # Paddle lists the two matrices of every cell first, then their biases.
    half = len(weight_list) // 2
    cells = [[*weight_list[i : i + 2], *weight_list[half + i : half + i + 2]] for i in range(0, half, 2)]
    if sequence_length is None:
        y, *state = _run(mode, x, pre_state, [weight for cell in cells for weight in cell], num_layers, is_bidirec)
        return y, None, state
    directions, states = 1 + is_bidirec, []
    for layer in range(num_layers):
        outputs = []
        for cell in range(layer * directions, (layer + 1) * directions):
            first = [state[cell : cell + 1] for state in pre_state]
            y, last = _padded(mode, x, first, cells[cell], sequence_length.long(), backwards=bool(cell % directions))
            outputs.append(y)
            states.append(last)
        x = torch.cat(outputs, 2)
    return x, None, [torch.cat(parts) for parts in zip(*states, strict=True)]


def _run(mode: str, x: Tensor, state: list[Tensor], weights: list[Tensor], layers: int, both_ways: bool) -> Any:
    return _LAYERS[mode](x, state if mode == "LSTM" else state[0], weights, True, layers, 0.0, False, both_ways, False)


def _padded(
    mode: str, x: Tensor, state: list[Tensor], weights: list[Tensor], lengths: Tensor, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    """One cell over sequences of different lengths: outputs are zero past the end, and the state stops there."""

    def at(sequence: Tensor, times: Tensor) -> Tensor:
        return sequence.gather(0, times.unsqueeze(2).expand(-1, -1, sequence.shape[2]))

    time = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    past = (time >= lengths).unsqueeze(2)
    mirrored = (lengths - 1 - time).clamp(min=0)
    x = (at(x, mirrored) if backwards else x).masked_fill(past, 0)
    if mode == "LSTM":  # One more feature shuts the input gate and opens the forget gate, which holds the cell.
        gates = weights[0].new_tensor([-_SATURATED, _SATURATED, 0, 0]).repeat_interleave(state[0].shape[2])
        x, weights = torch.cat([x, past.to(x.dtype)], 2), [torch.cat([weights[0], gates[:, None]], 1), *weights[1:]]
    y, _, *cell = _run(mode, x, state, weights, 1, False)
    hidden = at(torch.cat([state[0], y]), lengths.unsqueeze(0))
    return (at(y, mirrored) if backwards else y).masked_fill(past, 0), [hidden, *cell]
