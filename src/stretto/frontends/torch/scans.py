"""Restates `scan` and `map` as a loop over a counter, which the rest of the compiler knows."""

from typing import Any

import torch

from stretto.graph.aten import WHILE_LOOP, AtenGraph, Node, Origin, Var

aten = torch.ops.aten


def _like(variables: Any) -> list[Var]:
    return [Var(var.dtype, var.shape) for var in variables]


def as_loop(
    body: AtenGraph, first: list[Var], tables: list[Var], others: list[Var], origin: Origin
) -> tuple[list[Node], list[Var]]:
    """The nodes, and their results: the last states, and then each other output of `body` for every row.

    `body` takes the states, a row of each table, and `others`.
    """

    def call(nodes: list[Node], op: Any, *args: Any, like: Var, **kwargs: Any) -> Var:
        (result,) = _like([like])
        nodes.append(Node.call(op, *args, result=result, origin=origin, **kwargs))
        return result

    length, before, count = tables[0].shape[0], list[Node](), len(first)
    states, rows = body.inputs[:count], body.inputs[count : count + len(tables)]
    made = body.outputs[count:]
    stacks = (Var(var.dtype, (length, *var.shape)) for var in made)
    blanks = [call(before, aten.zeros.default, list(x.shape), dtype=x.dtype, like=x) for x in stacks]
    start = call(before, aten.scalar_tensor.default, 0, dtype=torch.int64, like=Var(torch.int64, ()))
    carried = [start, *first, *blanks]

    (place,), histories, own_tables = _like([start]), _like(blanks), _like(tables)
    inputs = (place, *states, *histories, *own_tables, *body.inputs[count + len(tables) :])
    nodes = [
        Node.call(aten.index.Tensor, table, [place], result=row, origin=origin)
        for table, row in zip(own_tables, rows, strict=True)
    ]
    nodes += body.nodes
    filled = [call(nodes, aten.index_put.default, x, [place], y, like=x) for x, y in zip(histories, made, strict=True)]
    outputs = (call(nodes, aten.add.Tensor, place, 1, like=place), *body.outputs[:count], *filled)
    step = AtenGraph(inputs, tuple(nodes), outputs).pruned()

    tested, nodes = _like(inputs), []
    goes_on = call(nodes, aten.lt.Scalar, tested[0], length, like=Var(torch.bool, ()))
    test, results = AtenGraph(tuple(tested), tuple(nodes), (goes_on,)), _like(carried)
    loop = Node(WHILE_LOOP, (test, step, carried, [*tables, *others]), tuple(results), origin)
    return [*before, loop], results[1:]
