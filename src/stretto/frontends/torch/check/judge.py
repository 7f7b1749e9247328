"""Decides whether the model and its trace differ by more than rounding can explain."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stretto.frontends.torch.check.calls import Call
from stretto.frontends.torch.check.outcomes import Outcome, distances
from stretto.frontends.torch.check.runs import Sides
from stretto.graph.aten import Node, map_leaves

NEGLIGIBLE = 1e-3
MARGIN = 4
"""How many times further from the trace the model must be than the trace is when it is shaken."""


def first_difference(sides: Sides, calls: Sequence[Call], expected: Sequence[Outcome]) -> tuple[int, str]:
    """How many calls agree with the model's outcomes, and what differs in the next, if anything."""
    actual = sides.trace(calls[: len(expected)])
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
        if ours.foreign != theirs.foreign:  # One side ran a kernel that the other stood in for.
            return index, ""
        if ours.random and not theirs.random and index and expected[0].random and calls[index].point == calls[0].point:
            return index, "its random numbers"
        far = {name: found for name, found in distances(ours, theirs).items() if found > NEGLIGIBLE}
        if far and (names := _unexplained(sides, calls[: index + 1], ours, far)):
            return index, names[0]
    return len(actual), ""


def differs(sides: Sides, call: Call) -> bool | None:
    """None if the call proves nothing."""
    agreed, what = first_difference(sides, [call], sides.model([call]))
    return bool(what) if agreed or what else None


def _unexplained(sides: Sides, calls: Sequence[Call], calm: Outcome, far: dict[str, float]) -> list[str]:
    """Shakes the trace by a few roundings at each op, to see how much that can do to this model on these inputs.

    Each shake is tried in both directions, so that a threshold or a tie that is close gets crossed.
    """
    for seed, sign in ((0, 1), (0, -1), (1, 1), (1, -1)):
        generator = torch.Generator(sides.source.device).manual_seed(seed)
        shaken = sides.trace(calls, partial(_shaken, generator, sign))
        if len(shaken) < len(calls):
            return []
        noise = distances(shaken[-1], calm)
        if not (far := {name: found for name, found in far.items() if found > MARGIN * noise.get(name, 0)}):
            break
    return list(far)


def _shaken(generator: torch.Generator, sign: int, node: Node, args: tuple[Any, ...]) -> Any:
    def shake(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not x.is_floating_point() or x.layout != torch.strided:
            return x
        tf32 = x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        roundings = max(2 * torch.finfo(x.dtype).eps, 2e-3 if tf32 else 1e-5)
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device) * 2 - 1
        return (x * (1 + sign * roundings * noise)).to(x.dtype)

    return args if node.op.is_view else map_leaves(shake, args)
