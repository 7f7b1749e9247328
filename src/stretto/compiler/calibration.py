"""Runs sample calls through the layers of a program, and notes what reaches each product with a weight."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.graph import sizes
from stretto.graph.sizes import Point
from stretto.program.steps import Program
from stretto.runtime.calls import copied
from stretto.runtime.loading import EngineCall, Loader
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer
from stretto.targets.tensorrt.step import EngineStep

MIN_WIDTH = 128
"""A narrower product spends more on converting its input than it saves."""
SAMPLE_ROWS = 512


@dataclass(frozen=True)
class Activations:
    peaks: torch.Tensor
    """The largest magnitude in each channel."""
    sample: torch.Tensor
    """Rows picked evenly from all calls."""
    lots: torch.Tensor
    """The random number that each of those rows drew. The lowest stay."""


Calibration = dict[tuple[Any, ...], Activations]
"""By the weight, which unlike a layer is the same in every engine of a model."""


def products(graph: Graph) -> Iterator[tuple[Layer, layers.Constant, tuple[Any, ...]]]:
    """Each product that could run in 8 bits, its weight, and that weight's key in a `Calibration`."""
    constants = {layer.outputs[0]: layer.op for layer in graph.layers if isinstance(layer.op, layers.Constant)}
    for layer in graph.layers:
        weight = constants.get(layer.inputs[1]) if isinstance(layer.op, layers.MatMul) else None
        if weight and weight.dtype == DType.FLOAT16 and all(n >= MIN_WIDTH and n % 16 == 0 for n in weight.shape[-2:]):
            yield layer, weight, (layer.op, weight.shape, zlib.crc32(weight.data.data))


def _joined(known: Activations | None, x: torch.Tensor, generator: torch.Generator) -> Activations | None:
    rows = x.flatten(0, -2)
    rows = rows[rows.isfinite().all(1)]  # Rows of attention that see no key are replaced only later.
    if not len(rows):
        return known
    lots, picked = torch.rand(len(rows), generator=generator, device="cpu").topk(
        min(SAMPLE_ROWS, len(rows)), largest=False
    )
    peaks, sample = rows.abs().amax(0).float().cpu(), rows[picked].cpu()
    if known is None:
        return Activations(peaks, sample, lots)
    lots, picked = (both := torch.cat([known.lots, lots])).topk(min(SAMPLE_ROWS, len(both)), largest=False)
    return Activations(torch.maximum(known.peaks, peaks), torch.cat([known.sample, sample])[picked], lots)


def calibrate(program: Program, calls: Iterable[list[Any]], device: torch.device) -> Calibration:
    """The program needs no plans: the reference evaluator runs it, on `device`."""
    found: Calibration = {}
    generator = torch.Generator().manual_seed(0)

    def load(step: EngineStep) -> EngineCall:
        keys = {layer: key for layer, _, key in products(step.graph)}

        def observe(layer: Layer, operands: Sequence[torch.Tensor]) -> None:
            if layer in keys and (seen := _joined(found.get(keys[layer]), operands[0], generator)):
                found[keys[layer]] = seen

        def call(inputs: Sequence[torch.Tensor], point: Point, key: object) -> list[torch.Tensor]:
            carried = [x.to(device, getattr(torch, t.dtype)) for t, x in zip(step.graph.inputs, inputs, strict=True)]
            with device:
                return reference.evaluate(step.graph, carried, point, observe)

        return call

    state = {name: value.to(device, copy=True) for name, value in program.state.items()}
    executors = [Loader(state, device)(variant, load) for variant in program.variants]
    count = 0
    for count, leaves in enumerate(calls, 1):
        point = program.signature.bind(leaves)
        executor = next((e for e in executors if sizes.evaluate(e.variant.condition, point)), None)
        if executor is None:
            raise StrettoError(f"The model cannot run at {point}, the sizes of call {count} in `calibration`. Drop it.")
        executor(copied(leaves, device), point, None)
    if not count:
        raise StrettoError("`calibration` holds no call. Give a few dozen real inputs.")
    return found
