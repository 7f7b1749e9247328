"""Completes `shapes` from what the file declares: fixed sizes, and the names that tie sizes together."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stretto.errors import StrettoError
from stretto.frontends import shapes as short_form
from stretto.frontends.onnx.program import Program
from stretto.graph import sizes
from stretto.graph.sizes import Size
from stretto.program.signature import describe, dtype_name


def _identifier(name: str) -> str:
    return re.sub(r"\W+|^(?=\d)", "_", name)


def _own_name(size: Size) -> str | None:
    """The name that the user gave to a range."""
    name = next((symbol.name.partition("/")[0] for symbol in sizes.symbols(size)), "")
    return name if name.isidentifier() else None


def _word(name: str | None, size: Size) -> str:
    if isinstance(size, int):
        return str(size)
    return f"{name}=" * bool(name) + f"{describe(size)}@{sizes.tuned(size)}"


def complete(
    program: Program, shapes: Any, examples: Mapping[str, Sequence[int]]
) -> tuple[dict[str, str], dict[str, list[int]]]:
    """An entry of `shapes` for every input, and the largest sizes of the outputs that `shapes` names."""
    size_names = [name for name in program.size_names if name not in program.inputs]
    given = {} if shapes is None else short_form.by_name(shapes, program.names)
    hints, seen = dict(examples), dict(_named_sizes(program, examples))
    for name in set(size_names) & given.keys():
        if name in seen:
            hints[name] = [seen[name]]
        if isinstance(text := given[name], int) or (isinstance(text, str) and re.match(r"\s*[0-9]", text)):
            given[name] = f"{_identifier(name)}={text}"
    parsed = short_form.parse(given, hints)
    named: dict[str, Size] = {}
    for name in (name for name in size_names if name in parsed):
        if len(parsed[name].shape) != 1:
            raise StrettoError(f"'{name}' is the file's name for one size. Give it one range, such as '1..8'.")
        (named[name],) = parsed[name].shape
    for name, size in _named_sizes(program, {name: entry.shape for name, entry in parsed.items()}):
        named.setdefault(name, size)
    labels = {name: _own_name(size) or _label(name, parsed) for name, size in named.items()}

    entries = {}
    for name, declared in program.inputs.items():
        shape = parsed[name].shape if name in parsed else examples.get(name, declared.shape)
        if shape is None:
            raise StrettoError(f"The file gives no shape for input '{name}'. Give it in `shapes`, or give examples.")
        fits = declared.shape is not None and len(declared.shape) == len(shape)
        words = []
        for own, size in zip(declared.shape if fits and declared.shape else [None] * len(shape), shape, strict=True):
            if own in named and (name not in parsed or _is_tied(size, named[own])):
                words.append(_word(labels[own], named[own]))
            elif size is None or isinstance(size, str):
                raise _no_range(program, name, size)
            else:
                words.append(_word(_own_name(size), size))
        entries[name] = f"{','.join(words)}:{dtype_name((name in parsed and parsed[name].dtype) or declared.dtype)}"
    outputs = [name for name in parsed if name not in program.inputs and name not in size_names]
    return entries, {name: [int(sizes.bounds(size)[1]) for size in parsed[name].shape] for name in outputs}


def _label(name: str, parsed: Mapping[str, short_form.Declared]) -> str:
    """The file's name for a size, unless the user has given that to another."""
    taken = {_own_name(size) for entry in parsed.values() for size in entry.shape}
    label = _identifier(name)
    while label in taken:
        label += "_"
    return label


def _named_sizes(program: Program, shapes: Mapping[str, Sequence[Any]]) -> list[tuple[str, Any]]:
    """Each size in `shapes` that the file has a name for, with that name."""
    pairs = ((declared.shape or (), shapes.get(name, ())) for name, declared in program.inputs.items())
    alike = (zip(own, given, strict=True) for own, given in pairs if len(own) == len(given))
    return [(name, size) for sizes_of_one in alike for name, size in sizes_of_one if isinstance(name, str)]


def _is_tied(size: Any, first: Size) -> bool:
    """Exporters reuse names loosely, so another range or another name keeps two sizes apart."""
    return describe(size) == describe(first) and _own_name(size) in (None, _own_name(first))


def _no_range(program: Program, name: str, size: str | None) -> StrettoError:
    shape = program.inputs[name].shape or ()
    by_input = {name: ",".join(str(n) if isinstance(n, int) else "MIN..MAX" for n in shape)}
    by_size = f"shapes={dict.fromkeys(program.size_names, 'MIN..MAX')} or " if size else ""
    return StrettoError(
        f"Input '{name}' is {['?' if n is None else n for n in shape]}, and its dynamic size {size or '?'!r} has no "
        f"range. Give it as in {by_size}shapes={by_input}, or give example inputs."
    )
