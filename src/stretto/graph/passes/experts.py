"""Finds a mixture of experts, and makes it one op.

    experts, order = choices.flatten().sort()
    ends = histc(experts).cumsum(0)
    rows = grouped_mm(gate(grouped_mm(x[order // k], up, ends)), down, ends)
    (unsorted(rows).view(-1, k, width) * shares[..., None]).sum(1)    ->    experts(x, up, down, choices, shares)

A row is a token with one of its `k` choices. The rows may also stay in the tokens' order, each with a copy of its
expert's weights, as in `bmm(up[choices.flatten()], x.repeat_interleave(k, 0)[..., None])`.
"""

import math
from typing import Any, TypeVar

import torch

from stretto.graph.aten import AtenGraph, Node, Var
from stretto.graph.experts import EXPERTS
from stretto.graph.passes.gates import gate_of
from stretto.graph.passes.gelu import recognize_gelu
from stretto.graph.patterns import Matcher, calls, replace_matches
from stretto.graph.sizes import Shape

aten = torch.ops.aten
_RESHAPES = (
    aten.view.default, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze,
    aten.contiguous, aten.clone, aten.alias, aten.detach,
)  # fmt: skip
_CASTS = (aten.to, aten._to_copy, aten.type_as)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_COUNTING = (torch.int32, torch.int64, torch.float32)
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
"""The second is the first for the dtypes in which that does not trace."""

Found = TypeVar("Found")


class _NoMatch(Exception):
    pass


def _need(found: Found | None) -> Found:
    if not found:
        raise _NoMatch
    return found


class _Mixture:
    """Reads one back from its last sum, and raises `_NoMatch` where the graph has another form."""

    def __init__(self, matcher: Matcher, last: Node) -> None:
        self.matcher, self.last, self.origin = matcher, last, last.origin
        _need(last.op is aten.sum.dim_IntList and last.args[0].rank == 3 and last.results[0].rank == 2)
        self.tokens, self.chosen, self.width = last.args[0].shape
        _need(last.args[1] in ([1], [-2]) and isinstance(self.chosen, int) and isinstance(self.width, int))
        self.rows = self.tokens * self.chosen
        self.sort: Node | None = None
        """What sorts the rows by expert, once the walk has come to where they are sorted."""
        self.choices: Var | None = None
        self.shares: Var | None = None
        self.counts: set[Any] = set()
        """The number of experts, as each part of the graph has it."""
        self.nodes: list[Node] = []

    def bare(self, var: Any, casts: tuple[torch.dtype, ...] = _FLOATS) -> Any:
        """The tensor with the same elements in the same order, before any reshapes and casts between `casts`."""

        def passable(node: Node) -> bool:
            before, after = node.args[0].dtype, node.results[0].dtype
            return before == after or (before in casts and after in casts)

        return self.matcher.back(var, (*_RESHAPES, *_CASTS), passable)[0]

    def maker(self, var: Any, *ops: Any) -> Node | None:
        return self.matcher.maker(self.bare(var), *ops)

    def gathered(self, var: Any) -> tuple[Var, Var]:
        """`var` as `table[index]`, with one index for each row."""
        node = _need(self.maker(var, aten.index.Tensor, aten.index_select.default))
        _need(len(node.args[1]) == 1 if node.op is aten.index.Tensor else node.args[1] == 0)
        index = node.inputs[1]
        _need(index.shape == (self.rows,) and index.dtype in _COUNTING)
        return node.args[0], index

    def is_order(self, var: Any) -> bool:
        return self.sort is not None and self.bare(var) is self.sort.results[1]

    def take_order(self, order: Any) -> None:
        _need(self.sort is None)
        self.sort = _need(self.maker(order, aten.sort.default, aten.sort.stable))
        self.choices = self.sort.args[0]
        _need(self.is_order(order) and not self.sort.named_args["descending"])
        _need(self.sort.args[0].shape == (self.rows,) and not self.sort.args[0].dtype.is_floating_point)

    def take_experts(self, var: Var, count: Any, clamped: bool = False) -> None:
        """`var` must hold each row's expert. If it may be `clamped`, rows that have none do not matter."""
        self.counts.add(count)
        if self.sort is None:
            self.choices = self.choices or var
            _need(self.bare(var) is self.bare(self.choices))
            return
        clamp = self.maker(var, aten.clamp.default)
        if clamped and clamp and clamp.args[1] in (None, 0) and clamp.args[2] == count - 1:
            var = clamp.args[0]
        _need(self.bare(var, _COUNTING) is self.sort.results[0])

    def inverted(self, inverse: Var) -> Any:
        """The permutation that `inverse` undoes."""
        if node := self.maker(inverse, aten.argsort):
            _need(not node.named_args["descending"] and node.args[0].rank == 1)
            return node.args[0]
        _, indices, places, accumulates = _need(self.maker(inverse, aten.index_put.default)).args
        count = _need(self.maker(places, aten.arange.default))
        _need(len(indices) == 1 and not accumulates and count.args[0] == self.rows)
        return indices[0]

    def unmasked(self, var: Var) -> Var:
        """Before the rows that have no expert are set to zero."""
        if not self.sort or not (fill := self.maker(var, aten.masked_fill.Scalar)):
            return var
        test = _need(self.maker(fill.args[1], aten.ge.Scalar))
        _need(fill.args[2] == 0 and fill.args[1].shape == (self.rows, 1))
        _need(fill.args[0].shape == fill.results[0].shape)
        self.take_experts(*test.args)
        return fill.args[0]  # type: ignore[no-any-return]

    def unweighted(self, var: Var) -> Var:
        """Before the rows are put back in order and multiplied by their shares, which may come either way round."""
        steps = aten.mul.Tensor, aten.index.Tensor, aten.index_select.default, aten.index_copy.default
        while node := self.maker(var := self.unmasked(var), *steps):
            shape = node.results[0].shape
            _need(shape[-1:] == (self.width,))
            if node.op is aten.index_copy.default:
                var = node.args[3]
                _need(node.args[1] == 0)
                self.take_order(node.args[2])
            elif node.op is aten.mul.Tensor:
                _need(self.shares is None and len(node.inputs) == 2)
                var, self.shares = node.args if node.args[0].shape == shape else node.args[::-1]
                _need(node.inputs[node.args[0] is var].shape == (*shape[:-1], 1))
                if self.sort:
                    self.shares, order = self.gathered(self.shares)
                    _need(self.is_order(order) and self.shares.shape[0] == self.rows)
            else:
                var, inverse = self.gathered(var)
                self.take_order(self.inverted(inverse))
            _need(var.shape == shape)
        return var

    def product(self, var: Var) -> tuple[Var, Var, Var | None]:
        """Its operand, its weights as [experts, outputs, inputs], and its biases."""
        var, biases = self.unmasked(var), None
        if add := self.maker(var, aten.add.Tensor):
            biases, experts = self.gathered(add.args[1])
            var = add.args[0]
            _need(add.args[2] == 1 and biases.rank == 2)
            _need(var.shape == add.args[1].shape == (self.rows, biases.shape[1]))
            self.take_experts(experts, biases.shape[0], clamped=True)
        node = _need(self.maker(var))
        if self.sort:
            _need(str(node.op) in _GROUPED)
            x, weights, ends, *rest = node.args
            _need(x.rank == 2 and weights.rank == 3 and all(extra is None for extra in rest))
            counts = _need(self.maker(_need(self.maker(ends, aten.cumsum.default)).args[0], aten.histc.default))
            _need(counts.args[1:] == (weights.shape[0], 0, weights.shape[0] - 1))
            self.take_experts(counts.args[0], weights.shape[0])
            self.origin = node.origin
            return x, self.transposed(weights), biases
        _need(node.op is aten.bmm.default)
        as_columns = node.args[1].shape[2] == 1
        copies, x = node.args if as_columns else node.args[::-1]
        weights, experts = self.gathered(copies)
        _need(copies.shape == (self.rows, *weights.shape[1:]) and (as_columns or x.shape[1] == 1))
        self.take_experts(experts, weights.shape[0])
        self.origin = node.origin
        return x, weights if as_columns else self.transposed(weights), biases

    def tokens_of(self, var: Var) -> Var:
        """The matrix from which each row of `var` is its token's."""
        var = self.unmasked(var)
        if self.sort:
            x, index = self.gathered(var)
            token = _need(self.maker(index, aten.floor_divide.default, aten.div.Tensor_mode))
            _need(self.is_order(token.args[0]) and token.args[1] == self.chosen and None not in token.args[2:])
            return x
        repeat = _need(self.maker(var, aten.repeat_interleave.self_int))
        _need(repeat.args[1:3] == (self.chosen, 0))
        return repeat.args[0]  # type: ignore[no-any-return]

    def emit(self, op: Any, *args: Any, like: Var, shape: "Shape | None" = None, **options: Any) -> Var:
        result = Var(options.get("dtype", like.dtype), like.shape if shape is None else shape)
        self.nodes.append(Node.call(op, *args, result=result, origin=self.origin, **options))
        return result

    def transposed(self, weights: Var) -> Var:
        node = self.matcher.maker(weights, aten.transpose.int, aten.mT)
        if node and (calls(node, aten.mT) or {axis % 3 for axis in node.args[1:]} == {1, 2}):
            return node.args[0]  # type: ignore[no-any-return]
        experts, inputs, outputs = weights.shape
        return self.emit(aten.transpose.int, weights, 1, 2, like=weights, shape=(experts, outputs, inputs))

    def shaped(self, var: Var, shape: Shape, dtype: torch.dtype) -> Var:
        var = self.bare(var, casts=())
        if var.shape != shape:
            var = self.emit(aten.reshape.default, var, list(shape), like=var, shape=shape)
        return var if var.dtype == dtype else self.emit(aten._to_copy.default, var, dtype=dtype, like=var)

    def replacement(self, result: Var) -> list[Node]:
        hidden, down, down_bias = self.product(self.unweighted(self.last.args[0]))
        projected, gate = _need(gate_of(self.matcher, self.bare(hidden)))
        rows, up, up_bias = self.product(projected)
        x, choices, shares = self.tokens_of(rows), _need(self.choices), _need(self.shares)
        _need(len(self.counts) == 1 and all(isinstance(size, int) and size for size in (*up.shape, *down.shape)))
        _need(x.shape == (self.tokens, up.shape[2]) and projected.shape == (self.rows, up.shape[1]))
        _need(down.shape[1] == self.width and rows.dtype in _FLOATS and shares.dtype in _FLOATS)
        _need(all(var.dtype == rows.dtype for var in (up, down, up_bias, down_bias) if var))
        if not self.sort and not self.maker(choices, aten.topk):  # An index may count from the end.
            choices = self.emit(aten.remainder.Scalar, choices, up.shape[0], like=choices)
        # An engine with buckets would have to squeeze the padding out of axes that are merged into one.
        whole = self.bare(x).shape
        tokens = whole[:-1] if whole[-1:] == x.shape[-1:] and math.prod(whole[:-1]) == self.tokens else ()
        tokens = tokens or (self.tokens,)
        x = self.shaped(x, (*tokens, up.shape[2]), rows.dtype)
        routing = (self.shaped(var, (*tokens, self.chosen), var.dtype) for var in (choices, shares))
        total = self.emit(
            EXPERTS, x, up, down, up_bias, down_bias, *routing, *gate, like=x, shape=(*tokens, self.width)
        )
        total = self.shaped(total, total.shape, result.dtype)
        return [
            *self.nodes,
            Node.call(aten.reshape.default, total, list(result.shape), result=result, origin=self.origin),
        ]


def _fused(matcher: Matcher, last: Node) -> list[Node] | None:
    """`last` is the sum or a cast of it, which spares the result a trip through float32."""
    try:
        total = _need(matcher.maker(last.args[0], alone=True)) if calls(last, *_CASTS) else last
        return _Mixture(matcher, total).replacement(last.results[0])
    except _NoMatch:
        return None


def find_experts(graph: AtenGraph) -> AtenGraph:
    if not any(str(node.op) in _GROUPED or node.op is aten.repeat_interleave.self_int for node in graph.nodes):
        return graph
    return replace_matches(recognize_gelu(graph), (aten.sum.dim_IntList, *_CASTS), _fused)
