"""What a loaded model returns in place of a container class that this process has not imported."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.compat import pytree
from stretto.program.objects import build_object
from stretto.program.outputs import Outputs


class Record(dict[Any, Any]):
    """A dict whose entries are also attributes, and can be read by position as transformers' outputs can."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no '{name}', only {list(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if by_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class Row(tuple[Any, ...]):
    """A tuple whose items are also attributes."""

    _fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, items: Any, fields: Any) -> "Row":
        row = cls(items)
        row._fields = tuple(fields)
        return row

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"The result has no '{name}', only {list(self._fields)}")
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


class _Plain:
    """Takes any attributes."""


pytree.register_pytree_node(
    Record, lambda record: (list(record.values()), list(record)), lambda v, keys: Record(zip(keys, v, strict=True))
)
pytree.register_pytree_node(Row, lambda row: (list(row), row._fields), Row.of)
pytree.register_pytree_node(
    Outputs, lambda outputs: (list(outputs), list(outputs.keys())), Outputs.of, serialized_type_name="stretto.Outputs"
)


@dataclass(frozen=True, eq=False)
class StandIn:
    """A class that is known only by name. It equals the class itself, once that is imported."""

    module: str
    name: str
    fields: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return self.name.rpartition(".")[2]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, StandIn):
            return (self.module, self.name) == (other.module, other.name)
        return isinstance(other, type) and (self.module, self.name) == (other.__module__, other.__qualname__)

    def __hash__(self) -> int:
        return hash((self.module, self.name))

    def imported(self) -> "type | StandIn":
        """The class itself if it is there. No import is triggered, not even a lazy one."""
        found: Any = sys.modules.get(self.module)
        for name in self.name.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        return found if isinstance(found, type) else self

    def build(self, kind: str, keys: Sequence[Any], children: list[Any], context: Any) -> Any:
        if kind == "object":
            return Record(vars(build_object(_Plain, tuple(keys), children, context)))
        if kind in ("fields", "mapping"):
            return Record(zip(keys, children, strict=True))
        return Row.of(children, self.fields if len(self.fields) == len(children) and kind != "registered" else ())


def find_class(wanted: StandIn, kind: str, keys: Sequence[Any]) -> Any:
    """The class itself if it is imported and is such a container, so that a file cannot have just any called."""
    found = wanted.imported()
    if not isinstance(found, type):
        return wanted
    if kind == "sequence":
        fits = issubclass(found, tuple | list) and not hasattr(found, "_fields")
    elif kind == "named":
        fits = issubclass(found, tuple) and getattr(found, "_fields", None) == wanted.fields
    elif kind == "fields":
        fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
        required = {f.name for f in fields if f.init and f.default is f.default_factory is dataclasses.MISSING}
        fits = bool(fields) and required <= set(keys) <= {field.name for field in fields}
    elif kind == "object":  # It is filled in without being called, and must not act when it is dropped.
        fits = bool(found.__dictoffset__) and not hasattr(found, "__del__")
    else:
        fits = issubclass(found, Mapping) if kind == "mapping" else found in pytree.SUPPORTED_NODES
    return found if fits else wanted


def with_classes(context: Any) -> Any:
    """What a container holds apart from its children, which may include classes."""
    if type(context) in (tuple, list):
        return type(context)(map(with_classes, context))
    return context.imported() if isinstance(context, StandIn) else context
