"""Reads a program in PIR, the JSON format of Paddle 3."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stretto.errors import StrettoError, summarize
from stretto.frontends.translation.blocks import ABSENT, Block, Op, Type

NEWEST_VERSION = 4
"""The format that Paddle 3.3 writes."""

_ELEMENTS = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
    "i8": torch.int8, "ui8": torch.uint8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64,
    "bool": torch.bool, "c64": torch.complex64, "c128": torch.complex128,
}  # fmt: skip
_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}


@dataclass(frozen=True)
class Program:
    inputs: dict[str, Type]
    """In the order of the body's arguments."""
    weights: dict[str, Type]
    """Those that the weights file holds, in its order."""
    parameters: dict[int, str]
    """The weight that each id stands for."""
    body: Block
    outputs: tuple[str, ...]


def read_program(path: Path) -> Program:
    advice = "Give the .json file that `paddle.jit.save` wrote."
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise StrettoError(f"'{path}' is not valid JSON, or is cut short ({summarize(error)}). {advice}") from None
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir" or type(header.get("version")) is not int:
        raise StrettoError(f"'{path}' is JSON, but not a Paddle (PIR) program. {advice}")
    if header["version"] > NEWEST_VERSION:
        raise StrettoError(
            f"'{path}' is in version {header['version']} of Paddle's format, and the newest that Stretto reads is "
            f"{NEWEST_VERSION}. Upgrade Stretto, or save the model with Paddle 3.0 to 3.3."
        )
    try:
        return _program(document["program"]["regions"][0]["blocks"][0]["ops"])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise StrettoError(f"The program '{path}' is damaged ({summarize(error)}). Save the model again.") from None


def _program(entries: list[Any]) -> Program:
    weights: dict[str, Type] = {}
    parameters: dict[int, str] = {}
    unsaved, ops = [], []
    for entry in entries:
        if entry["#"] != "p":
            ops.append(_op(entry))
        elif entry["OA"][0]:
            name = parameters[_exactly(int, entry["O"]["%"])] = _exactly(str, entry["A"][3])
            weights[name] = _exactly(Type, _type(entry["O"]["TT"]))
        else:  # Scratch space, such as an LSTM's dropout state.
            unsaved.append(Op("builtin.unsaved", (), (_exactly(int, entry["O"]["%"]),), (None,)))

    def ends(*names: str) -> list[Op]:
        return sorted((op for op in ops if op.name in names), key=lambda op: op.attributes.get("col", 0))

    feeds, fetches = ends("pd_op.data", "pd_op.feed"), ends("pd_op.fetch")
    inputs = {_exactly(str, op.attributes["name"]): _exactly(Type, op.types[0]) for op in feeds}
    body = Block(
        tuple(op.results[0] for op in feeds),
        (*unsaved, *(op for op in ops if op.name not in ("pd_op.data", "pd_op.feed"))),
        tuple(op.operands[0] for op in fetches),
    )
    if not fetches or ABSENT in body.results:
        raise ValueError("it has no outputs")
    if len(inputs) != len(feeds):
        raise ValueError("two inputs have one name")
    if missing := [value for value in body.free() if value not in parameters]:
        raise ValueError(f"value {missing[0]} is read before it is made")
    made = [*parameters, *body.arguments, *(value for op in body.walk() for value in op.results if value != ABSENT)]
    if len(set(made)) != len(made):
        raise ValueError("a value is made twice")
    return Program(
        inputs, dict(sorted(weights.items())), parameters, body, tuple(str(op.attributes["name"]) for op in fetches)
    )


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def _op(entry: Any) -> Op:
    dialect, _, name = entry["#"].partition(".")
    attributes = {_exactly(str, attribute["N"]): _attribute(attribute["AT"]) for attribute in entry["A"]}
    op = Op(
        f"{_DIALECTS.get(dialect, dialect)}.{name}",
        tuple(_exactly(int, operand["%"]) for operand in entry["I"]),
        tuple(_exactly(int, result["%"]) for result in entry["O"]),
        tuple(_type(result["TT"]) for result in entry["O"]),
        attributes,
        tuple(_block(block) for region in entry.get("regions", ()) for block in region["blocks"]),
        str(attributes.get("struct_name", "")).strip("/") or Op.layer,
    )
    carried = len(op.results)
    form = len(op.operands), [(len(block.arguments), len(block.results)) for block in op.blocks]
    if (op.name == "pd_op.if" and form != (1, [(0, carried)] * 2)) or (
        op.name == "pd_op.while" and form != (carried + 1, [(carried, carried + 1)])
    ):
        raise ValueError(f"the blocks of {op} do not fit its operands and results")
    return op


def _block(entry: Any) -> Block:
    ops = [_op(op) for op in entry["ops"]]
    results = ops.pop().operands if ops and ops[-1].name == "cf.yield" else ()
    return Block(tuple(_exactly(int, argument["#"]) for argument in entry["args"]), tuple(ops), results)


def _type(entry: Any) -> Any:
    if entry["#"] == "0.t_vec":
        return [_type(item) for item in entry["D"]]
    if entry["#"] != "0.t_dtensor":
        return None
    element, shape = entry["D"][0]["#"].removeprefix("0.t_"), entry["D"][1]
    if any(_exactly(int, size) >= 2**63 for size in _exactly(list, shape)):
        raise ValueError("a size does not fit 64 bits")
    # Paddle's arithmetic on a dynamic size can leave any negative number.
    return Type(_ELEMENTS[element], tuple(max(size, -1) for size in shape)) if element in _ELEMENTS else None


def _attribute(entry: Any) -> Any:
    if "VD" in entry:  # An infinity or NaN.
        return float(entry["VD"])
    if entry["#"] in ("0.a_f32", "0.a_f64"):  # A formatter may have dropped the point.
        return float(entry["D"])
    if entry["#"] == "0.a_array":
        return [_attribute(item) for item in entry["D"]]
    if entry["#"] == "1.a_scalar":  # Its dtype, then its value.
        return entry["D"][1]
    return entry.get("D")
