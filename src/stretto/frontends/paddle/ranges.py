"""Takes the inputs' ranges from a published folder's configuration, and finds the ties and multiples that it omits.

    x: [[1, 3, 32, 32], [1, 3, 736, 736], [8, 3, 4000, 4000]]    ->    batch=1..8@1,3,32..4000/32@736,32..4000/32@736

They are found by running the model on shapes without data. They are only a proposal: the trace still checks every size.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
import yaml

from stretto.errors import StrettoError, summarize
from stretto.frontends.shapes import MAX_SIZE
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.interpreter import OpError
from stretto.frontends.translation.module import TranslatedModule

_PLACES = (
    ("paddle_infer", "trt_dynamic_shapes"), ("tensorrt", "dynamic_shapes"), ("paddle_tensorrt", "dynamic_shapes"),
)  # fmt: skip
_MOST_TRIES = 40
"""How many ways to part a set of sizes are tried before they are left tied."""

Dimension = tuple[str, int]


class Range(NamedTuple):
    low: int
    best: int
    high: int


def published_shapes(module: TranslatedModule, config: Path) -> dict[str, str]:
    """`shapes` for the inputs whose dynamic sizes `config` gives."""
    ranges = _ranges(module.inputs, _listed(config), config)
    words = {place: str(span.low) for place, span in ranges.items()}
    alike: defaultdict[Range, list[Dimension]] = defaultdict(list)
    for place, span in ranges.items():
        alike[span].append(place)
    if any(-1 in declared.shape for name, declared in module.inputs.items() if name not in dict(ranges.keys())):
        return {}
    prober, names = _Prober(module, ranges), (f"size{index}" for index in itertools.count(1))
    for span, places in alike.items():
        for tied, text in prober.settle(places, span) if span.low < span.high else ():
            is_batch = tied[0][1] == 0 and not any(word.startswith("batch=") for word in words.values())
            name = "batch" if is_batch else next(names) if len(tied) > 1 else ""
            words |= dict.fromkeys(tied, f"{name}={text}" if name else text)
    return {
        name: ",".join(words.get((name, axis), str(size)) for axis, size in enumerate(declared.shape))
        for name, declared in module.inputs.items()
    }


def _listed(config: Path) -> Mapping[str, Any]:
    try:  # This loader makes only strings, lists and dicts, whatever tags the file has.
        document = yaml.load(config.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise StrettoError(f"'{config}' cannot be read ({summarize(error)}). Repair it, or give `shapes`.") from error
    for place in _PLACES:
        found = document
        for key in ("Hpi", "backend_configs", *place):
            found = found.get(key) if isinstance(found, dict) else None
        if found and isinstance(found, dict):
            return found
    return {}


def _ranges(inputs: Mapping[str, Type], listed: Mapping[str, Any], config: Path) -> dict[Dimension, Range]:
    """Where the configuration and the program differ, the program's fixed sizes and its name for a lone input hold."""
    if len(inputs) == len(listed) == 1:
        listed = dict(zip(inputs, listed.values(), strict=True))
    ranges: dict[Dimension, Range] = {}
    for name, declared in inputs.items():
        if name in listed and -1 in declared.shape:
            spans = _spans(listed[name], len(declared.shape))
            if spans is None:
                raise StrettoError(
                    f"'{config}' does not give input '{name}', which is {declared}, a smallest, a best and a largest "
                    "shape of that rank. Repair it, or give `shapes`."
                )
            ranges |= {(name, axis): span for axis, span in enumerate(spans) if declared.shape[axis] < 0}
    batch = next((span for (_, axis), span in ranges.items() if axis == 0), None)
    for name, declared in inputs.items():  # A detector's `im_shape` is sometimes left out.
        if batch and name not in listed and declared.shape[:1] == (-1,) and -1 not in declared.shape[1:]:
            ranges[name, 0] = batch
    return ranges


def _spans(entry: Any, rank: int) -> list[Range] | None:
    if not isinstance(entry, list) or [isinstance(shape, list) and len(shape) for shape in entry] != [rank] * 3:
        return None
    try:
        spans = [Range(*map(int, sizes)) for sizes in zip(*entry, strict=True)]
    except (TypeError, ValueError):
        return None
    return spans if all(0 <= low <= best <= high <= MAX_SIZE for low, best, high in spans) else None


class _Prober:
    def __init__(self, module: TranslatedModule, ranges: Mapping[Dimension, Range]) -> None:
        self.module, self.best = module, {place: span.best for place, span in ranges.items()}
        self.weights = {name: weight.to("meta") for name, weight in module.named_parameters()}
        self.usual_end = self.end({})
        """Empty, unless the model comes to an op that needs data. What follows that cannot be tried."""

    def end(self, changed: Mapping[Dimension, int]) -> str:
        sizes = self.best | dict(changed)
        inputs = [
            torch.empty([sizes.get((name, i), n) for i, n in enumerate(kind.shape)], dtype=kind.dtype, device="meta")
            for name, kind in self.module.inputs.items()
        ]
        try:
            torch.func.functional_call(self.module, self.weights, tuple(inputs))
        except OpError as error:
            return repr(error.__cause__)
        return ""

    def takes(self, changed: Mapping[Dimension, int]) -> bool:
        return self.end(changed) in ("", self.usual_end)

    def settle(self, places: Sequence[Dimension], span: Range) -> Iterator[tuple[Sequence[Dimension], str]]:
        """Sizes with one range, parted into those that must be equal, each with its range in the short form."""
        step = self.step(places, span, max(span.best, 1))
        near = (span.best + count * step for count in (0, 1, -1, 2, -2))
        # A size of 1 is broadcast, which would hide a tie.
        values = [size for size in dict.fromkeys([*near, span.high, span.low]) if max(span.low, 2) <= size <= span.high]
        good = list(itertools.islice((size for size in values if self.takes(dict.fromkeys(places, size))), 2))
        if set(good) <= {span.best} and not (span.low < span.best and self.takes(dict.fromkeys(places, span.low))):
            yield from (([place], str(span.best)) for place in places)
            return
        if any(size % step for size in good):  # Such as 32 * n + 1, which has no short form.
            step = 1
        for tied in self.parted(places, *good) if len(good) == 2 else [places]:
            own = step if len(tied) == len(places) else self.step(tied, span, step)
            yield tied, f"{span.low}..{span.high}{f'/{own}' * (own > 1)}@{span.best}"

    def step(self, places: Sequence[Dimension], span: Range, step: int) -> int:
        """The least divisor of `step` by which these sizes can move together."""
        for prime, power in sorted(sympy.factorint(step).items(), reverse=True):
            for _ in range(power):
                moved = [
                    n for n in (span.best + step // prime, span.best - step // prime) if span.low <= n <= span.high
                ]
                if moved and not self.takes(dict.fromkeys(places, moved[0])):
                    break
                step //= prime
        return step

    def parted(self, places: Sequence[Dimension], one: int, other: int) -> Iterator[Sequence[Dimension]]:
        """The smallest sets that can each take a size of their own."""
        rest, together = list(places), dict.fromkeys(places, one)
        while not (self.usual_end and all(axis == 0 for _, axis in rest)):  # Batches, whose tie may be out of sight.
            parts = (part for size in range(1, len(rest) // 2 + 1) for part in itertools.combinations(rest, size))
            free = (
                part
                for part in itertools.islice(parts, _MOST_TRIES)
                if self.takes(together | dict.fromkeys(part, other))
            )
            if (part := next(free, None)) is None:
                break
            yield part
            rest = [place for place in rest if place not in part]
        yield rest
