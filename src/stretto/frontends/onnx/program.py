"""A whole ONNX model: its inputs, its outputs, its ops and its constants."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from stretto.errors import StrettoError, summarize
from stretto.frontends.onnx.dtypes import carried
from stretto.frontends.onnx.reader import Reader, Scope, opsets_of
from stretto.frontends.onnx.registry import TRANSLATIONS
from stretto.frontends.onnx.support import check_support
from stretto.frontends.translation.blocks import ABSENT, Block
from stretto.frontends.translation.interpreter import Values

Size = int | str | None
"""As the file declares one: fixed, named, or neither."""
_NO_NAMES = ("", "?", "None", "-1")


@dataclass(frozen=True)
class Declared:
    dtype: torch.dtype
    shape: tuple[Size, ...] | None
    """None if the file gives no rank."""


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Declared]
    outputs: tuple[str, ...]
    body: Block
    known: Values
    weights: dict[int, tuple[str, torch.Tensor]]

    @property
    def size_names(self) -> list[str]:
        sizes = (size for declared in self.inputs.values() for size in declared.shape or ())
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.inputs, *self.size_names, *self.outputs)))

    def deciding_inputs(self) -> dict[str, list[str]]:
        """For each operand that must be a constant, such as an axis, the inputs whose values it comes from."""
        sources = {value: frozenset([name]) for name, value in zip(self.inputs, self.body.arguments, strict=True)}
        found = {}
        for op in self.body.walk():
            rule = TRANSLATIONS.get(op.name)
            for index in rule.constant if rule else ():
                if rule and (names := sources.get([*op.operands, *[ABSENT] * (index + 1)][index])):
                    found[f"the operand '{rule.names[index]}' of {op}"] = sorted(names)
            if op.name not in ("Shape", "Size"):
                read = frozenset(name for value in op.reads() for name in sources.get(value, ()))
                sources |= {value: read for value in op.results if value != ABSENT}
        return found


def read_program(model: onnx.ModelProto, path: Path | None) -> Program:
    try:
        return _program(model, path)
    except (LookupError, TypeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        what = f"'{path}'" if path else "The model"
        raise StrettoError(f"{what} is not valid ONNX ({summarize(error)}). Copy or export it again.") from error


def _program(model: onnx.ModelProto, path: Path | None) -> Program:
    graph, opsets = model.graph, opsets_of(model)
    if not graph.output or not opsets:
        raise ValueError("it has no outputs" if opsets else "it names no opset")
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise StrettoError(
            f"The model is in opset {opsets['']}, and the installed onnx package knows only those up to "
            f"{onnx.defs.onnx_opset_version()}. Run `pip install --upgrade onnx`."
        )
    saved = {tensor.name for tensor in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {value.name: _declared(value) for value in graph.input if value.name not in saved}
    for value in graph.output:
        if value.type.tensor_type.elem_type:
            carried(value.type.tensor_type.elem_type, f"the output '{value.name}'")
    reader = Reader(model.functions, path)
    body = reader.graph(graph, Scope(opsets))
    check_support(body)
    return Program(inputs, tuple(value.name for value in graph.output), body, reader.known, reader.weights)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise StrettoError(
            f"The input '{value.name}' is of ONNX's {kind or 'missing type'}, and Stretto takes only tensors. "
            "Export the model with a tensor for each input."
        )
    tensor = value.type.tensor_type
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(carried(tensor.elem_type, f"the input '{value.name}'"), shape)


def _size(dim: onnx.TensorShapeProto.Dimension) -> Size:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _NO_NAMES else dim.dim_param
