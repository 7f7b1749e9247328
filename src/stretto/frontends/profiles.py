"""Reads ranges that are given as TensorRT's smallest, tuned and largest shapes, and writes them in the short form.

[(1, 3), (4, 3), (8, 3)]    {"min_shape": ..., "opt_shape": ..., "max_shape": ...}    "--minShapes=x:1x3 ..."
"""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stretto.errors import StrettoError

_END = re.compile(r"-*(?:(min)(?:imum)?|(opt(?:im|imal)?|best)|(max)(?:imum)?)(?:[-_]?input)?(?:[-_]?shapes?)?", re.I)
_FLAG = re.compile(r"(?:^|\s)(--[\w-]+)(?:=|(?=\s|$))")
_ENDS = ("min", "opt", "max")
_FIELDS = [f"{end}_{kind}shape" for end in (*_ENDS, "optim") for kind in ("", "input_")]
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "i64": "int64", "b": "bool"}


def _end(key: Any) -> str | None:
    match = _END.fullmatch(str(key))
    return _ENDS[match.lastindex - 1] if match and match.lastindex else None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_profile(value: Any) -> bool:
    def is_shape(item: Any) -> bool:
        return _is_list(item) or (isinstance(item, str) and bool(re.fullmatch("[0-9]+(x[0-9]+)+", item)))

    return _is_list(value) and len(value) > 0 and all(map(is_shape, value))


def _fields(entry: Any) -> dict[Any, Any] | None:
    """Those of a dict, or of an object such as the `Input` of Torch-TensorRT or of Paddle."""
    if isinstance(entry, Mapping):
        return dict(entry)
    names = (*_FIELDS, "shape", "dtype", "input_data_type", "name")
    found = {name: value for name in names if (value := getattr(entry, name, None)) is not None}
    if isinstance(found.get("shape"), Mapping):
        found |= found.pop("shape")
    return found if not _is_list(entry) and ("shape" in found or any(map(_end, found))) else None


def _by_input(given: Any, first: str) -> dict[str, Any]:
    """One end for all inputs: a dict, trtexec's `image:1x3x8x8,'mask:0':1x8`, or the shape of the first input."""
    if isinstance(given, str) and ":" in given:
        parts = (part.rpartition(":") for part in given.strip(" '\"").split(","))
        return {name.strip(" '\""): shape for name, _, shape in parts}
    return dict(given) if isinstance(given, Mapping) else {first: given}


def _in_order(low: Any, second: Any, third: Any) -> dict[str, Any]:
    """Paddle takes the largest before the tuned, and the sizes tell which order is meant."""
    volumes = [sum(sum(_shape(name, shape)) for name, shape in end.items()) for end in (second, third)]
    return dict(zip(_ENDS, (low, third, second) if volumes[0] > volumes[1] else (low, second, third), strict=True))


def by_input(shapes: Any, names: Sequence[str]) -> Any:
    """`shapes` with one entry for each input, if it has one for each end of the ranges or is itself one entry."""
    words = [shapes] if isinstance(shapes, str) else shapes
    if _is_list(words) and all(isinstance(word, str) for word in words) and _FLAG.match(line := " ".join(words)):
        _, *parts = _FLAG.split(line)
        shapes = dict(zip(parts[::2], parts[1::2], strict=True))
        if unknown := [flag for flag in shapes if not _end(flag)]:
            raise StrettoError(
                f"`shapes` has {unknown[0]}. Of trtexec's flags, give --minShapes, --optShapes and --maxShapes."
            )
    elif _is_list(shapes) and len(shapes) == 3:
        if all(isinstance(end, Mapping) and "shape" not in end and not any(map(_end, end)) for end in shapes):
            shapes = _in_order(*shapes)
        elif len(names) < 3 and _is_profile(shapes) and not any(map(_is_profile, shapes)):
            return [shapes]
    if isinstance(shapes, Mapping) and shapes and all(_end(key) and key not in names for key in shapes):
        ends = {key: _by_input(given, next(iter(names), "")) for key, given in shapes.items() if given is not None}
        inputs = dict.fromkeys(name for end in ends.values() for name in end)
        return {name: {key: end[name] for key, end in ends.items() if name in end} for name in inputs}
    if isinstance(shapes, Mapping) and not any(_end(key) and key not in names for key in shapes):
        return shapes
    entries = shapes if _is_list(shapes) else [shapes] if _fields(shapes) else []
    labels = [(_fields(entry) or {}).get("name") for entry in entries]
    if entries and all(label in names for label in labels) and len(set(labels)) == len(labels):
        return dict(zip(labels, entries, strict=True))
    return list(entries) if len(entries) else shapes


def _shape(name: str, given: Any) -> tuple[int, ...]:
    try:
        words = re.split(r"[\sxX,]+", given.strip(" []()'\"")) if isinstance(given, str) else given
        shape = tuple(int(size) if isinstance(size, str) else operator.index(size) for size in words)
        if min(shape, default=0) >= 0:
            return shape
    except (TypeError, ValueError):
        pass
    raise StrettoError(
        f"`shapes` for input '{name}' has {given!r}, which is no shape. Give sizes as in (8, 3, 224, 224)."
    )


def _dtype(given: Any) -> str:
    name = str(getattr(given, "__name__", given)).rpartition(".")[2].lower()
    return "" if given is None or name == "unknown" else f":{_DTYPES.get(name, name)}"


def as_text(name: str, entry: Any) -> Any:
    """An input's entry in the short form, if it is in one of these. With no `opt`, the usual size is tuned for."""
    if _is_profile(entry):
        if len(entry) not in (2, 3):
            raise StrettoError(f"`shapes` gives input '{name}' {len(entry)} shapes. Give three: min, opt and max.")
        entry = dict(zip(_ENDS[:: 4 - len(entry)], entry, strict=True))
    if isinstance(entry, torch.Tensor) or (fields := _fields(entry)) is None:
        return entry
    dtype = _dtype(fields.pop("dtype", None) or fields.pop("input_data_type", None))
    fields.pop("name", None)
    ends = {_end(key) or key: _shape(name, given) for key, given in fields.items()}
    if ends.keys() in ({"shape"}, {"opt"}):  # As trtexec takes a lone `--optShapes`.
        ends = dict.fromkeys(_ENDS, *ends.values())
    if not {"min", "max"} <= ends.keys() <= {*_ENDS}:
        raise StrettoError(f"`shapes` for input '{name}' has {list(fields)}. Give its min, opt and max shapes.")
    low, tuned, high = ends["min"], ends.get("opt", ends["max"]), ends["max"]
    if not len(low) == len(tuned) == len(high) or not all(
        a <= b <= c for a, b, c in zip(low, tuned, high, strict=True)
    ):
        listed = ", ".join(f"{end} {list(ends[end])}" for end in _ENDS if end in ends)
        raise StrettoError(
            f"`shapes` for input '{name}' has {listed}. Give shapes of one rank, with min <= opt <= max on each axis."
        )
    axes = zip(low, tuned, high, strict=True)
    return ",".join(str(a) if a == c else f"{a}..{c}" + f"@{b}" * ("opt" in ends) for a, b, c in axes) + dtype


def inputs_in(shapes: Any, names: Sequence[str]) -> list[str]:
    """The inputs that `shapes` gives in one of these forms."""
    entries = by_input(shapes, names)
    pairs = entries.items() if isinstance(entries, Mapping) else zip(names, entries or (), strict=False)
    return [name for name, entry in pairs if as_text(name, entry) is not entry]
