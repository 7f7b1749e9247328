"""Finds from a Triton kernel's source which of its parameters it may write through.

Each variable has the parameters that its value may be computed from, other than by loading. The order of statements is
ignored, and a function that cannot be read is taken to write to all that it is given, so no write is missed.
"""

import ast
import builtins
import inspect
import textwrap
from collections import defaultdict
from functools import cache
from types import FunctionType
from typing import Any

_READS = ("load", "load_tensor_descriptor", "zeros_like")
_DESCRIPTIONS = ("dtype", "type", "shape", "block_shape")
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise")


def _stores(name: str) -> bool:
    return name.startswith(("store", "atomic_", "scatter"))


class _Flow:
    def __init__(self, function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> None:
        self._callers = (*callers, function)
        self._scope = vars(builtins) | function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self.parameters = list(inspect.signature(function).parameters)
        self._sources = defaultdict(set, {name: {name} for name in self.parameters})
        self.written: set[str] = set()
        self.returned: set[str] = set()
        self._callees: dict[FunctionType, _Flow] = {}
        body = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body  # type: ignore[attr-defined]
        nodes, found = [node for statement in body for node in ast.walk(statement)], -1
        while found != (found := sum(map(len, self._sources.values()))):
            for node in nodes:
                self._follow(node)

    def _follow(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                self._assign([target], value)
            case ast.For(target, value) | ast.comprehension(target, value):
                self._assign([target], value)
            case ast.Return(value):
                self.returned |= self._of(value)
            case ast.Call():
                self._of(node)

    def _assign(self, targets: list[ast.expr], value: ast.expr | None) -> None:
        for name in (node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._sources[name] |= self._of(value)

    def _of(self, *nodes: ast.AST | None) -> set[str]:
        found: set[str] = set()
        for node in nodes:
            if isinstance(node, ast.Name):
                found |= self._sources[node.id]
            elif isinstance(node, ast.Call):
                found |= self._call(node)
            elif node and not (isinstance(node, ast.Attribute) and node.attr in _DESCRIPTIONS):
                found |= self._of(*ast.iter_child_nodes(node))
        return found

    def _named(self, node: ast.expr) -> Any:
        """What a name such as `tl.store` stands for, or None if it is a variable or an attribute of one."""
        if isinstance(node, ast.Attribute):
            return getattr(self._named(node.value), node.attr, None)
        is_outer = isinstance(node, ast.Name) and not self._sources[node.id]
        return self._scope.get(node.id) if is_outer else None  # type: ignore[attr-defined]

    def _call(self, call: ast.Call) -> set[str]:
        callee, operands = self._named(call.func), list(call.args)
        everything = self._of(call.func, *call.args, *call.keywords)
        function = getattr(callee, "fn", None)
        if isinstance(function, FunctionType) and not function.__module__.startswith("triton.language."):
            if function in self._callers or any(isinstance(arg, ast.Starred) for arg in call.args):
                self.written |= everything
                return everything
            inner = self._callees[function] = self._callees.get(function) or _Flow(function, self._callers)
            given: dict[str | None, ast.expr] = dict(zip(inner.parameters, call.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in call.keywords}
            self.written |= self._of(*map(given.get, inner.written))
            return self._of(*map(given.get, inner.returned))
        if callee is None and isinstance(call.func, ast.Attribute):
            name, operands = call.func.attr, [call.func.value]
        else:
            is_known = (getattr(callee, "__module__", None) or "").startswith(("triton.language.", "builtins"))
            name = getattr(callee, "__name__", "") if is_known else None  # type: ignore[assignment]
        if name is None or name in _OPAQUE:
            self.written |= everything
        elif _stores(name):
            self.written |= self._of(operands[0]) if operands else everything
        return set() if name and (name in _READS or _stores(name)) else everything


@cache
def written_parameters(kernel: FunctionType) -> frozenset[str]:
    try:
        return frozenset(_Flow(kernel).written)
    except (OSError, SyntaxError):
        return frozenset(inspect.signature(kernel).parameters)
