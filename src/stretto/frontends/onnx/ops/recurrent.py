"""LSTM, GRU and plain recurrent layers. PyTorch's own run the usual ones, and a loop runs the rest."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.frontends.onnx.loops import TRUE, Loop, row_at, turns
from stretto.frontends.onnx.ops.shape import reverse_sequence
from stretto.frontends.onnx.registry import translates
from stretto.frontends.translation.interpreter import Values
from stretto.frontends.translation.values import Value

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "elu": (F.elu, (1.0,)),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
}
"""Each function, and the defaults of its `alpha` and `beta`."""
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_IN_PYTORCH = {"LSTM": (torch.lstm, (0, 2, 3, 1)), "GRU": (torch.gru, (1, 0, 2)), "RNN": (torch.rnn_tanh, (0,))}
"""PyTorch's layer, and ONNX's gates in its order."""


def _activations(names: list[str], alphas: list[float], betas: list[float]) -> list[Activation]:
    remaining = iter(alphas), iter(betas)

    def made(name: str) -> Activation:
        function, defaults = _ACTIVATIONS[name]
        options = [next(given, default) for given, default in zip(remaining, defaults, strict=False)]
        return lambda x: function(x, *options)

    return list(map(made, names))


def _in_pytorch(kind: str, x: Tensor, cells: list[list[Tensor]], state: list[Tensor]) -> list[Tensor]:
    layer, order = _IN_PYTORCH[kind]
    weights = [torch.cat([each.chunk(len(order))[gate] for gate in order]) for cell in cells for each in cell]
    first = state if kind == "LSTM" else state[0]
    y, *last = layer(x, first, weights, True, 1, 0.0, False, len(cells) == 2, False)  # type: ignore[operator]
    return [y.unflatten(2, (len(cells), -1)).transpose(1, 2), *last]


def _layer(kind: str) -> None:
    @translates(kind)
    def layer(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        hidden: Tensor | None,
        cell: Tensor | None,
        peepholes: Tensor | None,
        *,
        direction: str = "forward",
        layout: int = 0,
        activations: list[str] | None = None,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        clip: float | None = None,
        input_forget: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        x, ways, each = x.transpose(0, 1) if layout else x, w.shape[0], len(_USUAL[kind])
        blank = x.new_zeros(ways, x.shape[1], r.shape[2])
        given = (hidden, cell)[: 1 + (kind == "LSTM")]
        state = [blank if part is None else part.transpose(0, 1) if layout else part for part in given]
        bias = w.new_zeros(ways, 2 * w.shape[1]) if bias is None else bias
        cells = [[w[way], r[way], *bias[way].chunk(2)] for way in range(ways)]
        names = [name.lower() for name in activations or _USUAL[kind] * ways][: each * ways]
        plain = lengths is None and peepholes is None and clip is None and not input_forget and direction != "reverse"
        if plain and names == _USUAL[kind] * ways and (kind != "GRU" or linear_before_reset):
            y, *last = _in_pytorch(kind, x, cells, state)
        else:
            functions = _activations(names, activation_alpha or [], activation_beta or [])
            runs = []
            for way in range(ways):
                turn = _turn(kind, functions[way * each : (way + 1) * each], clip, input_forget, linear_before_reset)
                weights = [*cells[way], None if peepholes is None else peepholes[way]]
                backwards = way == 1 or direction == "reverse"
                runs.append(_looped(turn, x, weights, [part[way] for part in state], lengths, backwards))
            y, *last = (torch.stack(parts, -3) for parts in zip(*runs, strict=True))
        return (y.movedim(2, 0), *(part.transpose(0, 1) for part in last)) if layout else (y, *last)


def _turn(kind: str, functions: list[Activation], clip: float | None, coupled: int, reset_last: int) -> Any:
    """From the input's share of the gates, the other weights and the state, to the next state."""

    def act(which: int, x: Tensor) -> Tensor:
        return functions[which](x if clip is None else x.clamp(-clip, clip))

    def plain(gates: Tensor, r: Tensor, bias: Tensor, peepholes: None, hidden: Tensor) -> list[Tensor]:
        return [act(0, gates + F.linear(hidden, r, bias))]

    def gru(gates: Tensor, r: Tensor, bias: Tensor, peepholes: None, hidden: Tensor) -> list[Tensor]:
        size = 2 * r.shape[1]
        keep, reset = act(0, gates[:, :size] + F.linear(hidden, r[:size], bias[:size])).chunk(2, 1)
        past = F.linear(hidden if reset_last else reset * hidden, r[size:], bias[size:])
        return [(1 - keep) * act(1, gates[:, size:] + (reset * past if reset_last else past)) + keep * hidden]

    def lstm(gates: Tensor, r: Tensor, bias: Tensor, peepholes: Any, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        enter, leave, keep, new = (gates + F.linear(hidden, r, bias)).chunk(4, 1)
        peeps = (0, 0, 0) if peepholes is None else peepholes.chunk(3)
        enter = act(0, enter + peeps[0] * cell)
        cell = (1 - enter if coupled else act(0, keep + peeps[2] * cell)) * cell + enter * act(1, new)
        return [act(0, leave + peeps[1] * cell) * functions[2](cell), cell]

    return {"RNN": plain, "GRU": gru, "LSTM": lstm}[kind]


def _looped(
    turn: Any, x: Tensor, weights: list[Any], state: list[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    """One direction. Past a row's length its outputs are zero, and its state stands still."""

    def in_order(rows: Tensor) -> Tensor:
        return rows if not backwards else rows.flip(0) if lengths is None else reverse_sequence(rows, lengths)

    def step(reads: Values, time: Value, before: list[Tensor]) -> list[Any]:
        gates, active, *others = reads[0]
        after = turn(row_at(gates, time), *others, *before)
        if active is not None:
            after = [torch.where(row_at(active, time), *pair) for pair in zip(after, before, strict=True)]
        return [TRUE, *after, after[0]]

    w, r, input_bias, bias, peepholes = weights
    active = None if lengths is None else (torch.arange(x.shape[0], device=x.device)[:, None] < lengths)[..., None]
    # A traced loop must not be given two views of one tensor.
    reads = [
        F.linear(in_order(x), w, input_bias),
        active,
        *(n if n is None else n.clone() for n in (r, bias, peepholes)),
    ]
    *last, y = Loop(step, {0: reads}, x.device).run(turns(x.shape[0]), TRUE, state)
    return [in_order(y if active is None else torch.where(active, y, 0)), *last]


for _kind in _USUAL:
    _layer(_kind)
