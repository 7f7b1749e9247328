"""Compiles a Dynamo graph for a range of sizes around one call."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import Dim

from stretto import compat
from stretto.compiler.options import Options, names_of, selects
from stretto.compiler.pipeline import Compiler, building_for, trace_model
from stretto.frontends.torch.source import prepare
from stretto.integrations.dynamo.fused import SPELLED_OUT
from stretto.integrations.dynamo.graph import DynamoGraph, Values, evaluate, expression
from stretto.program.steps import Program
from stretto.runtime.runner import Runner
from stretto.runtime.store import Store

MIN_MAXIMUM = 16
MAX_DECLARED = 1 << 16
"""A larger limit is one of Dynamo's own guards against overflow, not the user's `mark_dynamic`."""

Ranges = dict[Any, tuple[int, int]]


@dataclass(frozen=True)
class Build:
    ranges: Ranges
    floats: tuple[str, ...]
    passed: tuple[int, ...]
    """The arguments that `run` takes. The others are constants, or follow from these."""
    run: Runner | None
    """None if the graph stays in PyTorch at these sizes."""

    def covers(self, values: Values, floats: tuple[str, ...]) -> bool:
        return floats == self.floats and all(low <= values[s] <= high for s, (low, high) in self.ranges.items())


def ranges_around(graph: DynamoGraph, values: Values, earlier: Sequence[Build]) -> Ranges:
    """An engine needs a largest size: the next power of two. More would cost memory, and less, rebuilds."""
    ranges = {}
    for symbol, value in values.items():
        least, most = graph.limits(symbol)
        grown = max(MIN_MAXIMUM, 1 << value.bit_length(), *(build.ranges[symbol][1] for build in earlier))
        high = most if most <= MAX_DECLARED else min(grown, most)
        # Like Dynamo's own sizes, an int below 2 gets a graph to itself.
        ranges[symbol] = (value, value) if value < 2 else (int(max(least, 2)), int(high))
    return ranges


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plain = None if kwargs else SPELLED_OUT.get(getattr(target, "__name__", ""))
        return super().call_function(plain or target, args, kwargs)

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if target == "item" and isinstance(args[0], float) else super().call_method(target, args, kwargs)


class _Standalone(torch.nn.Module):
    """The graph as an ordinary model, which holds its weights and reads sizes from its inputs."""

    def __init__(self, graph: DynamoGraph, args: Sequence[Any], passed: Sequence[int], ranges: Ranges) -> None:
        super().__init__()
        compat.spare_global_hooks(self)
        self.dynamo, self.passed, self.graph_module = graph, passed, graph.module
        self.fixed = {index: args[index].item() for index in graph.floats}
        self.fixed |= {index: args[index] for index in graph.numbers if index not in passed}
        self.dynamic = {symbol for symbol, (low, high) in ranges.items() if low < high}
        self.held = [index for index in graph.tensors if index not in passed]
        for index in self.held:
            self.register_buffer(str(index), args[index].detach())
        self.eval()

    def forward(self, *given: Any) -> Any:
        graph = self.dynamo
        args = self.fixed | {i: self.get_buffer(str(i)) for i in self.held} | dict(zip(self.passed, given, strict=True))
        for index in graph.numbers:
            if index not in self.passed and (symbol := expression(graph.traced[index])) in self.dynamic:
                giver, axis = graph.symbols[symbol]
                args[index] = args[giver] if axis is None else args[giver].shape[axis]
        with fx.traceback.preserve_node_meta():  # Keeps the model's own lines and submodules.
            return tuple(_Interpreter(self.graph_module).run(*(args[index] for index in sorted(args))))


def passed_arguments(graph: DynamoGraph, ranges: Ranges, constants: Sequence[int]) -> tuple[int, ...]:
    derived = {symbol for symbol, (_, axis) in graph.symbols.items() if axis is not None}

    def varies(size: Any) -> bool:
        symbols = getattr(size, "free_symbols", ())
        return size not in derived and any(s not in ranges or ranges[s][0] < ranges[s][1] for s in symbols)

    numbers = [index for index in graph.numbers if varies(expression(graph.traced[index]))]
    return (*(index for index in graph.tensors if index not in constants), *numbers)


def _dims(graph: DynamoGraph, passed: Sequence[int], ranges: Ranges) -> tuple[Any, ...]:
    made: dict[Any, Any] = {}

    def dim(size: Any) -> Any:
        if isinstance(size, int):
            return None
        if size not in made:
            ends = [evaluate(size, {symbol: pair[end] for symbol, pair in ranges.items()}) for end in (0, 1)]
            offset, rest = size.as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if ends[0] == ends[1]:
                made[size] = None
            elif symbol != size and symbol.is_Symbol and scale > 0:
                made[size] = dim(symbol) * int(scale) + int(offset)
            else:
                made[size] = Dim(f"size{len(made)}", min=min(ends), max=max(ends))
        return made[size]

    traced = [graph.traced[index] for index in passed]
    return tuple(
        [dim(expression(size)) for size in x.shape] if isinstance(x, torch.Tensor) else dim(expression(x))
        for x in traced
    )


def compile_range(
    graph: DynamoGraph,
    args: Sequence[Any],
    passed: Sequence[int],
    ranges: Ranges,
    settings: Mapping[str, Any],
    store: Store | None,
) -> tuple[Program, torch.device]:
    model = _Standalone(graph, args, passed, ranges)
    with warnings.catch_warnings():
        # Sizes in range at which the graph fails are ones that Dynamo's guards never let through.
        warnings.filterwarnings("ignore", "The model fails at some sizes")
        source = prepare(model, tuple(args[index] for index in passed), None, _dims(graph, passed, ranges), None)
        captured = trace_model(source)
    nodes = [node for path in captured.paths for node in path.graph.walk()]

    def present(option: str) -> tuple[str, ...]:
        """After a graph break, each graph holds only some of the ops that an option names."""
        return tuple(name for name in names_of(settings[option]) if any(selects([name], node) for node in nodes))

    selections = present("in_pytorch"), present("in_fp32")
    options = Options(settings["precision"], settings["fallback"], *selections, kernels=settings["kernels"])
    with building_for(source.device):
        return Compiler(source.signature, captured, store).build(options), source.device
