"""Removes in-place updates from an exported program, as cheaply as is safe.

Functionalising a whole graph costs more than exporting it. Most in-place ops, such as `relu_`,
write to a fresh tensor that nothing else reads afterwards, and can simply become their pure twins.
"""

from collections import defaultdict
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from stretto import compat
from stretto.errors import StrettoError
from stretto.frontends.torch import subclasses
from stretto.frontends.torch.lines import MODEL, origin_of
from stretto.frontends.torch.strides import STRIDED
from stretto.graph.aten import full_arguments, leaves

aten = torch.ops.aten
_DROPOUTS = [getattr(aten, f"{kind}dropout").default for kind in ("", "feature_", "alpha_", "feature_alpha_")]


def pure_twin(op: Any, views: bool = False) -> Any:
    """The op that returns what `op` writes into its first argument, or None. `views` admits `squeeze_` and its kin."""
    name = op.overloadpacket.__name__
    if op is aten.detach_.default:  # It follows every `torch.tensor(...)` in a model.
        return aten.detach.default
    if op.namespace != "aten" or (torch.Tag.inplace_view in op.tags and not views) or not name.endswith("_"):
        return None
    packet = getattr(aten, name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1], None)
    twins = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((twin for twin in twins if _parameters(twin) == _parameters(op)), None)


def _parameters(op: Any) -> list[tuple[str, str]]:
    """Without the name of the first, which is `self` in `dropout_` and `input` in `dropout`."""
    return [(a.name if index else "", str(a.type)) for index, a in enumerate(compat.schema(op).arguments)]


def _storages(node: Node) -> set[int]:
    return {
        compat.storage_id(v)
        for v in leaves(node.meta.get("val"))
        if isinstance(v, torch.Tensor) and v.layout == torch.strided
    }


def _writes(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])  # Functionalising also spells out the casts of an enabled one.
    if not isinstance(node.target, compat.OpOverload) or node.target is aten.detach_.default:
        return False
    schema = compat.schema(node.target)
    if schema.is_mutable or "norm" not in schema.name:
        return bool(schema.is_mutable)
    # A norm in training mode updates its statistics, though its schema does not say so.
    named = dict(
        zip((a.name for a in schema.arguments), full_arguments(node.target, node.args, dict(node.kwargs)), strict=True)
    )
    return named.get("running_mean") is not None and bool(named.get("training") or named.get("use_input_stats"))


def _passed_through(node: Node) -> Node | None:
    """The operand of a dropout that is off. It is the result too, though PyTorch 2.11 traces a copy."""
    if node.target not in _DROPOUTS:
        return None
    x, rate, training = full_arguments(node.target, node.args, dict(node.kwargs))
    return x if not (rate and training) else None


def _only_local_writes(module: GraphModule) -> bool:
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    if any(node.target in STRIDED for node in order):  # These reach memory that their operand does not cover.
        return not any(map(_writes, order))
    sharing: defaultdict[int, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if _writes(node):
            target = node.args[0]
            if (
                not isinstance(target, Node)
                or not isinstance(node.target, compat.OpOverload)
                or not pure_twin(node.target)
            ):
                return False
            for alias in (alias for storage in _storages(target) for alias in sharing[storage]):
                readers = (user for user in alias.users if user.target is not aten.sym_size.int)
                if alias.op != "call_function" or any(order[user] > order[node] for user in readers):
                    return False
        if (same := _passed_through(node)) is not None:
            sharing.update({ours: sharing[theirs] for ours in _storages(node) for theirs in _storages(same)})
        for storage in _storages(node):
            sharing[storage].append(node)
    return True


def without_distant_writes(program: ExportedProgram) -> ExportedProgram:
    """`program`, in which every in-place op that is left may be read as its `pure_twin`, and no subclass is left."""
    modules = [m for m in program.graph_module.modules() if isinstance(m, GraphModule)]
    wrapped = subclasses.need_opening(program)
    if not wrapped and all(map(_only_local_writes, modules)):
        return program
    for module in modules:
        _keep_aliases(module)
        _keep_casts(module)
    opened = {op for module in modules for op in _hidden_views(module)}
    if any(node.target is aten.instance_norm.default and _writes(node) for m in modules for node in m.graph.nodes):
        opened.add(aten.instance_norm.default)  # Kept whole, it would pass for an op that writes nothing.
    known = torch.export.default_decompositions() if opened else {}
    table = {op: known[op] for op in opened if op in known}
    try:
        return (subclasses.opened if wrapped else compat.functionalized)(program, table)
    except RuntimeError:
        _refuse_written_constants(program)  # PyTorch's own error for these names no line.
        raise


def _refuse_written_constants(program: ExportedProgram) -> None:
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    constants = {storage: names[n.name] for n in program.graph.nodes if n.name in names for storage in _storages(n)}
    for node in program.graph.nodes:
        target = node.args[0] if isinstance(node.target, compat.OpOverload) and _writes(node) else None
        if isinstance(target, Node) and compat.schema(node.target).name.endswith("_"):
            for storage in _storages(target) & constants.keys():
                raise StrettoError(
                    f"The model writes to '{constants[storage].removeprefix(f'{MODEL}.')}' ({origin_of(node).source}), "
                    "and a compiled model remembers only buffers: register it as buffer."
                )


def _written(module: GraphModule) -> set[int]:
    return {storage for node in module.graph.nodes if _writes(node) for storage in _storages(node)}


def _keep_aliases(module: GraphModule) -> None:
    written = _written(module)
    for node in module.graph.nodes:
        if (same := _passed_through(node)) is not None and written & (_storages(node) | _storages(same)):
            node.target, node.args, node.kwargs = aten.alias.default, (same,), {}


def _hidden_views(module: GraphModule) -> set[Any]:
    """Ops, such as `einsum`, that gave a view of written memory though their schema does not say that they may."""
    written = _written(module)
    return {
        node.target
        for node in module.graph.nodes
        if isinstance(node.target, compat.OpOverload)
        and not any(result.alias_info for result in compat.schema(node.target).returns)
        and any(written & _storages(node) & _storages(operand) for operand in node.all_input_nodes)
    }


def _keep_casts(module: GraphModule) -> None:
    """Functionalising drops a cast that changes nothing, but under fp16 `x.float()` matters."""
    written = _written(module)
    for node in module.graph.find_nodes(op="call_function", target=aten.to.dtype):
        if node.args[1] == torch.float32 and written.isdisjoint(_storages(node)):
            node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": torch.float32}
    module.recompile()
