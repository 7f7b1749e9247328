"""Writes docs/ops.md. Run it on the newest supported PyTorch: python -m tests.conformance.ops_page"""

from pathlib import Path

from stretto.targets.tensorrt.converters.catalog import converted_ops
from tests.conformance.table import TABLE

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
TEXT = """\
# Supported ops

<!-- Written by `python -m tests.conformance.ops_page`. A test fails if it is out of date. -->

Stretto has three ways to compile an op, and tries them in this order:

1. A converter, listed below, writes it as TensorRT layers.
2. PyTorch's own decomposition expresses it in ops that have converters. Most losses, the masked
   reductions and many aliases compile this way, so an op that is not listed often runs in the engine.
3. PyTorch runs it, between two engines. `fast.report.fallbacks` names the op, the reason and the line.

[The conformance suite](conformance.md) measures how many ops take the first two ways.

## Types

| Type | In an engine |
| --- | --- |
| float32, float16, bfloat16 | As they are. Reductions, norms and special functions work in float32 inside. |
| int64, int32, bool | Exact, bitwise operations included. Nothing is narrowed. |
| int16, int8, uint8 | Carried as int32, and wrapped after each op. |
| complex64 | As pairs of float32. [Fourier transforms](behaviour.md#fourier-transforms) run in the engine too. |
| float64 | Only in [tables](behaviour.md#tables-in-float64). Other ops on it are left to PyTorch. |

An engine cannot read the sign of a NaN, so `signbit` and `copysign` take every NaN as positive.

## Left to PyTorch

Ops that draw random numbers, such as `rand`, `randn` and `randperm`, stay in PyTorch so that they follow its
seed. So do these, named as in PyTorch's OpInfo database, where `F` is `torch.nn.functional`:

| Reason | Functions |
| --- | --- |
{fallbacks}

## Converters

Names without a namespace are in `torch.ops.aten`.

| Family | Ops |
| --- | --- |
{families}
"""


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def page():
    converted = {family: names for family, names in converted_ops().items() if family != "custom"}
    entries = {}
    for rule in (rule for rule in TABLE if rule.kind == "fallback"):
        entries.setdefault(rule.reason[0].upper() + rule.reason[1:], []).extend(rule.entries.split())
    fallbacks = [f"| {reason} | {_listed(names)} |" for reason, names in entries.items()]
    families = [
        f"| {family.replace('_', ' ').capitalize()} | "
        f"{_listed(sorted({name.rpartition('.')[0].removeprefix('aten.') for name in names}))} |"
        for family, names in converted.items()
    ]
    return TEXT.format(fallbacks="\n".join(fallbacks), families="\n".join(families))


if __name__ == "__main__":
    PAGE.write_text(page())
