"""Makes up the values of a call."""

from typing import Any

import torch

from stretto.graph import sizes
from stretto.graph.sizes import Expr, Point
from stretto.program.signature import Input, Signature


def is_mask(spec: Input) -> bool:
    return "mask" in spec.name.lower() and bool(spec.shape)


def sample(signature: Signature, point: Point, seed: int = 0) -> list[Any]:
    """The leaves of a call, the same each time."""
    generator = torch.Generator().manual_seed(seed)
    return [_leaf(spec, point, generator) for spec in signature.inputs]


def _leaf(spec: Input, point: Point, generator: torch.Generator) -> Any:
    if spec.dtype is None:
        return sizes.evaluate(spec.value, point) if isinstance(spec.value, Expr) else spec.value
    shape = sizes.evaluate_shape(spec.shape, point)
    if is_mask(spec):  # The last row is padded, and no row is empty.
        mask = torch.ones(shape, dtype=spec.dtype, device="cpu")
        if mask.numel():
            mask.view(-1, shape[-1])[-1, shape[-1] // 2 + 1 :] = 0
        return mask
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.dtype)
    # Integers are often indices, and only 0 and 1 are likely to be in range.
    return torch.randint(256 if spec.dtype == torch.uint8 else 2, shape, generator=generator, device="cpu").to(
        spec.dtype
    )
