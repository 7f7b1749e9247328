"""Runs an engine's linear layers in 8 bits, but for those that this would harm.

Convolutions stay in fp16 (`EIGHT_BIT_CONVOLUTION`).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from stretto.compiler.calibration import MIN_WIDTH, Activations, Calibration, products
from stretto.errors import StrettoError
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.layers import EightBits, QuantizedMatMul
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Layer, Op, Tensor, needed_layers
from stretto.targets.tensorrt.reference.core import constant, quantized_matmul

MAX_ERROR = {"fp8": 0.05, "int8": 0.03}
"""The relative error of one product above which it stays in fp16. FP8 always costs about 0.035."""
_SHARES, _HEADROOM = (0.0, 0.5, 0.8), 1.25
_TINY = torch.finfo(torch.float16).tiny


@dataclass(frozen=True)
class _Form:
    """`op(x * before, weight) * after`."""

    op: QuantizedMatMul
    weight: torch.Tensor
    before: torch.Tensor | None = None
    after: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        result = quantized_matmul(self.op, {}, x if self.before is None else x * self.before, self.weight)
        return result if self.after is None else result * self.after


def _power_of_two(scale: torch.Tensor) -> float:
    return float(2.0 ** math.ceil(math.log2(max(float(scale), _TINY))))


def _half(scale: torch.Tensor) -> torch.Tensor:
    return scale.clamp(_TINY, 1 / _TINY).half()


def _forms(kind: EightBits, weight: torch.Tensor, seen: Activations) -> Iterator[_Form]:
    top = layers.LARGEST[kind]
    if kind == "fp8":  # Its precision is relative, so one scale will do, with room for inputs twice those seen.
        scales = _power_of_two(2 * seen.peaks.max() / top), _power_of_two(weight.abs().max().float() / top)
        yield _Form(QuantizedMatMul(kind, *scales), weight)
        return
    # A few channels of a transformer's activations dwarf the rest. The weights take over a share of that spread.
    peaks = seen.peaks.clamp(min=max(float(seen.peaks.median()), _TINY))
    heights = weight.flatten(0, -2).abs().amax(0).float().clamp(min=_TINY)
    for share in _SHARES:
        evening = (heights ** (1 - share) / peaks**share) if share else torch.ones_like(peaks)
        before = _half(evening * (top / 16) / (_HEADROOM * (evening * peaks).max()))
        scaled = weight.float() / before
        if math.prod(weight.shape[:-2]) > 1:  # Attention reads these results in place, unless they are scaled.
            yield _Form(QuantizedMatMul(kind, 1 / 16, float(_half(scaled.abs().max() / top))), scaled.half(), before)
        else:
            after = _half(scaled.abs().amax(-1, keepdim=True) * 128 / top)
            yield _Form(QuantizedMatMul(kind, 1 / 16, 1 / 128), (scaled / after).half(), before, after.flatten())


def _best_form(kind: EightBits, weight: torch.Tensor, seen: Activations) -> _Form | None:
    exact = seen.sample.float() @ weight.float().mT
    best, to_beat = None, MAX_ERROR[kind]
    for form in _forms(kind, weight, seen):
        if (error := float((form(seen.sample) - exact).norm() / exact.norm())) <= to_beat:
            best, to_beat = form, 0.8 * error  # A later form leans more on the samples, so it must be clearly better.
    return best


def _layers(form: _Form, product: Layer) -> list[Layer]:
    made: list[Layer] = []

    def add(op: Op, *inputs: Tensor) -> Tensor:
        made.append(Layer.of(op, inputs, product.origin))
        return made[-1].outputs[0]

    def held(data: torch.Tensor) -> Tensor:
        shape = (1,) * (x.rank - data.ndim) + tuple(data.shape)
        return add(layers.Constant(DType.FLOAT16, shape, data.flatten().view(torch.uint8).numpy()))

    x = product.inputs[0]
    x = x if form.before is None else add(layers.Binary("prod"), x, held(form.before))
    x = add(form.op, x, held(form.weight))
    if form.after is not None:
        add(layers.Binary("prod"), x, held(form.after))
    return [*made[:-1], replace(made[-1], outputs=product.outputs)]


def quantized(graph: Graph, kind: EightBits, calibration: Calibration) -> tuple[Graph, dict[Layer, bool]]:
    """The new graph, and for each product that could run in 8 bits, whether it does."""
    changed: dict[Layer, list[Layer]] = {}
    for layer, held, key in products(graph):
        weight = constant(held, {}).cpu()
        weight = weight if layer.op == layers.MatMul(transpose_b=True) else weight.mT
        form = _best_form(kind, weight, calibration[key]) if key in calibration else None
        changed[layer] = _layers(form, layer) if form else []
    every = [new for layer in graph.layers for new in changed.get(layer) or [layer]]
    return replace(graph, layers=needed_layers(every, graph.outputs)), {old: bool(new) for old, new in changed.items()}


def summary(kind: EightBits, chosen: list[tuple[str, bool]]) -> str:
    """A line for the report. Raises if nothing runs in 8 bits, since the user would get fp16 unawares."""
    left = list(dict.fromkeys(name for name, done in chosen if not done))
    if not (count := sum(done for _, done in chosen)):
        why = f"Its {len(chosen)} linear layers would lose too much, or no call reached them" if chosen else (
            f"That takes linear layers in fp16 whose widths are multiples of 16, from {MIN_WIDTH} up, and it has none"
        )  # fmt: skip
        raise StrettoError(f'Nothing in this model can run in {kind}. {why}. Use `precision="fp16"`.')
    return f"{count} of {len(chosen)} linear layers run in {kind}" + f"; in fp16: {', '.join(left)}" * bool(left)
