"""Turns Stretto's dataclasses into JSON and back, with bulk data set aside.

An array in the JSON is a tuple, and an object is tagged by its "$". A dataclass has its tag
from `tags` and is one row of the document, which later rows refer to as {"$": "ref", "to": row}.
The last row is the whole. Every name is looked up in a table, or among what is already loaded.
"""

import dataclasses
import enum
import json
import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from stretto import compat
from stretto.archive.ops import find_op
from stretto.archive.tags import kinds
from stretto.errors import StrettoError
from stretto.graph import aten
from stretto.graph.sizes import FUNCTIONS, Call
from stretto.program.stand_in import StandIn, find_class
from stretto.program.steps import Variant
from stretto.program.tree import Tree
from stretto.targets.pytorch.launch import LAUNCH
from stretto.targets.pytorch.submodule import Handle
from stretto.targets.tensorrt.layers import Constant
from stretto.targets.tensorrt.step import Bucket, EngineStep
from stretto.weights import Blob, Bytes

_MAPPED = (Constant, EngineStep, Bucket, Variant)
"""The bulk data of these is only ever read, so it stays where the file is mapped. Any other is copied out."""
_CONTROL = {op.name(): op for op in vars(aten).values() if isinstance(op, compat.HigherOrderOperator)}
_TORCH_CONSTANTS = torch.dtype | torch.layout | torch.memory_format


@cache
def _torch_constants() -> dict[str, Any]:
    return {str(value): value for value in vars(torch).values() if issubclass(type(value), _TORCH_CONSTANTS)}


@dataclasses.dataclass(frozen=True)
class Encoded:
    text: bytes
    arrays: list[Bytes]
    plans: list[Blob]
    """Plans, kernels and any other `bytes`."""


class _Encoder:
    def __init__(self, more: Sequence[type]) -> None:
        self.kinds = {kind.cls: kind for kind in kinds(more)}
        self.arrays: list[Bytes] = []
        self.plans: list[Blob] = []
        self.rows: list[dict[str, Any]] = []
        self.numbers: dict[int, int] = {}

    def __call__(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if cls is tuple:
            return [self(item) for item in value]
        if not (kind := self.kinds.get(cls)):
            return self._foreign(value)
        if isinstance(value, enum.Enum):
            return {"$": kind.tag, "value": value.value}
        if id(value) not in self.numbers:
            fields = {name: self(getattr(value, attribute)) for name, attribute in kind.attributes.items()}
            self.numbers[id(value)] = len(self.rows)
            self.rows.append({"$": kind.tag, **fields})
        return {"$": "ref", "to": self.numbers[id(value)]}

    def _array(self, array: Bytes) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _foreign(self, value: Any) -> dict[str, Any]:
        match value:
            case np.generic() if value.dtype.kind in "biufc":
                return {"$": "numpy", "dtype": value.dtype.name, "value": self(value.item())}
            case Handle():
                raise StrettoError(
                    f"The model cannot be saved: submodule '{value.callee.name}' runs as Python, and a saved file "
                    "holds no code. Make that part a `torch.library` op, or compile the model in each process."
                )
            case float():
                return {"$": "float", "value": repr(float(value))}
            case complex():
                return {"$": "complex", "parts": self((value.real, value.imag))}
            case tuple():
                return self(tuple(value))  # type: ignore[no-any-return]
            case list():
                return {"$": "list", "items": [self(item) for item in value]}
            case set() | frozenset():
                return {"$": "set", "items": [self(item) for item in sorted(value, key=repr)]}
            case dict():
                return {"$": "dict", "items": [[self(key), self(item)] for key, item in value.items()]}
            case bytes() | memoryview():
                self.plans.append(value)
                return {"$": "plan", "index": len(self.plans) - 1}
            case np.ndarray() if value.dtype == np.uint8 and value.ndim == 1:
                return {"$": "bytes", "index": self._array(np.ascontiguousarray(value))}
            case torch.Tensor() if not value.is_quantized:
                form = {"dtype": self(value.dtype), "layout": self(value.layout), "shape": list(value.shape)}
                return {"$": "tensor", "index": self._array(_bytes_of(value)), **form}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"$": "torch", "name": str(value)}
            case torch.device():
                return {"$": "device", "name": str(value)}
            case compat.OpOverload() if value is LAUNCH:
                raise StrettoError(
                    "The model cannot be saved: it launches a Triton kernel, at the line that its report gives, and a "
                    "saved file holds no code. Put the launch in a `torch.library.triton_op`, or compile the model in "
                    "each process."
                )
            case compat.OpOverload():
                return {"$": "op", "name": str(value)}
            case compat.HigherOrderOperator() if value.name() in _CONTROL:
                return {"$": "control", "name": value.name()}
            case StandIn():
                return {"$": "class", "module": value.module, "name": value.name, "fields": list(value.fields)}
            case type():
                fields = getattr(value, "_fields", getattr(value, "__match_args__", ()))
                return {"$": "class", "module": value.__module__, "name": value.__qualname__, "fields": list(fields)}
        raise StrettoError(
            f"The model cannot be saved: its call holds a {type(value).__name__}, {value!r:.80}. Compile it with "
            "only tensors, numbers, strings and None as arguments, nested in tuples, lists, dicts or dataclasses."
        )


def _bytes_of(tensor: torch.Tensor) -> Bytes:
    """Its elements in row-major order. They are copied only if they do not lie so in host memory."""
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


class _Decoder:
    def __init__(self, encoded: Encoded, allowed: Collection[str], more: Sequence[type]) -> None:
        self.encoded, self.kinds = encoded, {kind.tag: kind for kind in kinds(more)}
        self.rows: list[Any] = []
        self.readers: dict[str, Callable[..., Any]] = {
            "ref": lambda to: self.rows[to],
            "numpy": lambda dtype, value: np.dtype(dtype).type(value),
            "float": lambda value: float(value),
            "complex": lambda parts: complex(*parts),
            "list": lambda items: list(items),
            "set": lambda items: frozenset(items),
            "dict": lambda items: dict(items),
            "torch": lambda name: _torch_constants()[name],
            "device": lambda name: torch.device(name),
            "op": lambda name: find_op(name, allowed),
            "control": lambda name: _CONTROL[name],
            "class": StandIn,
        }

    def __call__(self, value: Any, mapped: bool = False) -> Any:
        if type(value) is list:
            return tuple(self(item, mapped) for item in value)
        if type(value) is not dict:
            return value
        tag = value.pop("$")
        kind = self.kinds.get(tag)
        mapped = kind.cls in _MAPPED if kind else mapped
        fields = {name: self(item, mapped) for name, item in value.items()}
        if tag in ("plan", "bytes", "tensor"):
            return self._bulk(tag, mapped, **fields)
        if tag in self.readers:
            return self.readers[tag](**fields)
        if kind is None or not fields.keys() <= kind.attributes.keys():
            raise StrettoError(
                f"it holds a {tag!r:.80} with {list(fields)!r:.200}, which this version of Stretto does not know. "
                "Upgrade Stretto, or compile the model again."
            )
        fields = {kind.attributes[name]: item for name, item in fields.items()}
        if kind.cls is Tree and isinstance(fields.get("cls"), StandIn):
            fields["cls"] = find_class(fields["cls"], fields["kind"], fields["keys"])
        return _checked(kind.cls(**fields))

    def _bulk(self, tag: str, mapped: bool, index: int, **form: Any) -> Any:
        """Equal data is stored once, so two buffers that start at zero must not both be given that memory."""
        if tag == "plan":
            return self.encoded.plans[index] if mapped else bytes(self.encoded.plans[index])
        array = self.encoded.arrays[index] if mapped else self.encoded.arrays[index].copy()
        return _tensor(array, **form) if tag == "tensor" else array


def _tensor(data: Bytes, dtype: torch.dtype, layout: torch.layout, shape: tuple[int, ...]) -> torch.Tensor:
    flat = torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype, device="cpu")
    return flat.reshape(shape) if layout == torch.strided else flat.reshape(shape).to_sparse(layout=layout)


def _checked(value: Any) -> Any:
    # TensorRT gets a constant as an address, and reads as far as the shape says.
    if isinstance(value, Constant) and value.data.size != math.prod(value.shape) * _item_size(value.dtype):
        raise ValueError(f"{value} has {value.data.size} bytes")
    if isinstance(value, Call) and value.function not in FUNCTIONS:
        raise ValueError(f"no size function is called {value.function!r}")
    return value


def _item_size(dtype: str) -> int:
    return int(_torch_constants()[f"torch.{dtype}"].itemsize)


def encode(value: Any, more: Sequence[type] = ()) -> Encoded:
    """`value` is a dataclass. For a trace, `more` is the compiler's `TRACE_KINDS`."""
    encoder = _Encoder(more)
    encoder(value)
    rows = ",\n".join(json.dumps(row, separators=(",", ":"), allow_nan=False) for row in encoder.rows)
    return Encoded(f"[\n{rows}\n]\n".encode(), encoder.arrays, encoder.plans)


def decode(encoded: Encoded, allowed_ops: Collection[str] = (), more: Sequence[type] = ()) -> Any:
    """Raises `StrettoError` with a reason that starts "it", or any error if the text is malformed."""
    decoder = _Decoder(encoded, allowed_ops, more)
    for row in json.loads(encoded.text):
        decoder.rows.append(decoder(row))
    return decoder.rows[-1]
