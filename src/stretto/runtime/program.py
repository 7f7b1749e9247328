"""A compiled model as data: engines and PyTorch calls that pass tensors through numbered slots."""

from dataclasses import dataclass
from typing import Any

import torch

from stretto.ir.graph import Graph
from stretto.ir.sizes import Condition
from stretto.runtime.report import Report
from stretto.runtime.signature import Signature
from stretto.runtime.tree import Tree


@dataclass(frozen=True)
class Slot:
    """A use of a slot's tensor, as `dtype`. The first slots hold the call's leaves."""

    index: int
    dtype: torch.dtype
    copy: bool = False


@dataclass(frozen=True, eq=False)
class EngineStep:
    graph: Graph
    plan: bytes
    inputs: tuple[int | None, ...]
    """A slot for each input. None marks an empty tensor that is there only for its shape."""
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TorchStep:
    op: Any
    args: tuple[Any, ...]
    """As in the op's schema, with slots for tensors and expressions for sizes."""
    outputs: tuple[int | None, ...]
    measures: tuple[Any, ...]
    """Where the data decides a result's shape or a result is a number: that shape or number."""


@dataclass(frozen=True, eq=False)
class Variant:
    """The model at the sizes where `condition` holds."""

    condition: Condition
    constants: dict[int, torch.Tensor]
    state: dict[int, str]
    steps: tuple[EngineStep | TorchStep, ...]
    checks: tuple[Condition, ...]
    writes: dict[int, Slot]
    outputs: tuple[Any, ...]
    tree: Tree


@dataclass(frozen=True, eq=False)
class Program:
    signature: Signature
    variants: tuple[Variant, ...]
    refusals: tuple[tuple[Condition, str], ...]
    """Sizes in range that no variant takes, and why."""
    state: dict[str, torch.Tensor]
    """Buffers that calls update."""
    tensorrt: str
    """The module that built the plans."""
    report: Report
