"""A compiled model as servers and files see it: flat, named tensors in and out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Expr, Shape
from stretto.program.signature import Input, Signature
from stretto.program.tree import Tree


@dataclass(frozen=True)
class Port:
    name: str
    dtype: torch.dtype
    shape: Shape
    index: int
    """Its place among the leaves of a call, or of a result."""


def _plain(names: Iterable[str]) -> list[str]:
    """`batch['image']` as `batch.image`, which needs no quoting in a shell, a config or a file."""
    made: list[str] = []
    for name in names:
        plain = ".".join(re.findall(r"[\w-]+", name))
        while plain in made:
            plain += "_"
        made.append(plain)
    return made


def input_ports(signature: Signature) -> list[Port]:
    """The tensors, and each dynamic int as an int64 of rank 0, in `forward`'s order. The rest are fixed."""
    names = _plain(spec.name for spec in signature.inputs)
    ports = [
        Port(name, spec.dtype or torch.int64, spec.shape, index)
        for index, (name, spec) in enumerate(zip(names, signature.inputs, strict=True))
        if spec.dtype is not None or isinstance(spec.value, Expr)
    ]
    order = [*signature.positional, *signature.arguments]
    places = [order.index(name) for name, tree in signature.arguments.items() for _ in tree.names(name)]
    return sorted(ports, key=lambda port: places[port.index])


def output_names(tree: Tree) -> list[str]:
    """A dict's keys or a dataclass's fields, and otherwise `output`, `output.0` and so on."""
    tree = tree.children[0] if tree.kind == "effects" else tree  # The other leaves go back into arguments.
    return _plain(tree.names("" if tree.kind in ("mapping", "fields") else "output"))


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    leaves: list[Any] = []
    names = output_names(Tree.of(result, leaves))
    return {
        name: torch.tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else torch.as_tensor(leaf)
        for name, leaf in zip(names, leaves, strict=True)
        if isinstance(leaf, torch.Tensor | int | float)
    }


def leaves_from(signature: Signature, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
    """The leaves of a call, from a tensor for each input port."""
    leaves = [spec.value for spec in signature.inputs]
    for port in input_ports(signature):
        leaves[port.index] = _leaf(signature.inputs[port.index], tensors[port.name])
    return leaves


def _leaf(spec: Input, tensor: torch.Tensor) -> Any:
    if spec.shape:
        return tensor
    if tensor.numel() != 1:
        raise StrettoError(f"Input '{spec.name}' is one number, but has shape {list(tensor.shape)}. Give just one.")
    return tensor.reshape(()) if spec.dtype else int(tensor)


def by_position(signature: Signature) -> int:
    """How many of the arguments can be passed by position."""
    pairs = zip(signature.arguments, signature.positional, strict=False)
    return next(
        (i for i, (a, b) in enumerate(pairs) if a != b), min(len(signature.arguments), len(signature.positional))
    )


def as_call(signature: Signature, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    remaining, count = iter(leaves), by_position(signature)
    values = [(name, tree.build(remaining)) for name, tree in signature.arguments.items()]
    return tuple(value for _, value in values[:count]), dict(values[count:])


def dims(shape: Shape) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in shape]


def ranges(shape: Shape) -> dict[str, list[int]]:
    return {
        "min": [max(0, sizes.bounds(size)[0]) for size in shape],
        "opt": [sizes.tuned(size) for size in shape],
        "max": [sizes.bounds(size)[1] for size in shape],
    }
