"""Makes up calls for a compiled model: at which sizes, and with what values."""

from collections.abc import Sequence
from typing import Any

import torch

from stretto.frontends.torch.domain import Domain
from stretto.graph import sizes
from stretto.graph.sizes import Expr, Point
from stretto.program.signature import Input, Signature
from stretto.program.steps import Program
from stretto.verification.compare import describe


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


def sample(signature: Signature, point: Point) -> list[Any]:
    """The leaves of a call, the same each time."""
    generator = torch.Generator().manual_seed(0)
    return [_leaf(spec, point, generator) for spec in signature.inputs]


def _leaf(spec: Input, point: Point, generator: torch.Generator) -> Any:
    if spec.dtype is None:
        return sizes.evaluate(spec.value, point) if isinstance(spec.value, Expr) else spec.value
    shape = sizes.evaluate_shape(spec.shape, point)
    if "mask" in spec.name.lower() and shape:  # The last row is padded, and no row is empty.
        mask = torch.ones(shape, dtype=spec.dtype)
        if mask.numel():
            mask.view(-1, shape[-1])[-1, shape[-1] // 2 + 1 :] = 0
        return mask
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.dtype)
    # Integers are often indices, and only 0 and 1 are likely to be in range.
    return torch.randint(256 if spec.dtype == torch.uint8 else 2, shape, generator=generator).to(spec.dtype)


def describe_call(signature: Signature, leaves: Sequence[Any]) -> str:
    pairs = zip(signature.inputs, leaves, strict=True)
    return ", ".join(f"{spec.name}: {describe(leaf)}" for spec, leaf in pairs if leaf is not None)
