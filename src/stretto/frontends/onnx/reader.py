"""Reads ONNX's graphs and functions as blocks of ops."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import AttributeProto, FunctionProto, NodeProto

from stretto.frontends.onnx import files
from stretto.frontends.onnx.dtypes import GRIDS, carried
from stretto.frontends.onnx.fusion import fused
from stretto.frontends.onnx.known import from_tensor, is_few
from stretto.frontends.translation.blocks import ABSENT, Block, Op
from stretto.frontends.translation.interpreter import Values

MAX_KNOWN_FLOATS = 8
"""Enough for a `Resize`'s region. More floats than this are weights, which may be swapped for others."""
_LITERALS = {
    "value_float": torch.float32, "value_floats": torch.float32, "value_int": torch.int64, "value_ints": torch.int64,
}  # fmt: skip


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    values: ChainMap[str, int] = field(default_factory=lambda: ChainMap({"": ABSENT}))
    given: Mapping[str, AttributeProto] = field(default_factory=dict)
    """The attributes of the call, inside a function."""
    caller: str = ""


class Reader:
    def __init__(self, functions: Sequence[FunctionProto] = (), path: Path | None = None, first_id: int = 1) -> None:
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self.path, self.ids = path, itertools.count(first_id)
        self.known: Values = {}
        self.weights: dict[int, tuple[str, torch.Tensor]] = {}
        self.grids: dict[int, int] = {}
        """The true type of each value that a wider dtype holds."""

    def graph(self, graph: onnx.GraphProto, outer: Scope) -> Block:
        """An input that has an initializer is a weight."""
        own: dict[str, int] = {}
        for dense in graph.initializer:
            own[dense.name] = self._tensor(dense, dense.name)
        for sparse in graph.sparse_initializer:
            own[sparse.values.name] = self._tensor(sparse, sparse.values.name)
        arguments = {value.name: next(self.ids) for value in graph.input if value.name not in own}
        scope = replace(outer, values=outer.values.new_child(own | arguments))
        ops = [op for node in graph.node for op in self._node(node, scope)]
        results = tuple(self._value(value.name, scope) for value in graph.output)
        for value, result in zip(graph.output, results, strict=True):
            if result in self.grids:
                carried(self.grids[result], f"the output '{value.name}'")
        return pruned(Block(tuple(arguments.values()), tuple(fused(ops)), results))

    def call(self, function: FunctionProto, node: NodeProto, operands: Sequence[int], outer: Scope) -> Block:
        """The body of `function`, with the attributes of `node`, reading `operands`."""
        own = dict(zip(function.input, itertools.chain(operands, itertools.repeat(ABSENT)), strict=False))
        given = {attribute.name: attribute for attribute in (*function.attribute_proto, *node.attribute)}
        scope = Scope({**outer.opsets, **opsets_of(function)}, outer.values.new_child(own), given, outer.caller)
        ops = [op for inner in function.node for op in self._node(inner, scope)]
        wanted = zip(function.output, node.output, strict=False)
        return Block(
            (), tuple(fused(ops)), tuple(self._value(name, scope) if asked else ABSENT for name, asked in wanted)
        )

    def _value(self, name: str, scope: Scope) -> int:
        if name not in scope.values:
            raise ValueError(f"'{name}' is read before it is made")
        return scope.values[name]

    def _node(self, node: NodeProto, scope: Scope) -> Iterator[Op]:
        node, domain = _with_attributes(node, scope.given), _domain(node.domain)
        name = f"{domain}.{node.op_type}".removeprefix(".")
        layer = scope.caller or (f"node '{node.name}'" if node.name else f"the node that makes {list(node.output)}")
        operands = tuple(self._value(value, scope) for value in node.input)
        if function := self.functions.get((domain, node.op_type, node.overload)):
            body = self.call(function, node, operands, replace(scope, caller=layer))
            yield from body.ops
            results = body.results
        elif name == "Constant":
            results = (self._constant(node.attribute[0], node.output[0]),)
        elif name == "Identity":
            results = operands
        else:
            graphs = sorted((a for a in node.attribute if a.type == a.GRAPH), key=lambda a: a.name != "then_branch")
            attributes = {a.name: self._attribute(a) for a in node.attribute if a.type != a.GRAPH}
            attributes |= {"opset": scope.opsets.get(domain, 0), "outputs": len(node.output)}
            attributes["node"] = (node, scope)  # For an op that ONNX defines as a function.
            results = tuple(next(self.ids) if value else ABSENT for value in node.output)
            blocks = tuple(self.graph(attribute.g, scope) for attribute in graphs)
            yield self._on_grids(Op(name, operands, results, (None,) * len(results), attributes, blocks, layer))
        scope.values.update((value, result) for value, result in zip(node.output, results, strict=True) if value)

    def _on_grids(self, op: Op) -> Op:
        """Refuses a type that is not carried, unless it goes from a constant or a quantiser to a dequantiser."""
        if op.name == "Cast" and isinstance(op.attributes.get("to"), int):
            carried(op.attributes["to"], f"the result of {op}")
        narrow = [self.grids[value] for value in op.operands if value in self.grids]
        if op.name == "QuantizeLinear" and (code := [*narrow, op.attributes.get("output_dtype")][0]) in GRIDS:
            self.grids[op.results[0]] = op.attributes["output_dtype"] = code
        elif narrow and op.name != "DequantizeLinear":
            carried(narrow[0], f"an operand of {op}")
        return op

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.type == attribute.TENSOR:
            carried(attribute.t.data_type, f"the attribute '{attribute.name}'")
            return from_tensor(files.read_tensor(attribute.t, attribute.name, self.path))
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type == attribute.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _constant(self, attribute: AttributeProto, name: str) -> int:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name in _LITERALS:
            return self._held(torch.tensor(value, dtype=_LITERALS[attribute.name], device="cpu"), name)
        if attribute.name.startswith("value_string"):
            carried(onnx.TensorProto.STRING, f"the constant '{name}'")
        return self._tensor(value, name)

    def _tensor(self, proto: onnx.TensorProto | onnx.SparseTensorProto, name: str) -> int:
        if isinstance(proto, onnx.SparseTensorProto):
            value, code = self._held(files.read_sparse(proto, name, self.path), name), proto.values.data_type
        else:
            value, code = self._held(files.read_tensor(proto, name, self.path), name), proto.data_type
        if code in GRIDS:
            self.grids[value] = code
        return value

    def _held(self, x: torch.Tensor, name: str) -> int:
        value = next(self.ids)
        if is_few(x.shape) and (not x.is_floating_point() or x.numel() <= MAX_KNOWN_FLOATS):
            self.known[value] = from_tensor(x)
        else:
            self.weights[value] = name, x
        return value


def _with_attributes(node: NodeProto, given: Mapping[str, AttributeProto]) -> NodeProto:
    """`node`, with the caller's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    twin = NodeProto()
    twin.CopyFrom(node)
    del twin.attribute[:]
    for attribute in node.attribute:
        if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            twin.attribute.append(source)
            twin.attribute[-1].name = attribute.name
    return twin


def pruned(block: Block) -> Block:
    live, kept = set(block.results) - {ABSENT}, []
    for op in reversed(block.ops):
        if live.intersection(op.results):
            kept.append(op)
            live.update(op.reads())
    return replace(block, ops=tuple(reversed(kept)))
