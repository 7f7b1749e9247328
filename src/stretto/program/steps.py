"""A compiled model as data: engines and PyTorch calls that pass tensors through numbered slots."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from stretto.graph.aten import Update, leaves
from stretto.graph.sizes import Condition
from stretto.program.report import BlocksReport, BucketReport, EngineReport, Report, describe
from stretto.program.signature import Signature
from stretto.program.tree import Tree
from stretto.targets.interface import Slot, Step
from stretto.targets.tensorrt.step import Bucket, EngineStep

RUNS_ON = {False: "TensorRT", True: "kernels"}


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
    writes: dict[int, Slot | tuple[Update, ...]]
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
    listed: tuple[dict[str, int], ...] = ()
    """The sizes in `specialize`, by symbol."""
    buckets: bool | None = None
    """Whether to cover the range with buckets. None does so on a GPU."""
    kernels: bool = False
    """Whether Stretto's own kernels may run a part of an engine, where the machine has what they need."""
    skip_padding: bool = False
    """Whether they may leave out the tokens that attention's mask hides, though a result holds them."""

    def _engines(self) -> Iterator[tuple[int, EngineStep]]:
        """Each with its place in the report, which has them in the order of building and not of running."""
        unclaimed = dict(enumerate(self.report.engines))
        for step in (step for variant in self.variants for step in variant.engines()):
            number = next((n for n, engine in unclaimed.items() if engine.plan_bytes == len(step.plan)), 0)
            unclaimed.pop(number, None)
            yield number, step

    def _buckets(self) -> Iterator[tuple[int, Bucket]]:
        return ((number, bucket) for number, step in self._engines() for bucket in step.buckets)

    def listed_engines(self) -> list[EngineReport]:
        """The static engines that `specialize` asked for."""
        return [
            replace(self.report.engines[n], plan_bytes=len(b.plan), build_seconds=0, condition=describe(b.ranges))
            for n, b in self._buckets()
            if b.listed
        ]

    def reporting_buckets(self, notes: Iterable[str]) -> "Program":
        """The program with a report that lists its buckets, and the sizes that cannot be padded."""
        paddings = (step.padding for variant in self.variants for step in variant.engines() if step.padding)
        blocks = (
            BlocksReport(n, describe(x.ranges), x.tensorrt_seconds, x.kernels_seconds, RUNS_ON[bool(x.tiles)])
            for n, step in self._engines()
            for x in step.choices
        )
        report = replace(
            self.report,
            blocks=tuple(blocks),
            buckets=tuple(BucketReport(number, describe(bucket.ranges)) for number, bucket in self._buckets()),
            unpadded=tuple(dict.fromkeys(entry for padding in paddings for entry in padding.unpadded)),
            notes=tuple(dict.fromkeys([*self.report.notes, *notes])),
        )
        return replace(self, report=report)
