"""The options of a compile, checked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from stretto import compat
from stretto.errors import StrettoError
from stretto.graph.aten import AtenGraph, Node
from stretto.targets.tensorrt.layers import LARGEST, EightBits

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float16, "int8": torch.float16}
"""What float32 is narrowed to at each precision."""
_PRECISIONS = {
    "fp8": "fp8 f8 float8_e4m3fn",
    "int8": "int8 i8",
    "fp16": "fp16 f16 float16 half",
    "bf16": "bf16 bfloat16",
    None: "none fp32 f32 float32 float",
}


def precision_of(given: Any) -> str | None:
    """From a name or any library's dtype. Of a set, as in Torch-TensorRT's `enabled_precisions`, the narrowest."""
    choices = given if isinstance(given, set | frozenset) else [given]
    words = {str(getattr(choice, "__name__", choice)).strip().lower().rpartition(".")[2] for choice in choices}
    found = [name for name, others in _PRECISIONS.items() if not words.isdisjoint(others.split())]
    if not found or not words <= set(" ".join(_PRECISIONS.values()).split()):
        raise StrettoError(
            f"`precision` is {given!r}. Use one of {list(HALF_TYPES)} or its dtype, or None to keep the model's dtypes."
        )
    return found[0]


def names_of(selection: Any, model: Any = None) -> tuple[str, ...]:
    """Ops, and submodules of `model` or their classes, given singly or several, as names."""
    several = isinstance(selection, list | tuple | set | frozenset)
    items = selection if several else [] if selection is None else [selection]
    return tuple(sorted({name for item in items for name in _names(item, model)}))


def _names(item: Any, model: Any) -> list[str]:
    if isinstance(item, str | compat.OpOverload | compat.OpOverloadPacket) and str(item).strip():
        return [str(item).strip().replace("::", ".").removeprefix("torch.ops.")]
    if op := compat.overload_of(item):
        return [str(op)]
    is_class = isinstance(item, type) and issubclass(item, torch.nn.Module)
    if not is_class and not isinstance(item, torch.nn.Module):
        raise StrettoError(
            f"`in_pytorch` and `in_fp32` cannot take {item!r}. Give an op, such as 'aten.softmax', or a submodule, "
            "its name or its class."
        )
    modules = model.named_modules(remove_duplicate=False) if isinstance(model, torch.nn.Module) else ()
    if names := [name for name, module in modules if (isinstance(module, item) if is_class else module is item)]:
        return names
    kind = item.__name__ if is_class else f"this {type(item).__name__}"
    raise StrettoError(f"No submodule of the model is {'a ' * is_class}{kind}. Give one that is, or its name.")


def selects(names: Iterable[str], node: Node) -> bool:
    """Whether a name is that of the node's op, as in "aten.add", or of a submodule that it is in."""
    op = str(node.op)
    return any(not name or f"{full}.".startswith(f"{name}.") for name in names for full in (op, node.origin.module))


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    """It may be given in any form that `precision_of` takes."""
    fallback: bool = True
    in_pytorch: tuple[str, ...] = ()
    in_fp32: tuple[str, ...] = ()
    flipped: tuple[str, ...] = ()
    """The rewrites on which tuning went against the default."""
    kernels: bool = True
    skip_padding: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "precision", precision_of(self.precision))
        for name in ("kernels", "skip_padding"):
            if not isinstance(value := getattr(self, name), bool):
                raise StrettoError(f"`{name}` is {value!r}. Give True or False.")

    @property
    def allows_kernels(self) -> bool:
        """Whether Stretto's own kernels may run a part of the model. `fallback=False` asks for TensorRT alone."""
        return self.kernels and bool(self.fallback)

    @property
    def eight_bits(self) -> EightBits | None:
        return next((kind for kind in LARGEST if kind == self.precision), None)

    def check_names(self, graphs: Iterable[AtenGraph]) -> None:
        nodes = [node for graph in graphs for node in graph.walk()]
        for option, names in (("in_pytorch", self.in_pytorch), ("in_fp32", self.in_fp32)):
            for name in names:
                if not any(selects([name], node) for node in nodes):
                    raise StrettoError(
                        f"`{option}` names '{name}', which is no op or submodule that the model runs. Name an "
                        "op as in 'aten.softmax', or a submodule as `named_modules()` does."
                    )

    def forced(self, graph: AtenGraph) -> AtenGraph:
        """`graph`, with the nodes that `in_pytorch` names marked as such."""
        refusal = "`in_pytorch` names it"
        return replace(
            graph, nodes=tuple(replace(n, refusal=refusal) if selects(self.in_pytorch, n) else n for n in graph.nodes)
        )
