"""Measures how far a result is from the right one."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from stretto.frontends.torch.check.outcomes import MASK_VALUE
from stretto.program.signature import dtype_name


def default_tolerance(precision: str | None, dtypes: Iterable[str], on_gpu: bool) -> float:
    """Room for rounding to build up through a deep model, in the narrowest type that it uses."""
    used = set(dtypes)
    if precision not in (None, "fp16") or "bfloat16" in used:
        return 0.25
    if precision or "float16" in used:
        return 0.05
    return 0.02 if on_gpu else 0.001  # On a GPU, float32 products round their operands to 10 bits.


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest `|actual - expected| / (|expected| + rms(expected))`.

    It is infinite if an integer differs, or if NaN or infinity is in different places.
    """
    actual, expected = actual.to(expected.device), expected.detach()
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.to(torch.complex128).resolve_conj()) for x in (actual, expected))
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual.to(expected.dtype), expected) else math.inf
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    if not (same | (actual.isfinite() & expected.isfinite())).all():
        return math.inf
    usual = expected[expected.isfinite() & ~(same & (expected.abs() >= MASK_VALUE))].square().mean().sqrt()
    return float(((actual - expected).abs() / (expected.abs() + (usual or 1.0)))[~same].max())


def overall_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """`rms(actual - expected) / rms(expected)`, or for integers the share that differ."""
    actual, expected = actual.to(expected.device), expected.detach()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if same.all():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((~same).double().mean())
    if not (same | (actual.isfinite() & expected.isfinite())).all():
        return math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    actual, expected = actual.to(wide), expected.to(wide)
    size = expected[expected.isfinite() & ~(same & (expected.abs() >= MASK_VALUE))].norm()
    return float((actual - expected)[~same].norm() / size)


def difference(name: str, actual: Any, expected: Any, tolerance: float) -> tuple[float, str]:
    """The error in one leaf and, if that is too much, what is wrong."""
    if isinstance(actual, float) and isinstance(expected, float):
        actual, expected = (torch.tensor(x, dtype=torch.float64) for x in (actual, expected))
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if type(actual) is type(expected) and actual == expected:
            return 0.0, ""
        return math.inf, f"{name} is {describe(actual)}, not {describe(expected)}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, f"{name} is {describe(actual)}, not {describe(expected)}"
    found = error(actual, expected)
    return found, f"{name} {how_wrong(actual, expected, found)}" if found > tolerance else ""


def how_wrong(actual: torch.Tensor, expected: torch.Tensor, found: float) -> str:
    if math.isfinite(found):
        return f"has error {found:.1e}"
    actual, expected = actual.cpu(), expected.cpu()
    wrong = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if expected.is_floating_point():
        wrong &= ~(actual.isfinite() & expected.isfinite())
    first = actual[wrong][0].item(), expected[wrong][0].item()
    return f"differs in {int(wrong.sum())} of {wrong.numel()} elements, such as {first[0]:.6g} for {first[1]:.6g}"


def describe(leaf: Any) -> str:
    return f"{dtype_name(leaf.dtype)}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else repr(leaf)
