"""Sizes and conditions, worked out at many points at once."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from stretto.graph import sizes

Array: TypeAlias = np.ndarray[Any, Any]


def _rounding(function: Any) -> Any:
    return lambda x: function(x).astype(np.int64)


def _power(base: Any, exponent: Any) -> Any:
    """NumPy's integers would wrap around, and take no negative exponent."""
    real = np.float_power(base, exponent)
    return np.power(base, exponent) if np.all(abs(real) < 2**62) and np.all(exponent >= 0) else real


_VECTORISED: dict[str, Any] = sizes.FUNCTIONS | {
    "min": np.minimum, "max": np.maximum, "not": np.logical_not, "where": np.where, "log2": np.log2,
    "float": lambda x: x * 1.0, "trunc": _rounding(np.trunc), "floor": _rounding(np.floor),
    "ceil": _rounding(np.ceil), "round": _rounding(np.rint), "pow": _power, "log": np.log, "log10": np.log10,
}  # fmt: skip


def evaluate(size: Any, columns: Mapping[str, Array]) -> Array:
    """`columns` has each symbol's values, in arrays that broadcast together. So does the result."""
    known: dict[Any, Any] = {}  # Nested sizes repeat their parts many times.

    def compute(part: Any) -> Any:
        if not isinstance(part, sizes.Call):
            return sizes.evaluate(part, columns)
        if part.text not in known:
            known[part.text] = _VECTORISED[part.function](*map(compute, part.args))
        return known[part.text]

    with np.errstate(all="ignore"):
        values = compute(size)
    known.clear()  # `compute` refers to itself, so only the collector would free these.
    return np.broadcast_to(values, np.broadcast_shapes(*(column.shape for column in columns.values())))
