"""A functional graph of ATen ops whose sizes are expressions rather than nodes."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch

from stretto import compat
from stretto.graph import sizes
from stretto.graph.sizes import Condition, Expr, Point, Shape

aten = torch.ops.aten
COND = torch.ops.higher_order.cond
"""Its arguments are a bool or a tensor of one, the graphs for true and for false, and a list of their inputs."""
WHILE_LOOP = torch.ops.higher_order.while_loop
"""Its arguments are the graphs of the test and of a step, the inputs that steps replace, and their other inputs."""

Update: TypeAlias = tuple[tuple[Any, ...], ...]
"""Calls, each an op and its arguments after the first. They take views of a tensor, and the last writes to its view."""
IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
"""Besides `copy_`, the ops that an update may end with, by their pure twins."""


@dataclass(eq=False)
class Var:
    """A tensor in the graph. `data` holds it if it is a constant."""

    dtype: torch.dtype
    shape: Shape
    data: torch.Tensor | None = field(default=None, repr=False)
    name: str = ""
    """For a weight, its name in the model."""

    @classmethod
    def constant(cls, data: torch.Tensor, name: str = "") -> "Var":
        return cls(data.dtype, tuple(data.shape), data.detach(), name)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Origin:
    """Where in the user's model a node came from."""

    name: str
    source: str = ""
    module: str = ""


@dataclass(frozen=True, eq=False)
class Node:
    op: Any
    """An `OpOverload`, or a higher-order op whose `args` hold graphs."""
    args: tuple[Any, ...]
    """One for each argument of the op's schema: a `Var`, a size, a plain value or a list of them."""
    results: tuple[Any, ...]
    """Each a `Var`, a size or None. An op that returns a list has one result for each element."""
    origin: Origin
    refusal: str | None = None
    """Why this node must be left to PyTorch, if a pass or an option says so."""

    @classmethod
    def call(cls, op: Any, *args: Any, result: Var, origin: Origin, **kwargs: Any) -> "Node":
        return cls(op, full_arguments(op, args, kwargs), (result,), origin)

    @property
    def inputs(self) -> list[Var]:
        return [leaf for leaf in leaves(self.args) if isinstance(leaf, Var)]

    @property
    def outputs(self) -> list[Var]:
        return [result for result in self.results if isinstance(result, Var)]

    @property
    def bodies(self) -> list["AtenGraph"]:
        return [arg for arg in self.args if isinstance(arg, AtenGraph)]

    @property
    def random(self) -> bool:
        """Whether running it draws random numbers. Many ops do so only when training."""
        if torch.Tag.nondeterministic_seeded not in getattr(self.op, "tags", ()):
            return False
        named = self.named_args
        switches = [named[name] for name in ("train", "training", "dropout_p", "dropout") if name in named]
        return all(switch is None or switch for switch in switches)

    @property
    def named_args(self) -> dict[str, Any]:
        names = (argument.name for argument in compat.schema(self.op).arguments)
        return dict(zip(names, self.args, strict=True))

    def with_args(self, change: Callable[[Any], Any]) -> "Node":
        return replace(self, args=map_leaves(change, self.args))


@dataclass(frozen=True, eq=False)
class AtenGraph:
    inputs: tuple[Any, ...]
    """A `Var` for each tensor of the call and None for each other leaf."""
    nodes: tuple[Node, ...]
    outputs: tuple[Any, ...]
    """Each a `Var`, a size or a plain value."""
    state: dict[Var, torch.Tensor] = field(default_factory=dict)
    """Buffers that calls update, with their first values."""
    writes: dict[Var, Var | tuple[Update, ...]] = field(default_factory=dict)
    """For each input or buffer that the model updates in place, its value after the call, or what makes it that."""
    checks: tuple[Condition, ...] = ()
    """What the trace assumed about sizes that the data decides."""

    def walk(self) -> Iterator[Node]:
        """Every node, those in branches and loops too."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def transformed(self, transform: Callable[["AtenGraph"], "AtenGraph"]) -> "AtenGraph":
        """Apply a pass to each branch and loop body, and then to this graph."""

        def inner(leaf: Any) -> Any:
            return leaf.transformed(transform) if isinstance(leaf, AtenGraph) else leaf

        return transform(replace(self, nodes=tuple(n.with_args(inner) if n.bodies else n for n in self.nodes)))

    @cached_property
    def free_symbols(self) -> set[sizes.Symbol]:
        """Those that a body takes from the graph around it."""
        free, bound = symbols_in(self.inputs), set[sizes.Symbol]()
        for node in self.nodes:
            free |= symbols_in(node.args) - bound
            bound |= data_dependent_symbols(node.results) - free
            free |= symbols_in(node.results) - bound
        return free

    def makers(self) -> dict[Var, Node]:
        """The node that makes each tensor, unless it must be left to PyTorch as it is."""
        return {var: node for node in self.nodes if not node.refusal for var in node.outputs}

    def uses(self) -> Counter[Var]:
        """How often each tensor is read or returned."""
        read = leaves([self.outputs, list(self.writes.values()), [node.args for node in self.nodes]])
        return Counter(leaf for leaf in read if isinstance(leaf, Var))

    def rewritten(self, rewrite: Callable[[Node, dict[Var, Var]], list[Node]]) -> "AtenGraph":
        """Replace each node by `rewrite(node, renamed)`, and drop what is then unused.

        To put another `Var` in the place of a result, `rewrite` enters it in `renamed`.
        """
        renamed: dict[Var, Var] = {}

        def rename(leaf: Any) -> Any:
            return renamed.get(leaf, leaf) if isinstance(leaf, Var) else leaf

        nodes = [new for node in self.nodes for new in rewrite(node.with_args(rename), renamed)]
        writes = {target: map_leaves(rename, value) for target, value in self.writes.items()}
        outputs = map_leaves(rename, self.outputs)
        return replace(self, nodes=tuple(nodes), outputs=outputs, writes=writes).pruned()

    def pruned(self) -> "AtenGraph":
        wanted = set(_references([self.outputs, list(self.writes.values())]))
        given = set(_references(self.inputs))
        kept = []
        first: dict[Any, Node] = {}
        for node in self.nodes:
            for reference in _references(node.results):
                first.setdefault(reference, node)
        for node in reversed(self.nodes):
            made = {r for r in _references(node.results) if first[r] is node and not _declared(r)} - given
            if not wanted.isdisjoint(made):
                wanted.update(_references([node.args, node.results]))
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))

    def substituted(self, values: Point) -> "AtenGraph":
        """The same graph with symbols replaced by numbers or by narrower symbols."""
        made: dict[Var, Var] = {}

        def change(leaf: Any) -> Any:
            if isinstance(leaf, AtenGraph):
                return leaf.substituted(values)
            if not isinstance(leaf, Var):
                return sizes.substitute(leaf, values)
            if leaf not in made:
                made[leaf] = leaf if leaf.data is not None else replace(leaf, shape=map_leaves(change, leaf.shape))
            return made[leaf]

        return AtenGraph(
            map_leaves(change, self.inputs),
            tuple(replace(n.with_args(change), results=map_leaves(change, n.results)) for n in self.nodes),
            map_leaves(change, self.outputs),
            {change(var): value for var, value in self.state.items()},
            {change(target): map_leaves(change, value) for target, value in self.writes.items()},
            map_leaves(change, self.checks),
        )


DATA_DEPENDENT = "#"
"""Begins the name of each symbol that the data decides, rather than the inputs' shapes."""


def _declared(reference: Any) -> bool:
    return isinstance(reference, sizes.Symbol) and not reference.name.startswith(DATA_DEPENDENT)


def _references(value: Any) -> Iterator[Any]:
    """The tensors in a nested value, and the symbols in its sizes and shapes."""
    for leaf in leaves(value):
        if isinstance(leaf, Var):
            yield leaf
            yield from sizes.symbols(leaf.shape)
        elif isinstance(leaf, Expr):
            yield from sizes.symbols(leaf)
        elif isinstance(leaf, AtenGraph):
            yield from leaf.free_symbols


def symbols_in(value: Any) -> set[sizes.Symbol]:
    return {reference for reference in _references(value) if isinstance(reference, sizes.Symbol)}


def data_dependent_symbols(value: Any) -> set[sizes.Symbol]:
    return {symbol for symbol in symbols_in(value) if not _declared(symbol)}


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return change(value)


def full_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A call's arguments in the schema's order, with defaults filled in."""
    rest = compat.schema(op).arguments[len(args) :]
    return (*args, *(kwargs.get(argument.name, _default(argument)) for argument in rest))


def _default(argument: Any) -> Any:
    # A schema spells these defaults as enum numbers.
    if argument.default_value is not None:
        if "ScalarType" in str(argument.real_type):
            return {4: torch.int64, 6: torch.float32}[argument.default_value]
        if "MemoryFormat" in str(argument.real_type):
            return torch.contiguous_format
    return argument.default_value


def run_op(op: Any, args: tuple[Any, ...], device: torch.device) -> list[Any]:
    """Run an op on real arguments, making any new tensor on `device`. Returns its results, flat.

    An op that writes to arguments gets copies, which follow its own results.
    """
    positional, keywords, written = [], {}, []
    for argument, value in zip(compat.schema(op).arguments, args, strict=True):
        if argument.name == "device":
            value = device  # noqa: PLW2901
        if argument.alias_info and argument.alias_info.is_write:
            value = map_leaves(lambda x: x if x is None else x.clone(), value)  # noqa: PLW2901
            written.append(value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    results = op(*positional, **keywords)
    return list(leaves([results if compat.schema(op).returns else [], written]))
