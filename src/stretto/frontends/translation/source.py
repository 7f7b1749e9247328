"""Brings a translated model and its inputs to the form that PyTorch models take."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stretto.errors import StrettoError
from stretto.frontends import shapes as short_form
from stretto.frontends.torch import source as from_torch
from stretto.frontends.torch.source import Source
from stretto.frontends.translation.blocks import Type
from stretto.frontends.translation.module import TranslatedModule, by_name
from stretto.program.signature import Input


def source_of(
    module: TranslatedModule, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any, shapes: Any
) -> Source:
    names = list(module.inputs)
    shapes = None if shapes is None else short_form.by_name(shapes, names)
    if args or kwargs:
        source = from_torch.prepare(module, (), by_name(names, args, kwargs), dynamic_shapes, shapes)
    else:
        complete = {name: _full_shape(name, declared, shapes or {}) for name, declared in module.inputs.items()}
        source = from_torch.prepare(module, (), None, None, complete)
    if len(source.signature.inputs) != len(names) or any(spec.dtype is None for spec in source.signature.inputs):
        raise StrettoError(f"The model's inputs are {names}. Give one tensor or NumPy array for each.")
    for spec, (name, declared) in zip(source.signature.inputs, module.inputs.items(), strict=True):
        given = type_of(spec)
        module.check_input(name, declared, given.dtype, given.shape)
    signature = replace(source.signature, positional=tuple(names), outputs=module.output_names)
    # As keywords, they would cost more traces, to see whether their order matters.
    return replace(source, signature=signature, by_position=len(names))


def type_of(spec: Input) -> Type:
    assert spec.dtype is not None
    return Type(spec.dtype, tuple(size if isinstance(size, int) else -1 for size in spec.shape))


def _full_shape(name: str, declared: Type, shapes: Mapping[str, Any]) -> Any:
    """An input's entry in `shapes`, with what the file says of it filled in."""
    if name not in shapes and -1 in declared.shape:
        example = ",".join("MIN..MAX" if size < 0 else str(size) for size in declared.shape)
        raise StrettoError(
            f"Input '{name}' is {declared}, and its dynamic sizes (-1) have no range. "
            f"Give them as in shapes={{{name!r}: {example!r}}}, or give example inputs."
        )
    text = shapes.get(name, declared.shape)
    text = ",".join(map(str, text)) if isinstance(text, tuple | list) else text
    return f"{text}:{str(declared.dtype).removeprefix('torch.')}" if isinstance(text, str) and ":" not in text else text
