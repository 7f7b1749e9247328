"""The matcher with which passes recognise a pattern, by walking back from its last node."""

from collections.abc import Callable, Sequence
from typing import Any

from stretto.graph.aten import AtenGraph, Node, Var


def calls(node: Node, *ops: Any) -> bool:
    """Whether the node's op is one of `ops`, where a packet such as `aten.view` stands for all its overloads."""
    return node.op in ops or getattr(node.op, "overloadpacket", None) in ops


class Matcher:
    """Finds what makes a tensor. It never finds a node that is left to PyTorch or that draws random numbers."""

    def __init__(self, graph: AtenGraph) -> None:
        self._makers, self.uses = graph.makers(), graph.uses()

    def maker(self, operand: Any, *ops: Any, alone: bool = False) -> Node | None:
        """The node that makes `operand`, with one of `ops` if any are given. If `alone`, it must have one reader."""
        node = self._makers.get(operand) if isinstance(operand, Var) else None
        if node is None or (ops and not calls(node, *ops)) or (alone and self.uses[operand] > 1):
            return None
        return None if node.random else node

    def back(
        self, var: Var, ops: Sequence[Any], passable: Callable[[Node], bool], alone: bool = False
    ) -> tuple[Var, list[Node]]:
        """Follow first arguments through `passable` nodes of `ops`, to a tensor and the nodes from it to `var`."""
        chain: list[Node] = []
        while (node := self.maker(var, *ops, alone=alone)) and passable(node):
            chain.insert(0, node)
            var = node.args[0]
        return var, chain


def replace_matches(
    graph: AtenGraph, ops: Sequence[Any], replacement: Callable[[Matcher, Node], list[Node] | None]
) -> AtenGraph:
    """Offer each node of `ops` to `replacement`, which gives the nodes to put in its place, or None to keep it."""
    matcher = Matcher(graph)
    return graph.rewritten(
        lambda node, _: (replacement(matcher, node) if calls(node, *ops) and not node.refusal else None) or [node]
    )
