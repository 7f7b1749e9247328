"""The nesting of a call's arguments or results, apart from their leaves."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from stretto.compat import pytree
from stretto.errors import StrettoError
from stretto.program.objects import build_object, open_object
from stretto.program.outputs import Outputs
from stretto.program.stand_in import Row, StandIn, find_class, with_classes

Kind = Literal["leaf", "sequence", "named", "mapping", "fields", "registered", "object", "effects"]


def _open(value: Any) -> tuple[Kind, tuple[Any, ...], list[Any], Any]:
    """A container's kind, keys, children and context."""
    cls = type(value)
    if isinstance(value, tuple | list) and cls is not Outputs:
        kind: Kind = "named" if hasattr(cls, "_fields") and cls is not Row else "sequence"
        return kind, tuple(range(len(value))), list(value), None
    if dataclasses.is_dataclass(cls):
        # transformers' outputs are dataclasses and mappings at once, with keys for what is set.
        names = tuple(value) if isinstance(value, Mapping) else tuple(f.name for f in dataclasses.fields(cls) if f.init)
        return "fields", names, [getattr(value, name) for name in names], None
    if isinstance(value, Mapping):
        return "mapping", tuple(value), list(value.values()), None
    if cls in pytree.SUPPORTED_NODES:
        children, context = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
        return "registered", tuple(range(len(children))), list(children), context
    if opened := open_object(value):
        return "object", *opened
    return "leaf", (), [], None


@dataclass(frozen=True)
class Tree:
    kind: Kind = "leaf"
    cls: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Tree", ...] = ()
    context: Any = None
    """For a leaf, "cpu" if it is a result that the model puts there while it runs on a GPU."""

    @classmethod
    def of(cls, value: Any, leaves: list[Any]) -> "Tree":
        """The nesting of `value`, whose leaves are appended to `leaves`."""
        kind, keys, children, context = _open(value)
        if kind == "leaf":
            leaves.append(value)
            return LEAF
        return cls(kind, type(value), keys, tuple(cls.of(child, leaves) for child in children), context)

    def keeping_on_cpu(self, flags: Iterator[bool]) -> "Tree":
        """The tree, with those leaves marked whose flag is set."""
        if self.kind == "leaf":
            return Tree(context="cpu") if next(flags) else self
        return dataclasses.replace(self, children=tuple(child.keeping_on_cpu(flags) for child in self.children))

    def _child_name(self, name: str, key: Any) -> str:
        return f"{name}.{key}" if self.kind in ("fields", "object") else f"{name}[{key!r}]"

    def names(self, name: str) -> Iterator[str]:
        """How one would write each leaf of a value called `name`."""
        if self.kind == "leaf":
            yield name
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.names(self._child_name(name, key))

    def mappings(self, name: str, value: Any = None) -> Iterator[tuple[str, tuple[Any, ...], Any]]:
        """The name and keys of each dict, and what stands in its place in `value`, which is nested alike."""
        if self.kind == "mapping":
            yield name, self.keys, value
        given = dict(zip(*_open(value)[1:3], strict=True))
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.mappings(self._child_name(name, key), given.get(key))

    def flatten(self, value: Any, name: str, leaves: list[Any]) -> None:
        """Append the leaves of `value`, which must be nested like this tree."""
        if self.kind == "leaf":
            leaves.append(value)
            return
        kind, keys, children, context = _open(value)
        if kind == "leaf" or set(keys) != set(self.keys) or context != self.context:
            found = type(value).__name__ + ("" if kind == "leaf" else f" with entries {list(keys)}")
            raise StrettoError(
                f"Input '{name}' is a {found}, but the model was compiled for a {self.cls.__name__} with "
                f"entries {list(self.keys)}. Pass that structure, or compile again with this one."
            )
        given = dict(zip(keys, children, strict=True))
        for key, child in zip(self.keys, self.children, strict=True):
            child.flatten(given[key], self._child_name(name, key), leaves)

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            leaf = next(leaves)
            return leaf.cpu() if self.context and isinstance(leaf, torch.Tensor) else leaf
        children = [child.build(leaves) for child in self.children]
        if self.kind == "effects":  # The result under None, and by name each argument that the call refills.
            return dict(zip(self.keys, children, strict=True))
        cls = find_class(self.cls, self.kind, self.keys) if isinstance(self.cls, StandIn) else self.cls
        if isinstance(cls, StandIn):
            return cls.build(self.kind, self.keys, children, self.context)
        if self.kind == "object":
            return build_object(cls, self.keys, children, with_classes(self.context))
        if self.kind == "sequence":
            return cls(children)
        if cls is torch.nn.utils.rnn.PackedSequence:  # Its batch sizes must be on the CPU, wherever the rest is.
            children[1] = children[1].cpu()
        if self.kind == "named":
            return cls(*children)
        if self.kind == "registered":
            return pytree.SUPPORTED_NODES[cls].unflatten_fn(children, with_classes(self.context))
        entries = dict(zip(self.keys, children, strict=True))
        if self.kind == "fields":
            return cls(**entries)
        return cls(None, entries) if hasattr(cls, "default_factory") else cls(entries)


LEAF = Tree()
