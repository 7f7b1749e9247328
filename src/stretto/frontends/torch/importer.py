"""Reads an exported program into an ATen graph."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch.intercept import ORIGINALS
from stretto.frontends.torch.lines import MODEL, origin_of
from stretto.frontends.torch.mutation import pure_twin
from stretto.frontends.torch.scans import as_loop
from stretto.frontends.torch.strides import STRIDED, Memory
from stretto.frontends.torch.symbolic import Translator
from stretto.graph import sizes
from stretto.graph.aten import COND, WHILE_LOOP, AtenGraph, Node, Origin, Var, full_arguments, leaves, map_leaves
from stretto.graph.patterns import calls

aten = torch.ops.aten
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)
# Ops that only switch a mode around a body, and the position of that body among their arguments.
_SCOPES = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


_A_TENSOR = torch.empty(0, device="meta")


def _is_passed(operand: Any) -> bool:
    return isinstance(operand, Var) and operand.data is None


class Importer:
    def __init__(self, translate: Translator, minds_layout: bool = True) -> None:
        self._translate, self._minds_layout = translate, minds_layout
        self._nodes: list[Node] = []
        self._memory = Memory(translate)
        self._inputs: list[Any] = []
        self._around = Origin("")
        """That of the branch or loop whose body is being read."""

    def _origin(self, node: fx.Node, args: Any = ()) -> Origin:
        own, around = origin_of(node), self._around
        # Export forgets the submodules inside a body, but a weight's name still tells its owner.
        weights = (leaf.name for leaf in leaves(args) if around.name and isinstance(leaf, Var) and leaf.name)
        module = next(weights, "").rpartition(".")[0]
        name = f"{around.name}.{own.name}" if around.name else own.name
        return Origin(name, own.source or around.source, own.module or module or around.module)

    def _fresh(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return Var(value.dtype, tuple(map(self._translate, value.shape)))
        return self._translate(value)

    def every_call(self, program: ExportedProgram) -> Iterator[Node]:
        """Each op that makes a tensor, used or not, as a node that is linked to no other."""

        def described(leaf: Any) -> Any:
            return map_leaves(self._fresh, leaf.meta.get("val")) if isinstance(leaf, fx.Node) else leaf

        modules = (module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
        for node in (node for module in modules for node in module.graph.nodes):
            if not isinstance(op := node.target, compat.OpOverload):
                continue
            if compat.schema(op).is_mutable:
                op = pure_twin(op, views=True)
            results = tuple(leaves(described(node)))
            if op and op not in STRIDED and any(isinstance(result, Var) for result in results):
                args = map_leaves(described, full_arguments(op, node.args, node.kwargs))
                yield Node(ORIGINALS.get(op, op), args, results, Origin(node.name))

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
        self._inputs = inputs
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

        for node, operand in values.items():
            self._memory.note(operand, node.meta.get("val"))

        def read(argument: Any) -> Any:
            return map_leaves(lambda leaf: values[leaf] if isinstance(leaf, fx.Node) else leaf, argument)

        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                values[node] = Var.constant(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                values[node] = self._call(node, read(node.args), {k: read(v) for k, v in node.kwargs.items()})
            if node in values:
                self._memory.note(values[node], node.meta.get("val"))
        return list(leaves(read(module.graph.output_node().args[0])))

    def _call(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op: Any = node.target
        value = node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if isinstance(op, compat.HigherOrderOperator):
            return self._higher_order(node, args, kwargs)
        reads_tensor = any(isinstance(leaf, Var) for leaf in leaves(args))
        if not any(isinstance(leaf, torch.Tensor) for leaf in leaves(value)):
            if value is None:  # An assertion. Those on sizes are among the trace's guards.
                return None
            if op in _SIZE_QUERIES or not reads_tensor:
                return self._translate(value)
        if not isinstance(op, compat.OpOverload):
            origin = origin_of(node)
            raise StrettoError(
                f"The model calls {op}, which is not an ATen op ({origin.source}). "
                "Wrap it with `torch.library.custom_op`."
            )
        args = full_arguments(op, args, kwargs)
        result = map_leaves(self._fresh, value)
        op = pure_twin(op) if compat.schema(op).is_mutable else ORIGINALS.get(op, op)
        made = Node(op, args, tuple(leaves(result)), self._origin(node, args))
        if op not in STRIDED:
            self._nodes.append(made)
        elif args[0] in self._inputs and not self._minds_layout:
            self._nodes.append(replace(made, refusal="it reads an input's memory, whose layout the caller decides"))
        else:
            self._nodes += self._memory.restate(made)
        return result

    def _as_tensor(self, value: Any, origin: Origin) -> Var:
        """Only tensors cross the edge of a branch or a loop."""
        if isinstance(value, Var):
            return value
        result = Var({bool: torch.bool, int: torch.int64}.get(sizes.kind_of(value), torch.float64), ())
        self._nodes.append(
            Node.call(aten.scalar_tensor.default, value, dtype=result.dtype, result=result, origin=origin)
        )
        return result

    def _as_declared(self, var: Var, fake: Any, origin: Origin) -> Any:
        """The reverse of `_as_tensor`."""
        if isinstance(fake, torch.Tensor):
            return var
        number = self._translate(fake)
        self._nodes.append(Node(aten.item.default, (var,), (number,), origin))
        return number

    def _block(self, module: fx.GraphModule, carried: list[Var], fixed: list[Any], origin: Origin) -> AtenGraph:
        """A body. It holds the weights and sizes among `fixed` itself, and takes the rest as inputs."""
        outer = self._nodes, self._around
        self._nodes, self._around = [], origin
        inputs = [Var(var.dtype, var.shape) for var in carried]
        fakes = (node.meta.get("val", _A_TENSOR) for node in module.graph.find_nodes(op="placeholder"))
        operands = [self._as_declared(var, fake, origin) for var, fake in zip(inputs, fakes, strict=False)]
        for operand in fixed:
            if _is_passed(operand):
                inputs.append(Var(operand.dtype, operand.shape))
            operands.append(inputs[-1] if _is_passed(operand) else operand)
        outputs = tuple(self._as_tensor(x, origin) for x in self._body(module, operands) if x is not None)
        graph = AtenGraph(tuple(inputs), tuple(self._nodes), outputs).pruned()
        self._nodes, self._around = outer
        return graph

    def _control(self, node: fx.Node, args: tuple[Any, ...]) -> list[Any]:
        origin, fixed = self._origin(node), list(args[3])
        passed = list(filter(_is_passed, fixed))
        if node.target is COND:
            condition = args[0].data if isinstance(args[0], Var) and args[0].data is not None else args[0]
            if not isinstance(condition, Var | sizes.Expr):
                return self._body(args[1] if condition else args[2], fixed)
            bodies = [self._block(module, [], fixed, origin) for module in args[1:3]]
            arguments = (condition, *bodies, passed)
        else:
            carried = [self._as_tensor(value, origin) for value in args[2]]
            bodies = [self._block(module, carried, fixed, origin) for module in args[:2]]
            arguments = (*bodies, carried, passed)
        fakes = list(leaves(node.meta["val"]))
        pairs = zip((fake for fake in fakes if fake is not None), bodies[1].outputs, strict=True)
        results = [self._fresh(fake) if isinstance(fake, torch.Tensor) else Var(var.dtype, ()) for fake, var in pairs]
        self._nodes.append(Node(node.target, arguments, tuple(results), origin))
        remaining = iter(results)
        return [None if fake is None else self._as_declared(next(remaining), fake, origin) for fake in fakes]

    def _scan(self, node: fx.Node, module: Any, first: Any, tables: Any, fixed: Any) -> list[Any]:
        origin, rows = self._origin(node), [Var(table.dtype, table.shape[1:]) for table in tables]
        body = self._block(module, [*first, *rows], list(fixed), origin)
        nodes, results = as_loop(body, list(first), list(tables), list(filter(_is_passed, fixed)), origin)
        self._nodes += nodes
        remaining = iter(results)
        return [None if fake is None else next(remaining) for fake in leaves(node.meta["val"])]

    def _writing_op(self, node: fx.Node, op: Any, kwargs: dict[str, Any]) -> Any:
        """A user's op that writes to arguments. Their new values follow its own results."""
        result = map_leaves(self._fresh, node.meta["val"])
        results = tuple(leaves(result if compat.schema(op).returns else result[1:]))
        self._nodes.append(Node(op, full_arguments(op, (), kwargs), results, self._origin(node)))
        return result

    def _integer_product(self, node: fx.Node, *operands: Var) -> Any:
        """Of int8 matrices, which quantisation libraries may have cast to float first."""

        def uncast(x: Var) -> Any:
            casts = (
                made for made in reversed(self._nodes) if x in made.outputs and calls(made, aten.to, aten._to_copy)
            )
            return next((cast.args[0] for cast in casts), x) if x.dtype.is_floating_point else x

        args = tuple(map(uncast, operands))
        if any(x.dtype != torch.int8 for x in args):
            raise StrettoError(
                f"The model uses `out_dtype` on other than int8 ({origin_of(node).source}). Use `torch.mm` and a cast."
            )
        self._nodes.append(Node(aten._int_mm.default, args, (self._fresh(node.meta["val"]),), self._origin(node)))
        return self._nodes[-1].results[0]

    def _higher_order(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = node.target.name()  # type: ignore[union-attr]
        if node.target in (COND, WHILE_LOOP):
            return self._control(node, args)
        if name == "scan":
            return self._scan(node, *args[:4])
        if name == "map_impl":
            return self._scan(node, args[0], [], *args[1:3])
        if name == "auto_functionalized":
            return self._writing_op(node, args[0], kwargs)
        if name == "out_dtype" and args[:2] == (aten.mm.default, torch.int32):
            return self._integer_product(node, *args[2:])
        if name not in _SCOPES:
            raise StrettoError(
                f"The model uses `{name}` ({origin_of(node).source}), which Stretto cannot compile. "
                "Rewrite that part with plain ops."
            )
        body, *operands = args[_SCOPES[name] :]
        return self._body(body, operands)
