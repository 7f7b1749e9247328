"""Decides how each op runs: by a translation, by the function that ONNX defines it as, or not at all."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx
from onnx.defs import OpSchema

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.onnx import ops  # noqa: F401 (fills the registry)
from stretto.frontends.onnx.dtypes import CODES
from stretto.frontends.onnx.reader import Reader, pruned
from stretto.frontends.onnx.registry import NEWEST_OPSET, TRANSLATIONS
from stretto.frontends.translation.blocks import ABSENT, Block, Op
from stretto.frontends.translation.interpreter import Values

CONTROL_FLOW = ("If", "Loop", "Scan")
MAX_PLACES = 3
_WITHOUT_EFFECT = {
    "opset", "outputs", "node", "consumed_inputs", "is_test", "momentum", "seed", "kernel_shape", "hidden_size",
    "saturate", "round_mode", "stash_type", "sorted", "type",
}  # fmt: skip
"""Attributes that a translation may leave unread: hints, repeats of a shape, and options of types not carried."""


def _schema(op: Op) -> OpSchema | None:
    domain, _, name = op.name.rpartition(".")
    with suppress(onnx.defs.SchemaError):
        return onnx.defs.get_schema(name, op.attributes["opset"], domain)
    return None


def _obstacle(op: Op) -> str | None:
    """What to call the op in a refusal, if it cannot run."""
    schema, rule = _schema(op), TRANSLATIONS.get(op.name)
    if rule is None and op.name not in CONTROL_FLOW:
        has_body = schema and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
        return None if has_body else op.name
    if schema and schema.since_version > NEWEST_OPSET:
        return f"{op.name} as opset {schema.since_version} redefines it"
    unread = op.attributes.keys() - _WITHOUT_EFFECT - {*rule.keywords, *rule.names} if rule else None
    return f"{op.name} with the attribute '{min(unread)}'" if unread else None


def check_support(body: Block) -> None:
    places: defaultdict[str, list[str]] = defaultdict(list)
    for op in body.walk():
        if obstacle := _obstacle(op):
            places[obstacle].append(op.layer)
    if places:
        named = "; ".join(
            f"{name}, in {', '.join(found[:MAX_PLACES])}" + " and others" * (len(found) > MAX_PLACES)
            for name, found in places.items()
        )
        raise StrettoError(
            f"The model uses ONNX ops that Stretto does not translate: {named}. Export the model with standard ops "
            "in their place, or cut them off with `onnx.utils.extract_model` and run them outside it."
        )


def _type(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(value[0] if value else None))
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(CODES[value.dtype], shape)


def function_body(op: Op, operands: Sequence[Any]) -> tuple[Block, Values]:
    """The ops that ONNX defines `op` as, and their constants. They can depend on the operands' types."""
    schema: Any = _schema(op)
    node, scope = op.attributes["node"]
    fixed = schema.has_function
    versions = schema.function_opset_versions if fixed else schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= op.attributes["opset"]), default=min(versions))
    if fixed:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [_type(value).SerializeToString() for value in operands]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    function = onnx.FunctionProto.FromString(text)
    if not function.output:
        raise ValueError("ONNX does not define it for these operands and attributes")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.type)
    reader = Reader(first_id=max((ABSENT, *op.operands, *scope.values.values())) + 1)
    with compat.untraced():
        body = pruned(reader.call(function, node, op.operands, replace(scope, caller=str(op))))
    check_support(body)
    return body, reader.known | {value: weight for value, (_, weight) in reader.weights.items()}
