"""Reads `shapes`, the short way to give the ranges of inputs.

"batch=1..8, 3, 64..1024/32, 64..1024/32@640"      "batch, 1..512 : int64"
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.frontends import profiles
from stretto.graph import sizes
from stretto.graph.sizes import Shape, Size, Symbol

Shapes = Mapping[str, Any] | Sequence[Any] | str

MAX_SIZE = 2**31 - 1
_DIMENSION = re.compile(
    r"(?:(?P<name>[^\W\d]\w*)=)?(?P<low>[0-9]{1,18})(?:\.\.(?P<high>[0-9]{1,18}))?"
    r"(?:/(?P<step>[0-9]{1,18}))?(?:@(?P<tuned>[0-9]{1,18}))?"
)
_TIMES = re.compile(r"\b[0-9]+(?:\s*[xX\N{MULTIPLICATION SIGN}]\s*[0-9]+)+\b")
_GAP = re.compile(r"(?<=\w)\s+(?=\w)")
_LABEL = re.compile(r"(?:^|,)\s*([^\W\d][^\s:,=]*)\s*:(?=\s*[0-9\[(])")
_GRAMMAR = (
    "Write each dimension as N or MIN..MAX, optionally with `name=` before it and `/MULTIPLE` and "
    "`@TUNED` after it, as in 'batch=1..8,3,64..1024/32@640'."
)


@dataclass(frozen=True)
class Declared:
    shape: Shape
    dtype: torch.dtype | None


def labelled(text: str) -> list[tuple[str, str]]:
    """The inputs and their sizes in trtexec's form, `image:1x3x224x224,mask:1x224`. Empty for any other."""
    before, *parts = _LABEL.split(text)
    return [] if before else list(zip(parts[::2], parts[1::2], strict=True))


def by_name(shapes: Shapes, names: Sequence[str]) -> dict[str, str]:
    """`shapes` keyed by input, whichever way it was given."""
    shapes = profiles.by_input(shapes, names)
    if isinstance(shapes, str):
        shapes = [shapes]
    if not isinstance(shapes, Mapping | list | tuple):
        raise StrettoError(
            f"`shapes` is a {type(shapes).__name__}. Give a dict by input name, or a list in input order."
        )
    if not isinstance(shapes, Mapping) and all(isinstance(text, str) and labelled(text) for text in shapes):
        pairs = [pair for text in shapes for pair in labelled(text)]
        if len(shapes := dict(pairs)) < len(pairs):
            raise StrettoError(f"`shapes` names an input twice, in {[name for name, _ in pairs]}. Keep one.")
    if not isinstance(shapes, Mapping):
        if len(shapes) > len(names):
            raise StrettoError(
                f"`shapes` has {len(shapes)} entries, but the inputs are {list(names)}. Give one for each."
            )
        shapes = dict(zip(names, shapes, strict=False))
    for name in shapes:
        if name not in names:
            raise StrettoError(f"`shapes` names '{name}', but the tensor inputs are {list(names)}. Use one of those.")
    return {name: profiles.as_text(name, entry) for name, entry in shapes.items() if entry is not None}


def parse(shapes: Mapping[str, str], examples: Mapping[str, Sequence[int]]) -> dict[str, Declared]:
    """Each input's sizes. A range is tuned for `@N`, or else the example's size, or else its top."""
    words: dict[str, list[str]] = {}
    dtypes: dict[str, torch.dtype | None] = {}
    for name, text in shapes.items():
        words[name], dtypes[name] = _split(name, text)
        if name in examples and len(examples[name]) != len(words[name]):
            raise StrettoError(
                f"`shapes` gives input '{name}' {len(words[name])} dimensions, but its example has shape "
                f"{list(examples[name])}. Give one entry for each dimension."
            )
    named: dict[str, Size] = {}
    found: dict[tuple[str, int], Size] = {}
    places = [(name, axis, word) for name in words for axis, word in enumerate(words[name])]
    # Definitions first, so that a bare name may come before its range.
    for name, axis, word in sorted(places, key=lambda place: place[2].isidentifier()):
        try:
            example = examples[name][axis] if name in examples else None
            found[name, axis] = _dimension(word, f"{name}[{axis}]", example, named)
        except ValueError as problem:
            raise StrettoError(
                f"`shapes` for input '{name}', dimension {axis}: '{word}' {problem}. {_GRAMMAR}"
            ) from None
    return {
        name: Declared(tuple(found[name, axis] for axis in range(len(words[name]))), dtypes[name]) for name in words
    }


def _split(name: str, text: object) -> tuple[list[str], torch.dtype | None]:
    if isinstance(text, tuple | list):
        text = ",".join(map(str, text))
    if not isinstance(text, str):
        raise StrettoError(f"`shapes` for input '{name}' is {text!r}, not a string. {_GRAMMAR}")
    dimensions, colon, dtype_name = (part.strip() for part in text.partition(":"))
    dtype = getattr(torch, dtype_name, None)
    if colon and not isinstance(dtype, torch.dtype):
        raise StrettoError(f"`shapes` for input '{name}': ':{dtype_name}' is not a dtype such as ':int64'. {_GRAMMAR}")
    if dimensions[:1] + dimensions[-1:] in ("[]", "()"):
        dimensions = dimensions[1:-1].strip()
    dimensions = _TIMES.sub(lambda match: ",".join(re.findall("[0-9]+", match[0])), dimensions)
    if "," in dimensions and _GAP.search(dimensions):
        raise StrettoError(
            f"`shapes` for input '{name}' is '{text}', where a space may part two sizes or the digits of one. "
            "Put a comma between sizes, and no space within one."
        )
    dimensions = "".join(_GAP.sub(",", dimensions).split())
    return dimensions.removesuffix(",").split(",") if dimensions else [], dtype


def _dimension(word: str, place: str, example: int | None, named: dict[str, Size]) -> Size:
    if word.isidentifier():
        if word not in named:
            raise ValueError(f"has no range; write '{word}=MIN..MAX' once")
        return named[word]
    match = _DIMENSION.fullmatch(word)
    if not match:
        raise ValueError("is not a size or a range")
    if re.match("0[0-9]", word):
        raise ValueError("begins with a zero; write 1024, not 1,024")
    low, high, step = int(match["low"]), int(match["high"] or match["low"]), int(match["step"] or 1)
    if low > high:
        raise ValueError("has its minimum above its maximum")
    if high > MAX_SIZE:
        raise ValueError(f"goes past the largest size, {MAX_SIZE}")
    if step == 0 or -(-low // step) > high // step:
        raise ValueError(f"holds no multiple of {step}")
    low, high = -(-low // step), high // step
    tuned = high if example is None else min(max(example // step, low), high)
    if match["tuned"]:
        tuned, rest = divmod(int(match["tuned"]), step)
        if rest or not low <= tuned <= high:
            raise ValueError(f"is tuned for {match['tuned']}, which is not one of its sizes")
    label = (match["name"] or place) + (f"/{step}" if step > 1 else "")
    size = step * (low if low == high else Symbol(label, low, high, tuned))
    if match["name"] is None:
        return size
    first = named.setdefault(match["name"], size)
    same = sizes.bounds(first) == sizes.bounds(size) and repr(first) == repr(size)
    if not same or (match["tuned"] and first != size):
        raise ValueError(f"differs from an earlier '{match['name']}='; write just '{match['name']}' to tie them")
    return first
