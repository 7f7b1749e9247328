"""Reads a model's inputs from files, and writes its outputs to one."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from stretto.archive.atomic import replacing
from stretto.cli.console import Output
from stretto.errors import StrettoError, summarize
from stretto.program.ports import Port, input_ports, leaves_from
from stretto.program.signature import Signature, dtype_name
from stretto.runtime.arguments import from_numpy, to_numpy

FORMATS = (".npy", ".npz", ".safetensors")


def _load(path: Path) -> list[tuple[str | None, torch.Tensor]]:
    """A file's arrays, with their names if they have any."""
    if not path.is_file():
        raise StrettoError(f"There is no file '{path}'. Give a .npy, .npz or .safetensors file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return list(safetensors.torch.load_file(path).items())
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [(None, from_numpy(loaded))]
        with loaded:
            unnamed = [f"arr_{index}" for index in range(len(loaded))]  # As `numpy.savez` calls them.
            return [(None if name in unnamed else name, from_numpy(loaded[name])) for name in loaded]
    except Exception as error:
        cause = "it is of another format, or holds Python objects" if "pickle" in str(error) else summarize(error)
        raise StrettoError(
            f"'{path}' does not load as arrays of numbers ({cause}). "
            "Write it with `numpy.save`, `numpy.savez` or safetensors."
        ) from error


def read(words: Sequence[str]) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """The unnamed and the named arrays in files that are each given as `FILE` or `NAME=FILE`."""
    unnamed: list[torch.Tensor] = []
    named: dict[str, torch.Tensor] = {}
    for word in words:
        name, equals, file = word.partition("=")
        if not equals or Path(word).expanduser().exists():
            name, file = "", word
        arrays = _load(Path(file).expanduser())
        if name := name.strip():
            arrays = [pair for pair in arrays if pair[0] == name] or arrays
            if len(arrays) != 1:
                raise StrettoError(
                    f"'{file}' holds {[key for key, _ in arrays]}, and no '{name}'. Leave out '{name}='."
                )
        for key, array in arrays:
            if (key := name or key) in named:
                raise StrettoError(f"Input '{key}' is given twice. Give it once.")
            if key is None:
                unnamed.append(array)
            else:
                named[key] = array
    return unnamed, named


def read_call(out: Output, signature: Signature, words: Sequence[str]) -> list[Any]:
    """The leaves of a call."""
    ports = {port.name: port for port in input_ports(signature)}
    unnamed, named = read(words)
    if len(ports) == len(named) == 1 and not unnamed:  # With one array for one input, its name does not matter.
        named = dict(zip(ports, named.values(), strict=True))
    free = [name for name in ports if name not in named]
    unknown = [name for name in named if name not in ports]
    if len(unnamed) != len(free):
        given = [*named, *["an unnamed array"] * len(unnamed)]
        raise StrettoError(
            f"The model takes {', '.join(ports) or 'no input'}, but the files hold {', '.join(given) or 'nothing'}. "
            "Give one array for each input, in order or as NAME=FILE."
        )
    if unknown:
        out.warn(f"The model has no input called {', '.join(unknown)}, so that is left out.")
    named |= dict(zip(free, unnamed, strict=True))
    leaves = leaves_from(signature, {name: _converted(out, port, named[name]) for name, port in ports.items()})
    signature.bind(leaves)
    return leaves


def _converted(out: Output, port: Port, array: torch.Tensor) -> torch.Tensor:
    """NumPy's default is float64 and it has no bfloat16, so floats may be rounded. No other value may change."""
    if array.dtype == port.dtype:
        return array
    types = f"Input '{port.name}' is {dtype_name(array.dtype)}, and the model takes {dtype_name(port.dtype)}"
    if array.is_complex() and not port.dtype.is_complex:
        raise StrettoError(f"{types}. Save its real part, or its magnitude.")
    converted = array.to(port.dtype)
    if array.is_floating_point() and port.dtype.is_floating_point:
        kept = torch.equal(converted.isfinite(), array.isfinite())
    else:
        kept = torch.equal(converted.to(array.dtype), array) and torch.equal(converted.double(), array.double())
    if not kept:
        raise StrettoError(f"{types}, which cannot hold its values. Save it as that type.")
    out.warn(f"{types}, so it is converted.")
    return converted


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise StrettoError(f"'{path}' is of no format that Stretto writes. End it in one of {', '.join(FORMATS)}.")


def write(path: Path, outputs: Mapping[str, torch.Tensor]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(outputs) != 1:
        raise StrettoError(f"The model returns {list(outputs)}, and a .npy holds one array. Write a .npz instead.")
    with replacing(path) as file:
        if suffix == ".safetensors":
            file.write(safetensors.torch.save({name: x.contiguous().clone() for name, x in outputs.items()}))
        elif suffix == ".npy":
            np.save(file, to_numpy(*outputs.values()))
        else:  # `numpy.savez` would take an output called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, to_numpy(tensor))
