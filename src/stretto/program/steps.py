"""A compiled model as data: engines and PyTorch calls that pass tensors through numbered slots."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from stretto.graph.sizes import Condition
from stretto.program.report import Report
from stretto.program.signature import Signature
from stretto.program.tree import Tree
from stretto.targets.tensorrt.layers import PRODUCTS
from stretto.targets.tensorrt.layers.graph import Graph


@dataclass(frozen=True)
class Slot:
    """A use of a slot's tensor, as `dtype`. The first slots hold the call's leaves."""

    index: int
    dtype: torch.dtype
    copy: bool = False


@dataclass(frozen=True)
class Outline:
    """What running an engine needs to know of its layers."""

    products: int
    has_control_flow: bool


@dataclass(frozen=True, eq=False)
class EngineStep:
    graph: Graph
    plan: bytes
    inputs: tuple[int | None, ...]
    """A slot for each input. None marks an empty tensor that is there only for its shape."""
    outputs: tuple[int, ...]
    left_out: Outline | None = None
    """Stands for the graph's layers in a model that was saved without them."""

    @cached_property
    def outline(self) -> Outline:
        products = sum(isinstance(layer.op, PRODUCTS) for layer in self.graph.layers)
        return self.left_out or Outline(products, self.graph.has_control_flow)


@dataclass(frozen=True, eq=False)
class TorchStep:
    op: Any
    args: tuple[Any, ...]
    """As in the op's schema, with slots for tensors and expressions for sizes."""
    outputs: tuple[int | None, ...]
    measures: tuple[Any, ...]
    """Where the data decides a result's shape or a result is a number: that shape or number."""


@dataclass(frozen=True, eq=False)
class ControlStep:
    """A branch or a loop that the host runs, because its bodies do not fit in one layer."""

    kind: Literal["cond", "while"]
    args: tuple[Any, ...]
    """The blocks' inputs. For a branch, its condition comes first."""
    outputs: tuple[int | None, ...]
    measures: tuple[Any, ...]
    blocks: tuple["Variant", ...]
    """Those for true and for false, or the test and a step, whose results replace the first inputs."""


Step = EngineStep | TorchStep | ControlStep


@dataclass(frozen=True, eq=False)
class Variant:
    """The model at the sizes where `condition` holds."""

    condition: Condition
    constants: dict[int, torch.Tensor]
    state: dict[int, str]
    steps: tuple[Step, ...]
    checks: tuple[Condition, ...]
    writes: dict[int, Slot]
    outputs: tuple[Any, ...]
    tree: Tree

    def walk(self) -> Iterator[Step]:
        """Every step, those in blocks too."""
        for step in self.steps:
            yield step
            for block in step.blocks if isinstance(step, ControlStep) else ():
                yield from block.walk()

    def engines(self) -> Iterator[EngineStep]:
        return (step for step in self.walk() if isinstance(step, EngineStep))

    def with_engines(self, change: Callable[[EngineStep], EngineStep]) -> "Variant":
        def changed(step: Step) -> Step:
            if isinstance(step, ControlStep):
                return replace(step, blocks=tuple(block.with_engines(change) for block in step.blocks))
            return change(step) if isinstance(step, EngineStep) else step

        return replace(self, steps=tuple(map(changed, self.steps)))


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
