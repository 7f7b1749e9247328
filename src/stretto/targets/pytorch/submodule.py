"""The op that calls a submodule as Python, for one that does not export. It lasts only as long as the process."""

import itertools
import weakref
from typing import Protocol

import torch
from torch import Tensor


class Callee(Protocol):
    name: str

    def run(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]: ...

    def shapes(self, tensors: list[Tensor], numbers: list[int]) -> list[Tensor]: ...


_CALLEES: weakref.WeakValueDictionary[int, Callee] = weakref.WeakValueDictionary()
_COUNT = itertools.count()


class Handle(int):
    """What the op knows a callee by. It keeps the callee alive, which a plain number would not."""

    callee: Callee

    @classmethod
    def of(cls, callee: Callee) -> "Handle":
        handle = cls(next(_COUNT))
        handle.callee = _CALLEES[int(handle)] = callee
        return handle


_LIBRARY = torch.library.Library("stretto_python", "DEF")
_LIBRARY.define("submodule(int handle, Tensor[] tensors, SymInt[] numbers) -> Tensor[]")
_LIBRARY.impl("submodule", lambda handle, *args: _CALLEES[handle].run(*args), "CompositeExplicitAutograd")
SUBMODULE = torch.ops.stretto_python.submodule.default
torch.library.register_fake(SUBMODULE, lambda handle, *args: _CALLEES[handle].shapes(*args), lib=_LIBRARY)
