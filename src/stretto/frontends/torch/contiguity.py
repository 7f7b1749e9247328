"""Sets aside what `contiguous()` decides from sizes.

After `x[:, :n]`, it copies at some sizes and not at others. Each such call would double the paths through a model,
though the values are the same. It matters only to a model that writes to either tensor, or looks at their memory.
"""

from typing import Any

import torch

from stretto import compat

Decisions = dict[tuple[Any, Any], str]
_ON_MEMORY = ("stride", "as_strided", "storage_offset", "sym_stride", "sym_storage_offset", "set_", "resize_")


class Contiguity:
    def __init__(self) -> None:
        self.current: Decisions | None = None
        """Where decisions go during a call of `contiguous`."""
        self._calls: list[tuple[Decisions, list[tuple[torch.Tensor, int]]]] = []
        self._reads_memory = False

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._reads_memory |= getattr(function, "__name__", "").startswith(_ON_MEMORY)
        if function is not torch.Tensor.contiguous:
            return function(*args, **kwargs)
        decisions: Decisions = {}
        self.current = decisions
        try:
            result = function(*args, **kwargs)
        finally:
            self.current = None
        if decisions:
            self._calls.append((decisions, [(x, compat.count_writes(x)) for x in (args[0], result)]))
        return result

    def that_matter(self) -> Decisions:
        found: Decisions = {}
        for decisions, tensors in self._calls:
            if self._reads_memory or any(compat.count_writes(x) != count for x, count in tensors):
                found |= decisions
        return found
