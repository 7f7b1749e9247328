"""Finds a GELU that is written out, so that it gets the converter's fast form and does not overflow."""

import math
from dataclasses import replace
from typing import Any

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.patterns import Matcher, replace_matches

aten = torch.ops.aten

Polynomial = dict[tuple[int, int], float]
"""Coefficients by the power of x and the power of the tanh or erf."""

_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ARGUMENTS: dict[Any, tuple[str, Polynomial]] = {
    aten.tanh.default: ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}),
    aten.erf.default: ("none", {(1, 0): math.sqrt(0.5)}),
}
_ARITHMETIC = (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar)
_DEPTH = 6


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for (i, j), m in a.items():
        for (k, n), c in b.items():
            result[i + k, j + n] = result.get((i + k, j + n), 0) + m * c
    return result


def _matches(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[term], wanted[term], rel_tol=1e-6) for term in wanted)


def _ancestors(matcher: Matcher, var: Var, depth: int = _DEPTH) -> list[Var]:
    deeper = node.inputs if depth and (node := matcher.maker(var, *_ARITHMETIC)) else []
    return [var, *(found for operand in deeper for found in _ancestors(matcher, operand, depth - 1))]


def _polynomial(matcher: Matcher, operand: Any, atoms: dict[Var, Polynomial], depth: int = _DEPTH) -> Polynomial | None:
    """Reads arithmetic on the `atoms` as a polynomial, so that any order of writing it is recognised."""
    if not isinstance(operand, Var):
        return {(0, 0): operand} if isinstance(operand, int | float) else None
    node = matcher.maker(operand, *_ARITHMETIC)
    if operand in atoms or not node or node.args[2:] not in ((), (1,)) or not depth:
        return atoms.get(operand)
    a, b = (_polynomial(matcher, arg, atoms, depth - 1) for arg in node.args[:2])
    if a is None or b is None:
        return None
    if node.op is aten.add.Tensor:
        return {term: a.get(term, 0) + b.get(term, 0) for term in a | b}
    if node.op is aten.mul.Tensor:
        return _product(a, b)
    number = b.get((0, 0)) if len(b) == 1 else None
    if node.op is aten.div.Tensor:
        return _product(a, {(0, 0): 1 / number}) if number else None
    return _product(a, a if number == 2 else _product(a, a)) if number in (2, 3) else None


def _gelu(matcher: Matcher, last: Node) -> list[Node] | None:
    result = last.results[0]
    for curve in _ancestors(matcher, result):
        if node := matcher.maker(curve, *_ARGUMENTS):
            kind, argument = _ARGUMENTS[node.op]
            for x in _ancestors(matcher, node.args[0]):
                atoms = {x: {(1, 0): 1.0}, curve: {(0, 1): 1.0}}
                inner, outer = _polynomial(matcher, node.args[0], atoms), _polynomial(matcher, result, atoms)
                if x.dtype == result.dtype and _matches(inner, argument) and _matches(outer, _RESULT):
                    return [replace(last, op=aten.gelu.default, args=(x, kind))]
    return None


def recognize_gelu(graph: AtenGraph) -> AtenGraph:
    """0.5 * x * (1 + tanh(c * (x + 0.044715 * x**3)))    ->    gelu(x, approximate="tanh"), and so for erf."""
    return replace_matches(graph, (aten.mul.Tensor, aten.div.Tensor), _gelu)
