"""Reads a Dynamo graph: what each argument is, and how the results share memory.

Dynamo passes everything as an argument: inputs, weights, each dynamic size, and floats as tensors.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stretto import compat

Values = Mapping[Any, int]
"""The value of each of Dynamo's symbols in one call."""

_STEP = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.(\w+)")


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def expression(size: Any) -> Any:
    """A plain int, or the SymPy expression of a dynamic size."""
    if isinstance(size, torch.SymInt):
        return size.node.expr if size.node.expr.free_symbols else int(size.node.expr)
    return size


def evaluate(size: Any, values: Values) -> int:
    return size if isinstance(size, int) else int(size.xreplace(values))


@dataclass(frozen=True)
class View:
    """A result that shares memory with an argument, or else with other results."""

    memory: int
    argument: int | None
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


class DynamoGraph:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any]) -> None:
        self.module = module
        self.arguments = list(module.graph.find_nodes(op="placeholder"))
        self.traced = [
            given if example(node) is None else example(node)
            for node, given in zip(self.arguments, examples, strict=True)
        ]
        returned: Any = module.graph.output_node().args[0]
        self.results = list(map(example, returned))
        self.floats = [index for index, node in enumerate(self.arguments) if _is_wrapped_float(node)]
        self.tensors = [i for i, x in enumerate(self.traced) if isinstance(x, torch.Tensor) and i not in self.floats]
        self.numbers = [index for index, x in enumerate(self.traced) if not isinstance(x, torch.Tensor)]
        self.weights = [i for i in self.tensors if _is_weight(self.arguments[i], examples[i])]
        self.symbols: dict[Any, tuple[int, int | None]] = {}
        """For each symbol, an argument that gives its value and, if that is a tensor, the axis."""
        for index in (*self.tensors, *self.numbers):
            traced = self.traced[index]
            for axis, size in enumerate(traced.shape) if index in self.tensors else [(None, traced)]:
                if getattr(expression(size), "is_Symbol", False):
                    self.symbols.setdefault(expression(size), (index, axis))
        self.views = self._views()
        modes = [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "_set_grad_enabled"]
        self.grad_mode: bool | None = bool(modes[-1].args[0]) if modes else None
        """The mode that the graph leaves behind, if it sets one."""
        for node in module.graph.nodes:
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {key: (_dotted(path), kind) for key, (path, kind) in stack.items()}

    def values(self, args: Sequence[Any]) -> dict[Any, int]:
        return {s: args[i] if axis is None else args[i].shape[axis] for s, (i, axis) in self.symbols.items()}

    def limits(self, symbol: Any) -> tuple[float, float]:
        """The range that Dynamo's guards keep a symbol in."""
        index, axis = self.symbols[symbol]
        size = self.traced[index] if axis is None else self.traced[index].shape[axis]
        limits = size.node.shape_env.var_to_range[symbol]
        return float(limits.lower), float(limits.upper)

    @property
    def needs_gradients(self) -> bool:
        changed = [x for x in self.traced if isinstance(x, torch.Tensor) and x.grad_fn is not None]
        return any(getattr(x, "requires_grad", False) for x in (*self.results, *changed))

    @property
    def location(self) -> str:
        traces = (node.meta.get("stack_trace") or "" for node in self.module.graph.nodes)
        frame = next(filter(None, (re.search(r'File "(.*)", line (\d+)', trace) for trace in traces)), None)
        return f"{frame[1]}:{frame[2]}" if frame else "a part of the model"

    def _views(self) -> dict[int, View]:
        def memory(x: Any) -> int | None:
            return compat.storage_id(x) if isinstance(x, torch.Tensor) and x.layout == torch.strided else None

        owners = {memory(self.traced[index]): index for index in self.tensors}
        memories = list(map(memory, self.results))
        views = {}
        for position, (result, shared) in enumerate(zip(self.results, memories, strict=True)):
            owner = owners.get(shared)
            if shared is not None and (owner is not None or memories.count(shared) > 1):
                start = 0 if owner is None else self.traced[owner].storage_offset()
                shape, strides = (tuple(map(expression, part)) for part in (result.shape, result.stride()))
                offset = expression(result.storage_offset()) - expression(start)
                views[position] = View(shared, owner, shape, strides, offset)
        return views

    def share_memory(self, results: Sequence[Any], args: Sequence[Any], values: Values) -> list[Any]:
        """Engines return copies, but code after a graph break may write through a view."""
        shared, layouts, extents = list(results), {}, dict[int, int]()
        for position, view in self.views.items():
            shape, strides = ([evaluate(size, values) for size in part] for part in (view.shape, view.strides))
            offset = evaluate(view.offset, values)
            layouts[position] = shape, strides, offset
            end = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            extents[view.memory] = max(extents.get(view.memory, 0), end)
        buffers: dict[int, torch.Tensor] = {}
        for position, (shape, strides, offset) in layouts.items():
            view, result = self.views[position], results[position]
            if view.argument is not None:
                base = args[view.argument]
                shared[position] = base.as_strided(shape, strides, base.storage_offset() + offset)
                continue
            if view.memory not in buffers:
                buffers[view.memory] = result.new_empty(extents[view.memory])
            shared[position] = buffers[view.memory].as_strided(shape, strides, offset)
            once = tuple(slice(None if stride else 1) for stride in strides)  # An expanded axis is written once.
            shared[position][once] = result[once]
        return shared

    @property
    def views_can_be_shared(self) -> bool:
        dtypes = {compat.storage_id(self.traced[v.argument]): self.traced[v.argument].dtype
                  for v in self.views.values() if v.argument is not None}  # fmt: skip
        for position, view in self.views.items():
            sizes = [size for size in (*view.shape, *view.strides, view.offset) if not isinstance(size, int)]
            dtype = self.results[position].dtype
            known = all(size.free_symbols <= self.symbols.keys() for size in sizes)
            if not known or dtypes.setdefault(view.memory, dtype) != dtype:
                return False
        return True


def _is_wrapped_float(node: fx.Node) -> bool:
    traced = example(node)
    scalar = isinstance(traced, torch.Tensor) and traced.dtype == torch.float64 and traced.ndim == 0
    return scalar and all(user.op == "call_method" and user.target == "item" for user in node.users)


def _is_weight(node: fx.Node, given: Any) -> bool:
    """A wrong guess costs only speed, since constants are watched for changes."""
    held = isinstance(given, torch.nn.Parameter) or "_buffers_" in node.name
    return held and all(isinstance(size, int) for size in example(node).shape)


def _dotted(path: str) -> str:
    """`L['self']._modules['encoder'].layers[0]` as `encoder.layers.0`."""
    steps = ["".join(step) for step in _STEP.findall(path)]
    return ".".join(step for step in steps[1:] if step != "_modules")
