"""A compiled model as data: engines and PyTorch calls that pass tensors through numbered slots."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from stretto.graph.aten import leaves
from stretto.graph.sizes import Condition
from stretto.program.report import Report
from stretto.program.signature import Signature
from stretto.program.tree import Tree
from stretto.targets.interface import Slot, Step
from stretto.targets.tensorrt.step import EngineStep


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

    def __str__(self) -> str:
        return self.kind

    def reads(self) -> Iterable[int]:
        return (leaf.index for leaf in leaves(self.args) if isinstance(leaf, Slot))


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
