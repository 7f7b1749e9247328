"""Brings every way of giving a PyTorch model and its inputs to one form."""

import inspect
import itertools
import warnings
import zipfile
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from stretto import compat
from stretto.compat import pytree
from stretto.errors import StrettoError, StrettoWarning, summarize
from stretto.frontends import profiles
from stretto.frontends import shapes as short_form
from stretto.frontends.torch import subclasses
from stretto.frontends.torch.conversions import Conversions
from stretto.frontends.torch.dims import Dims, exported_size, leaf_specs, spanning
from stretto.graph import sizes
from stretto.graph.sizes import Size, Symbol
from stretto.program.signature import KEYWORDS, Input, Signature, describe
from stretto.program.tree import Tree
from stretto.runtime.arguments import from_numpy

PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
"""What may stand beside tensors in arguments and results."""


@dataclass(frozen=True)
class Source:
    module: torch.nn.Module
    signature: Signature
    by_position: int
    """How many of the signature's arguments the module takes by position."""
    device: torch.device
    loose: frozenset[str] = frozenset()
    optional: frozenset[str] = frozenset()
    example: tuple[Any, ...] | None = None
    """The leaves of the example call, if there was one with data."""
    rotated: str | None = None
    """A dict among the arguments whose first entry is moved to its end, to see whether order matters."""
    conversions: Conversions | None = field(default_factory=Conversions, compare=False)
    """Where `len`, `int` and their kin keep sizes dynamic. With None, each value that they give is another path."""

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(leaves)
        arguments = {name: tree.build(remaining) for name, tree in self.signature.arguments.items()}
        for name, tree in self.signature.arguments.items() if self.rotated else ():
            for found, keys, mapping in list(tree.mappings(name, arguments[name])):
                if found == self.rotated and isinstance(mapping, MutableMapping):
                    mapping[keys[0]] = mapping.pop(keys[0])
        if self.rotated == KEYWORDS:
            arguments[self.extra_keywords[0]] = arguments.pop(self.extra_keywords[0])
        return arguments

    @property
    def extra_keywords(self) -> list[str]:
        """The arguments that go to `**kwargs`."""
        named = inspect.signature(self.module.forward).parameters
        return [name for name in list(self.signature.arguments)[self.by_position :] if name not in named]

    def call(self, leaves: Sequence[Any]) -> Any:
        return self.call_with(self.arguments(leaves))

    def call_with(self, arguments: dict[str, Any]) -> Any:
        values = list(arguments.items())
        return self.module(*(value for _, value in values[: self.by_position]), **dict(values[self.by_position :]))

    @property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(sizes.symbols([(spec.shape, spec.value) for spec in self.signature.inputs])))


def prepare(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, shapes: Any) -> Source:
    if dynamic_shapes is not None and shapes is not None:
        raise StrettoError("Both `shapes` and `dynamic_shapes` are given. They say the same thing: keep one.")
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    kwargs = dict(kwargs or {})
    if isinstance(model, str | Path):
        model = _load(Path(model))
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise _torchscript("The model")
    if isinstance(model, ExportedProgram):
        return _from_exported(model, args, kwargs, dynamic_shapes, shapes)
    if not isinstance(model, torch.nn.Module):
        raise StrettoError(
            f"The model is a {type(model).__name__}. "
            "Pass an `nn.Module`, an `ExportedProgram` or the path of a saved model."
        )
    # A container made around a model in eval mode is itself training, to no effect.
    training = [m for m in model.modules() if m.training]
    if (training and not isinstance(model, torch.fx.GraphModule)) or any(
        hasattr(m, "p") or hasattr(m, "momentum") for m in training
    ):
        warnings.warn(
            "The model is in training mode, so dropout and batch norm are compiled as in training. "
            "Call `model.eval()` first.",
            StrettoWarning,
            stacklevel=4,
        )
    return _from_module(model, args, kwargs, dynamic_shapes, shapes, Dims())


def _torchscript(what: str) -> StrettoError:
    return StrettoError(
        f"{what} is TorchScript, which PyTorch cannot export with dynamic shapes. Compile the `nn.Module` that it was "
        "made from, without `torch.jit`. If you have only the TorchScript, compile the file that "
        "`torch.onnx.export(scripted, args, 'model.onnx', dynamo=False, dynamic_axes=...)` writes."
    )


def _load(path: Path) -> ExportedProgram:
    path = path.expanduser()
    if not path.is_file():
        raise StrettoError(f"There is no file '{path}'. Give the path of a program saved by `torch.export.save`.")
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
            raise _torchscript(f"'{path}'")
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise StrettoError(
            f"'{path}' does not load as an exported program ({summarize(error)}). Save it with `torch.export.save`."
        ) from error


def _parameters(module: torch.nn.Module, count: int) -> tuple[list[str], dict[str, Any], dict[str, str]]:
    """Names for positional arguments (`count` at least), plain defaults, and the `*` and `**` names."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    stars = {
        "*" if p.kind == p.VAR_POSITIONAL else "**": p.name
        for p in parameters
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    if "*" in stars:
        names += [f"{stars['*']}[{index}]" for index in range(count - len(names))]
    return names, {p.name: p.default for p in parameters if isinstance(p.default, PLAIN)}, stars


def _from_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, shapes: Any, dims: Dims
) -> Source:
    subclasses.check_weights(module)
    weights = list(itertools.chain(module.parameters(), module.buffers()))
    invented = shapes is not None and not args and not kwargs
    if invented:
        args, kwargs = _invent_examples(module, shapes, weights)
    positional, defaults, stars = _parameters(module, len(args))
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise StrettoError(
            f"The example inputs do not fit the model's `forward`: {error}. Pass them as `args` (a tuple) and `kwargs`."
        ) from None
    leaves: list[Any] = []
    arguments = {
        name: Tree.of(value, leaves) for name, value in (dict(zip(positional, args, strict=False)) | kwargs).items()
    }
    leaves = [from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    names = [leaf for name, tree in arguments.items() for leaf in tree.names(name)]
    inputs = [_describe(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    dynamic_shapes = compat.attached_spec(module) if dynamic_shapes is None else dynamic_shapes
    if shapes is not None:
        inputs = _with_short_form(inputs, shapes, invented)
    elif isinstance(dynamic_shapes, torch.export.AdditionalInputs):
        fixed = Signature(tuple(positional), defaults, arguments, tuple(inputs))
        inputs = spanning(inputs, [fixed.flatten(a, k or {}) for a, k in compat.calls_in(dynamic_shapes)], dims)
    elif dynamic_shapes is not None:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        dynamic_shapes = compat.plain_spec(dynamic_shapes, stars)
        extra = {
            name: [n for n in arguments if n.startswith(f"{name}[")]
            if star == "*"
            else list(bound.arguments.get(name, ()))
            for star, name in stars.items()
        }
        inputs = [
            _with_dims(*pair, dims) for pair in zip(inputs, leaf_specs(dynamic_shapes, arguments, extra), strict=True)
        ]
    signature = Signature(tuple(positional), defaults, arguments, tuple(inputs))
    if not invented:
        try:
            signature.bind([_dense(leaf) for leaf in leaves])
        except StrettoError as error:
            raise StrettoError(f"The example does not fit the ranges given. {error}") from None
    tensors = [leaf for leaf in (*weights, *leaves) if isinstance(leaf, torch.Tensor)]
    if any(weight.is_meta for weight in weights):
        raise StrettoError("The model's weights are on the meta device. Load real ones before compiling.")
    device = next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))
    example = None if invented or any(tensor.is_meta for tensor in tensors) else tuple(leaves)
    return Source(module, signature, len(args), device, frozenset(dims.loose), frozenset(dims.optional), example)


def _dense(leaf: Any) -> Any:
    """An example may be a meta tensor, though an input may not."""
    is_meta = isinstance(leaf, torch.Tensor) and leaf.is_meta
    return torch.empty((), dtype=leaf.dtype, device="cpu").expand(leaf.shape) if is_meta else leaf


def _describe(name: str, leaf: Any) -> Input:
    if not isinstance(leaf, torch.Tensor):
        return Input(name, value=leaf)
    if leaf.layout != torch.strided or leaf.is_nested:
        raise StrettoError(f"Input '{name}' is sparse or nested. Pass a dense tensor.")
    if subclasses.is_wrapper(leaf):
        raise StrettoError(
            f"Input '{name}' is a {type(leaf).__name__}, a tensor subclass whose elements an engine cannot read. "
            "Pass a plain tensor, or if it is a weight, make it a parameter or a buffer."
        )
    return Input(name, leaf.dtype, tuple(leaf.shape))


def _with_dims(spec: Input, dim: Any, dims: Dims) -> Input:
    if spec.dtype is not None:
        return replace(spec, shape=dims.shape(dim, spec.name, sizes.evaluate_shape(spec.shape, {})))
    return replace(spec, value=dims.size(dim, spec.name, spec.value)) if type(spec.value) is int else spec


def _with_short_form(inputs: list[Input], shapes: Any, invented: bool) -> list[Input]:
    tensors = {spec.name: sizes.evaluate_shape(spec.shape, {}) for spec in inputs if spec.dtype is not None}
    declared = short_form.parse(short_form.by_name(shapes, list(tensors)), {} if invented else tensors)
    return [
        replace(spec, shape=given.shape, dtype=given.dtype or spec.dtype)
        if (given := declared.get(spec.name))
        else spec
        for spec in inputs
    ]


def _invent_examples(
    module: torch.nn.Module, shapes: Any, weights: list[torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Stand-ins that say only which arguments there are, and their likely dtypes."""
    floating = next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)

    def example(name: str) -> torch.Tensor:
        return torch.empty(0, dtype=torch.int64 if name.endswith(("ids", "attention_mask")) else floating)

    if isinstance(shapes := profiles.by_input(shapes, _parameters(module, 1)[0]), Mapping):
        return (), {name: example(str(name)) for name in shapes}
    names = _parameters(module, len(shapes) if isinstance(shapes, list | tuple) else 1)[0]
    return tuple(example(name) for name in short_form.by_name(shapes, names)), {}


def _from_exported(
    program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, shapes: Any
) -> Source:
    """The program is traced again as a module, inside the ranges that it was exported for."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    values = [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT
    ]
    stand_ins = [
        torch.empty([_hint(size) for size in value.shape], dtype=value.dtype, device="meta")
        if isinstance(value, torch.Tensor)
        else _hint(value)
        for value in values
    ]
    module = program.module(check_guards=False)
    own_args, own_kwargs = pytree.tree_unflatten(stand_ins, program.call_spec.in_spec)
    source = _from_module(module, own_args, own_kwargs, None, None, Dims())
    traced = source.signature.flatten(*pytree.tree_unflatten(values, program.call_spec.in_spec))
    if args or kwargs:  # The user's examples, in the positions that the program expects.
        leaves = iter(source.signature.flatten(args, kwargs))
        given = [(name, tree.build(leaves)) for name, tree in source.signature.arguments.items()]
        own_args, own_kwargs = tuple(v for _, v in given[: len(own_args)]), dict(given[len(own_args) :])
    dims, named = Dims(), dict[Any, Size]()
    narrowed = dynamic_shapes is not None or shapes is not None
    with warnings.catch_warnings(action="ignore" if narrowed else None):
        exported = [
            replace(spec, shape=tuple(exported_size(s, program.range_constraints, dims, named) for s in value.shape))
            if isinstance(value, torch.Tensor)
            else replace(spec, value=exported_size(value, program.range_constraints, dims, named))
            if isinstance(value, torch.SymInt)
            else spec
            for spec, value in zip(source.signature.inputs, traced, strict=True)
        ]
    if not narrowed:
        signature = replace(source.signature, inputs=tuple(exported))
        if args or kwargs:
            leaves_given = [
                from_numpy(x) if isinstance(x, np.ndarray) else x for x in signature.flatten(own_args, own_kwargs)
            ]
            signature = _tuned_for(signature, signature.bind(leaves_given))
        return replace(source, signature=signature, loose=frozenset(dims.loose))
    if shapes is not None and not args and not kwargs:
        inputs = _with_short_form(list(source.signature.inputs), shapes, invented=True)
        source = replace(source, signature=replace(source.signature, inputs=tuple(inputs)))
    else:
        source = _from_module(module, own_args, own_kwargs, dynamic_shapes, shapes, Dims())
    _check_within(source.signature.inputs, exported, dims.loose)
    return source


def _hint(value: Any) -> Any:
    return int(value.node.hint or 2) if isinstance(value, torch.SymInt) else value


def _tuned_for(signature: Signature, point: dict[str, int]) -> Signature:
    retuned = {s.name: replace(s, tuned=point[s.name]) for spec in signature.inputs for s in sizes.symbols(spec.shape)}
    inputs = [replace(spec, shape=tuple(sizes.substitute(s, retuned) for s in spec.shape)) for spec in signature.inputs]
    return replace(signature, inputs=tuple(inputs))


def _check_within(wanted: Sequence[Input], exported: Sequence[Input], unbounded: set[str]) -> None:
    """An exported graph may have its sizes baked in anywhere, so its ranges can only be narrowed."""
    for spec, limit in zip(wanted, exported, strict=True):
        if len(spec.shape) != len(limit.shape):
            raise StrettoError(f"The program was exported for {limit}, not {spec}. Give ranges of that rank.")
        for axis, (size, allowed) in enumerate(zip(spec.shape, limit.shape, strict=True)):
            (low, high), (least, most) = sizes.bounds(size), sizes.bounds(allowed)
            open_ended = any(symbol.name in unbounded for symbol in sizes.symbols(allowed))
            # Export itself lets a size that starts at 2 be 1.
            if (low < least and not (least == 2 < most)) or (high > most and not open_ended):
                raise StrettoError(
                    f"Input '{spec.name}' dimension {axis} was exported for {describe(allowed)}, not "
                    f"{describe(size)}. Export the model again with that range."
                )
