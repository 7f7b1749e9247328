"""What a model from a file returns when it has several outputs."""

from collections.abc import Iterable
from typing import Any

import torch


class Outputs(tuple[Any, ...]):
    """A tuple whose items can also be read by the names that the file gives them, as in `result["boxes"]`."""

    _names: tuple[str, ...] = ()

    @classmethod
    def of(cls, items: Iterable[Any], names: Iterable[str]) -> "Outputs":
        outputs = cls(items)
        outputs._names = tuple(names)
        return outputs

    def keys(self) -> tuple[str, ...]:
        return self._names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise KeyError(f"The model has no output {key!r}, only {list(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)


torch.serialization.add_safe_globals([Outputs])
