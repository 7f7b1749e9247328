"""What became of a model: its engines, and each op that was left to PyTorch."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from stretto.targets.tensorrt.step import Ranges, Unpadded


@dataclass(frozen=True)
class EngineReport:
    ops: int
    layers: int
    plan_bytes: int
    build_seconds: float
    condition: str
    """The sizes at which this engine runs; empty if all."""


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    source: str
    """The line of the model, as `file:line: code`."""


@dataclass(frozen=True)
class BucketReport:
    engine: int
    """The place in `Report.engines` of the engine that it stands in for."""
    sizes: str
    """The sizes that it takes, as in `batch=1..4, length=8..64`. It pads them to the largest."""


@dataclass(frozen=True)
class BlocksReport:
    """How long an engine with transformer blocks or convolutions took in one bucket, in each way to run them."""

    engine: int
    sizes: str
    """Empty for an engine of fixed shapes."""
    tensorrt_seconds: float
    kernels_seconds: float
    runs_on: str
    """Either "TensorRT" or "kernels"."""


@dataclass(frozen=True, repr=False)
class Report:
    engines: list[EngineReport]
    fallbacks: list[Fallback]
    inputs: list[str]
    precision: str | None
    tensorrt: str
    notes: tuple[str, ...] = ()
    """What calibration and tuning decided."""
    buckets: tuple[BucketReport, ...] = ()
    unpadded: tuple[Unpadded, ...] = ()
    blocks: tuple[BlocksReport, ...] = ()

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        counts = [(len(self.engines), "engine"), (len(self.fallbacks), "fallback")]
        summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        yield Text(f"{summary}; {self.precision or 'dtypes as in the model'}; {self.tensorrt}")
        yield from (Text(f"  {line}") for line in self.inputs)
        if self.engines:
            yield table(
                ["Engine", "Ops", "Layers", "Plan", "Build", "Runs"],
                [
                    [
                        i,
                        e.ops,
                        e.layers,
                        f"{e.plan_bytes / 2**20:.1f} MiB",
                        f"{e.build_seconds:.1f} s",
                        e.condition or "always",
                    ]
                    for i, e in enumerate(self.engines)
                ],
            )
        if self.buckets:
            yield table(["Bucket of engine", "Sizes"], [[bucket.engine, bucket.sizes] for bucket in self.buckets])
        if self.blocks:
            ms = "{:.3f} ms".format
            rows: list[list[object]] = [
                [b.engine, b.sizes or "fixed", ms(1e3 * b.tensorrt_seconds), ms(1e3 * b.kernels_seconds), b.runs_on]
                for b in self.blocks
            ]
            yield table(["Choice for engine", "Sizes", "TensorRT", "Own kernels", "Run on"], rows)
        if self.unpadded:
            rows = [[u.symbol, u.layer, u.reason, u.source] for u in self.unpadded]
            yield table(["Not padded", "Layer", "Reason", "Source"], rows)
        if self.fallbacks:
            yield table(["Left to PyTorch", "Reason", "Source"], [[f.op, f.reason, f.source] for f in self.fallbacks])
        yield from map(Text, self.notes)

    def __repr__(self) -> str:
        return as_text(self)


def as_text(shown: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=160, color_system=None, force_jupyter=False).print(shown)
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def describe(ranges: Ranges) -> str:
    """Ranges as they are written in `shapes`. A size that must be a multiple of 32 is a symbol named "size/32"."""
    parts = []
    for symbol, low, top in ranges:
        name, slash, step = symbol.partition("/")
        low_size, top_size = low * int(step or 1), top * int(step or 1)
        parts.append(f"{name}={low_size}" + f"..{top_size}{slash}{step}" * (low < top))
    return ", ".join(parts)


def table(headings: list[str], rows: list[list[object]]) -> Table:
    made = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        made.add_row(*(Text(str(cell)) for cell in row))
    return made
