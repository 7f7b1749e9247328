"""Opens an ONNX file, and reads its tensors from it or from the files beside it."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError

from stretto.errors import StrettoError, summarize
from stretto.frontends.onnx.dtypes import GRIDS, carried


def open_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise StrettoError(f"There is no file '{path}'. Give the path of an ONNX model.")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise StrettoError(f"'{path}' is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise StrettoError(
            f"'{path}' is not an ONNX model, or is cut short ({summarize(error)}). Copy or export it again."
        ) from None


def read_tensor(proto: onnx.TensorProto, name: str, model: Path | None) -> torch.Tensor:
    """`model` is the file that holds `proto`, if any does."""
    code, shape = proto.data_type, list(proto.dims)
    dtype = GRIDS[code][0] if code in GRIDS else carried(code, f"the constant '{name}'")
    if min(shape, default=0) < 0:
        raise ValueError(f"'{name}' has the shape {shape}")
    if not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device="cpu")
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raw = _external(proto, name, model, math.prod(shape) * dtype.itemsize)
        if code not in GRIDS:
            flat = torch.frombuffer(raw, dtype=torch.uint8)
            return (flat != 0 if dtype == torch.bool else flat.view(dtype)).reshape(shape)
        proto = onnx.TensorProto(dims=shape, data_type=code, raw_data=bytes(raw))
    array = onnx.numpy_helper.to_array(proto)
    known_to_numpy = code not in GRIDS and dtype != torch.bfloat16
    return torch.from_numpy(np.array(array, None if known_to_numpy else np.float32)).to(dtype)


def read_sparse(proto: onnx.SparseTensorProto, name: str, model: Path | None) -> torch.Tensor:
    values, places = (read_tensor(part, name, model) for part in (proto.values, proto.indices))
    dense = values.new_zeros(list(proto.dims))
    (dense if places.ndim == 2 else dense.view(-1)).index_put_(places.reshape(len(places), -1).unbind(1), values)
    return dense


def _external(proto: onnx.TensorProto, name: str, model: Path | None, most: int) -> bytearray:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries["location"]
    if model is None:
        raise StrettoError(f"The weight '{name}' is kept in the file '{location}'. Give the model by its path.")
    path = Path(os.path.realpath(model.parent / location))
    # A download cache links a model and its data to two files that lie side by side elsewhere.
    beside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if not beside or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == os.pardir:
        raise StrettoError(
            f"The weight '{name}' is kept in '{location}', which leads out of the model's folder. "
            "Stretto reads data only from within that folder, so save the model and its data together."
        )
    if not path.is_file():
        raise StrettoError(f"The weight '{name}' is kept in '{model.parent / location}'. Put that file there.")
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", min(most, size - offset)))
    if not 0 <= offset < offset + length <= size or (length != most and proto.data_type not in GRIDS):
        raise StrettoError(
            f"'{model.parent / location}' is truncated or belongs to another model: it does not hold all of the "
            f"weight '{name}'. Copy it again."
        )
    with path.open("rb") as file:
        file.seek(offset)
        file.readinto(raw := bytearray(length))
    return raw
