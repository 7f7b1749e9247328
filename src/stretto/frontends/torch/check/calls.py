"""Chooses the calls to check a trace on: few, and cheap."""

import math
from dataclasses import dataclass
from typing import Any

from stretto import compat
from stretto.frontends.torch.capture import Capture, Path
from stretto.frontends.torch.domain import Domain
from stretto.frontends.torch.samples import is_mask, sample
from stretto.frontends.torch.source import Source
from stretto.graph import sizes
from stretto.graph.aten import Node, Var
from stretto.graph.sizes import Point

MAX_WORK = {"cpu": 3e10, "cuda": 3e12}
"""Multiply-adds in one call: about a tenth of a second on several cores, or on a GPU."""
WORK_PER_ELEMENT = 100
WHEN_STATEFUL = 20
"""How much more work is allowed, rather than no check, for a model that was seen to change something in Python."""


@dataclass(frozen=True)
class Call:
    point: Point
    leaves: list[Any]
    plausible: bool
    """False if it has made-up integers or masks, which may break a rule that the model relies on."""


def made_up(source: Source, point: Point, seed: int) -> Call:
    tensors = [(spec, spec.dtype) for spec in source.signature.inputs if spec.dtype]
    plausible = all(dtype.is_floating_point and not is_mask(spec) for spec, dtype in tensors)
    return Call(point, sample(source.signature, point, seed), plausible)


def path_at(captured: Capture, point: Point) -> Path | None:
    return next((path for path in captured.paths if sizes.evaluate(path.condition, point)), None)


def _usual(source: Source) -> Point:
    return source.signature.bind(source.example) if source.example else {s.name: s.tuned for s in source.symbols}


def points(source: Source, captured: Capture) -> list[tuple[Point, Point]]:
    """For each path, small sizes that are not the example's, and its smallest."""
    if not source.symbols:
        return [({}, {})]
    usual = _usual(source)
    domain, near = Domain(source.symbols, usual), {}
    for symbol in source.symbols:
        wishes = (max(symbol.low, 2) + 1, max(symbol.low, 2) + 2, max(symbol.low, 2), symbol.low)
        near[symbol.name] = next((n for n in wishes if usual[symbol.name] != n <= symbol.high), symbol.low)
    found, free = list[tuple[Point, Point]](), domain.where(True)
    for path in captured.paths:
        if (own := free & domain.where(path.condition)).any():
            found.append((domain.nearest(own, near), domain.nearest(own, dict.fromkeys(near, 1))))
        free = free & ~own
    return found


def in_a_row(source: Source, captured: Capture, others: list[tuple[Point, Point]]) -> list[Call]:
    """Two at one size, the example first, and one at each other size. Each has other values than the last."""
    usual = _usual(source)
    distinct = {tuple(sorted(point.items())): point for point in (usual, *(p for pair in others for p in pair))}
    cheap = [point for point in distinct.values() if is_cheap(source, captured, point)]
    if not cheap and captured.changes_python:
        cheap = [near for near, _ in others[:1] if is_cheap(source, captured, near, WHEN_STATEFUL)]
    calls = [made_up(source, point, seed) for seed, point in enumerate(cheap, 1)]
    if source.example and usual in cheap:
        return [Call(usual, list(source.example), True), *calls]
    return [made_up(source, cheap[0], 0), *calls] if cheap else []


def is_cheap(source: Source, captured: Capture, point: Point, allowance: int = 1) -> bool:
    if (path := path_at(captured, point)) is None:
        return False
    most = MAX_WORK.get(source.device.type, 0) * allowance
    read = sum(_count(var, point) for var in path.graph.inputs if var) * WORK_PER_ELEMENT
    return read + sum(_work(node, point) for node in path.graph.walk()) <= most


def _count(var: Var, point: Point) -> float:
    return float(math.prod(sizes.tuned(sizes.substitute(size, point)) for size in var.shape))


def _work(node: Node, point: Point) -> float:
    """Roughly. A product of matrices takes the root of the product of its three tensors' sizes."""
    if not isinstance(node.op, compat.OpOverload) or node.op.is_view:
        return 0
    made, name = sum(_count(var, point) for var in node.outputs), node.op.__name__.partition(".")[0]
    work = made * WORK_PER_ELEMENT
    if name.endswith(("mm", "linear", "matmul", "einsum", "attention")) or name.startswith(
        ("conv", "lstm", "gru", "rnn")
    ):
        largest = sorted(_count(var, point) for var in node.inputs)[-2:]
        work += math.sqrt(made * math.prod(largest))
    return work
