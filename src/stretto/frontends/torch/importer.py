"""Reads an exported program into an ATen graph."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from stretto import compat
from stretto.aten.graph import AtenGraph, Node, Origin, Var, full_arguments, leaves, map_leaves
from stretto.errors import StrettoError
from stretto.frontends.torch.mutation import pure_twin
from stretto.frontends.torch.symbolic import Translator

aten = torch.ops.aten
MODEL = "model"
"""The attribute under which the traced wrapper holds the user's model."""

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?')
_LIBRARIES = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, compat.__file__))
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)
# Ops that only switch a mode around a body, and the position of that body among their arguments.
_SCOPES = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<"))


def _origin(node: fx.Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    # A model built only from torch.nn has no line of the user's; its layer's line is next best.
    frames = [f for f in frames if is_users(f[0])] or [f for f in frames if not f[0].startswith(_LIBRARIES[1])]
    source = "{}:{}: {}".format(*frames[-1]).rstrip(": ") if frames else ""
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    return Origin(node.name, source, path.removeprefix(MODEL).lstrip("."))


class Importer:
    def __init__(self, translate: Translator) -> None:
        self._translate = translate
        self._nodes: list[Node] = []

    def _fresh(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Var(value.dtype, tuple(map(self._translate, value.shape)))
        return self._translate(value)

    def program(self, program: ExportedProgram) -> AtenGraph:
        signature = program.graph_signature
        updated = {s.target for s in signature.output_specs if s.kind != OutputKind.USER_OUTPUT}
        weights = {**program.state_dict, **program.constants}
        operands, inputs, state, targets = [], [], {}, {}
        for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
            name = (spec.target or "").removeprefix(f"{MODEL}.")
            if spec.kind == InputKind.USER_INPUT:
                operand = self._fresh(node.meta.get("val"))
                inputs.append(operand if isinstance(operand, Var) else None)
            elif not isinstance(weight := weights.get(spec.target or ""), torch.Tensor):
                raise StrettoError(
                    f"The model holds '{name or node.name}', a {spec.kind.name} that only PyTorch can run. Remove it."
                )
            elif spec.target in updated:
                operand = Var(weight.dtype, tuple(weight.shape), name=name)
                state[operand] = weight.detach().to("cpu", copy=True)
            else:
                operand = Var.constant(weight, name)
            operands.append(operand)
            targets[spec.target or node.name] = operand
        results = list(zip(signature.output_specs, self._body(program.graph_module, operands), strict=True))
        outputs = tuple(result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT)
        writes = {
            targets[spec.target]: result
            for spec, result in results
            if spec.target in targets and spec.kind != OutputKind.USER_OUTPUT
        }
        return AtenGraph(tuple(inputs), tuple(self._nodes), outputs, state, writes).pruned()

    def _body(self, module: fx.GraphModule, operands: list[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))

        def read(argument: Any) -> Any:
            return map_leaves(lambda leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf, argument)

        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                values[node] = Var.constant(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                values[node] = self._call(node, read(node.args), {k: read(v) for k, v in node.kwargs.items()})
        return list(leaves(read(module.graph.output_node().args[0])))

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op: Any = node.target
        value = node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(op, compat.HigherOrderOperator):
            return self._higher_order(node, args)
        reads_tensor = any(isinstance(leaf, Var) for leaf in leaves(args))
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves(value)):
            if value is None:  # An assertion. Those on sizes are among the trace's guards.
                return None
            if op in _SIZE_QUERIES or not reads_tensor:
                return self._translate(value)
        if not isinstance(op, compat.OpOverload):
            origin = _origin(node)
            raise StrettoError(
                f"The model calls {op}, which is not an ATen op ({origin.source}). "
                "Wrap it with `torch.library.custom_op`."
            )
        args = full_arguments(op, args, kwargs)
        result = map_leaves(self._fresh, value)
        self._nodes.append(
            Node(pure_twin(op) if compat.schema(op).is_mutable else op, args, tuple(leaves(result)), _origin(node))
        )
        return result

    def _higher_order(self, node: fx.Node, args: tuple[Any, ...]) -> Any:
        name = node.target.name()  # type: ignore[union-attr]
        if name not in _SCOPES:
            raise StrettoError(
                f"The model uses `{name}` ({_origin(node).source}), which Stretto cannot compile. "
                "Rewrite that part with plain ops."
            )
        body, *operands = args[_SCOPES[name] :]
        return self._body(body, operands)
