"""Padding in every mode. Amounts may be negative, or known only at run time."""

from functools import partial

from stretto.graph.sizes import Scalar, Size, minimum
from stretto.targets.tensorrt.builder import layout
from stretto.targets.tensorrt.builder.value import Value
from stretto.targets.tensorrt.converters.registry import aten, converts

_MODES = {"constant": "fill", "reflect": "reflect", "replicate": "clamp", "circular": "wrap"}


@converts(aten.pad.default)
def pad(x: Value, amounts: list[Size], mode: str, value: "Scalar | None") -> Value:
    pairs = {x.rank - 1 - index: pair for index, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True))}
    if mode == "circular":  # This mode alone crops first, and wraps what is left.
        for axis, (before, after) in pairs.items():
            crop = minimum(before, 0), minimum(after, 0)
            x = layout.narrow(x, axis, -crop[0], x.shape[axis] + crop[0] + crop[1])
            pairs[axis] = before - crop[0], after - crop[1]
    return layout.pad(x, pairs, _MODES[mode], 0 if value is None else value)


@converts(aten.constant_pad_nd.default)
def constant_pad(x: Value, amounts: list[Size], value: Scalar) -> Value:
    return pad(x, amounts, "constant", value)


def _pad_in(mode: str, x: Value, amounts: list[Size]) -> Value:
    return pad(x, amounts, mode, None)


converts(aten._pad_circular.default)(partial(_pad_in, "circular"))
for _rank in (1, 2, 3):
    converts(getattr(aten, f"reflection_pad{_rank}d").default)(partial(_pad_in, "reflect"))
    converts(getattr(aten, f"replication_pad{_rank}d").default)(partial(_pad_in, "replicate"))
