"""Makes up calls for a compiled model: at which sizes, and with what values."""

from collections.abc import Sequence
from typing import Any

from stretto.frontends.torch.domain import Domain
from stretto.frontends.torch.samples import sample
from stretto.graph import sizes
from stretto.graph.sizes import Point
from stretto.program.signature import Signature
from stretto.program.steps import Program
from stretto.verification.compare import describe

__all__ = ["describe_call", "points", "sample", "usual_point"]


def points(program: Program) -> dict[str, Point]:
    """The smallest, tuned and largest sizes that the model takes, and the ends of each other path through it."""
    symbols = list(dict.fromkeys(sizes.symbols([(spec.shape, spec.value) for spec in program.signature.inputs])))
    tuned = {symbol.name: symbol.tuned for symbol in symbols}
    if not symbols:
        return {"tuned": tuned}
    domain = Domain(symbols, tuned)
    masks = [domain.where(variant.condition) for variant in program.variants]
    ends = domain.extremes(sum(masks[1:], masks[0]))
    found: dict[str, Point] = {"smallest": ends[-1], "tuned": tuned, "largest": ends[0]}
    if not any(sizes.evaluate(variant.condition, tuned) for variant in program.variants):
        del found["tuned"]
    for index, mask in enumerate(masks):
        for end, point in zip(("largest", "smallest"), domain.extremes(mask) if mask.any() else (), strict=False):
            if point not in found.values():
                found[f"{end} of path {index}"] = point
    for index, listed in enumerate(program.listed):
        at = {**tuned, **listed}
        if at not in found.values() and any(sizes.evaluate(variant.condition, at) for variant in program.variants):
            found[f"listed size {index}"] = at
    same = {label: " and ".join(other for other in found if found[other] == found[label]) for label in found}
    return {same[label]: point for label, point in found.items()}


def usual_point(program: Program) -> Point:
    found = points(program)
    return found[min(found, key=lambda label: "tuned" not in label)]


def describe_call(signature: Signature, leaves: Sequence[Any]) -> str:
    pairs = zip(signature.inputs, leaves, strict=True)
    return ", ".join(f"{spec.name}: {describe(leaf)}" for spec, leaf in pairs if leaf is not None)
