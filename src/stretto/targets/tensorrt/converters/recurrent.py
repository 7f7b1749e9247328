"""RNN, GRU and LSTM, each direction of each layer as one loop. Gates and cell states are float32."""

from collections.abc import Callable, Sequence
from functools import partial

from stretto.errors import Unsupported
from stretto.graph.sizes import Expr, bounds
from stretto.targets.pytorch.library import PACKED_RNN
from stretto.targets.tensorrt.builder.control import scan
from stretto.targets.tensorrt.builder.elementwise import activation, where
from stretto.targets.tensorrt.builder.layout import concat, iota, narrow, pad
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.matmul import product
from stretto.targets.tensorrt.converters.registry import aten, converts

Cell = Callable[..., list[Value]]
"""From the input's share of the gates, the hidden state's share and the states, to the next states."""

_sigmoid, _tanh = partial(activation, "sigmoid"), partial(activation, "tanh")


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [narrow(x, -1, index * width, width) for index in range(count)]


def _lstm_cell(ours: Value, theirs: Value, hidden: Value, cell: Value) -> list[Value]:
    admit, keep, candidate, show = _gates(ours + theirs, 4)
    cell = _sigmoid(keep) * cell + _sigmoid(admit) * _tanh(candidate)
    return [_sigmoid(show) * _tanh(cell), cell]


def _gru_cell(ours: Value, theirs: Value, hidden: Value) -> list[Value]:
    (reset, update, fresh), (old_reset, old_update, old) = _gates(ours, 3), _gates(theirs, 3)
    candidate = _tanh(fresh + _sigmoid(reset + old_reset) * old)
    return [candidate + _sigmoid(update + old_update) * (hidden - candidate)]


def _affine(x: Value, weight: Value, bias: Value | None = None) -> Value:
    result = product(x.to(weight.dtype), weight, transpose_b=True)
    return result if bias is None else result + bias


def _direction(
    cell: Cell,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    reverse: bool,
    live: Value | None,
) -> list[Value]:
    """`live` says which steps of each row count, if not all do."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if has_biases else (None, None)

    def step(row: Value, hidden: Value, *others: Value) -> list[Value]:
        shares = row.widened(), _affine(hidden, hidden_weight, hidden_bias).widened()
        hidden, *after = cell(*shares, hidden.widened(), *others)
        for projection in rest[2 * has_biases :]:
            hidden = _affine(hidden, projection)
        return [hidden.to(x.dtype), *after]

    # The input's share of every step is one large product, outside the loop.
    rows = _affine(x, input_weight, input_bias)
    first, width = [states[0], *(state.widened() for state in states[1:])], rows.shape[2]
    if live is None:
        return scan(step, rows, first, reverse)

    def step_if_live(row: Value, *before: Value) -> list[Value]:
        counts, after = narrow(row, 1, width, 1) > 0, step(narrow(row, 1, 0, width), *before)
        return [where(counts, new, old) for new, old in zip(after, before, strict=True)]

    history, *last = scan(step_if_live, concat([rows, live.to(rows.dtype)], 2), first, reverse)
    return [where(live, history, 0), *last]


def _network(
    cell: Cell,
    x: Value,
    first: "Value | list[Value]",
    weights: list[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    lengths: Value | None = None,
) -> list[Value]:
    if train and dropout and layers > 1:
        raise Unsupported("dropout between its layers is active; call `model.eval()`")
    x = x.transpose(0, 1) if batch_first else x
    length, batch, _ = x.shape
    stacked = first if isinstance(first, list) else [first]
    live = None if lengths is None else (iota(length).unsqueeze(1) < lengths).unsqueeze(2)
    if isinstance(length, Expr) and isinstance(batch, int):
        # A spare row at the greatest length makes the states' shape dynamic too (`HANGING_LOOP`).
        x, *stacked = (pad(part, {1: (0, length // bounds(length)[1])}) for part in (x, *stacked))
        live = None if live is None else pad(live.to(x.dtype), {1: (0, length // bounds(length)[1])}) > 0
    directions = 1 + bidirectional
    each = len(weights) // (layers * directions)
    last = []
    for layer in range(layers):
        histories = []
        for direction in range(directions):
            index = layer * directions + direction
            states = [narrow(state, 0, index, 1).reshape(x.shape[1], state.shape[2]) for state in stacked]
            own = weights[index * each : (index + 1) * each]
            history, *states = _direction(cell, x, states, own, has_biases, direction == 1, live)
            histories.append(history)
            last.append([state.unsqueeze(0) for state in states])
        x = concat(histories, 2)
    results = x, *(concat(states, 0) for states in zip(*last, strict=True))
    x, *ends = (narrow(result, 1, 0, batch) for result in results)
    return [x.transpose(0, 1) if batch_first else x, *ends]


def _plain_cell(function: str, ours: Value, theirs: Value, hidden: Value) -> list[Value]:
    return [activation(function, ours + theirs)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": partial(_plain_cell, "tanh"),
    "rnn_relu": partial(_plain_cell, "relu"),
}
for _mode, _cell in _CELLS.items():
    converts(getattr(aten, _mode).input)(partial(_network, _cell))


@converts(PACKED_RNN)
def packed_rnn(
    x: Value,
    lengths: Value,
    states: list[Value],
    weights: list[Value],
    mode: str,
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Value]:
    return _network(
        _CELLS[mode], x, states, weights, has_biases, layers, 0, False, bidirectional, False, lengths=lengths
    )
