"""What a decoder's operations compute, in PyTorch. It runs them where there is no GPU."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from stretto.targets.kernels.blocks.indices import Position, fixed, whole
from stretto.targets.kernels.blocks.schedule import Buffer, Operation
from stretto.targets.kernels.blocks.values import (
    Attention,
    Count,
    Linear,
    Output,
    Product,
    Routed,
    Value,
    Widened,
    walk,
)
from stretto.targets.kernels.blocks.weights import Packed, as_tensor, laid_out
from stretto.targets.kernels.decoding.decoder import Decoder
from stretto.targets.tensorrt import layers, reference
from stretto.targets.tensorrt.layers.graph import Tensor
from stretto.targets.tensorrt.reference import core

_ACTIVATIONS = ("relu", "leaky_relu", "clip", "sigmoid", "tanh", "gelu_erf", "gelu_tanh")


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() else x


def _matrix(linear: Linear) -> torch.Tensor:
    weight = linear.weight
    matrix = reference.evaluate(weight.graph, [], {})[0] if isinstance(weight, Widened) else as_tensor(weight)
    return (matrix if linear.transposed else matrix.mT).reshape(linear.width, linear.depth).float()


class _Tokens:
    """A value has an axis for the sequence, the place and the column, and in attention's scores one for the key."""

    def __init__(self, tensors: Mapping[Tensor, torch.Tensor], sequences: int, places: range, source: int) -> None:
        self._tensors, self._sequences, self._places, self._source = tensors, sequences, places, source
        self.memory: dict[Buffer | Count, torch.Tensor] = {}

    def _scope(self, columns: torch.Tensor, keys: int = 0) -> dict[Any, Any]:
        axes = [torch.arange(self._sequences), torch.tensor(self._places), columns, *[torch.arange(keys)] * bool(keys)]
        return {
            name: x.view(-1, *[1] * (len(axes) - 1 - n)) for n, (name, x) in enumerate(zip("bsct", axes, strict=False))
        }

    @staticmethod
    def _position(at: Position, scope: dict[Any, Any]) -> torch.Tensor:
        terms = (
            (scope["c"] // unit % fixed(extent) if variable == "c" else scope[variable]) * fixed(step)
            for (variable, unit, extent), step in at.terms
        )
        return sum(terms, torch.tensor(fixed(at.offset)))

    def _formula(self, value: Value, operation: Operation, scope: dict[Any, Any]) -> Any:
        if buffer := operation.reads.get(value):
            return self.memory[buffer][..., self._position(whole("c", math.gcd(buffer.width, operation.width)), scope)]
        args = [self._value(arg, operation, scope) for arg in value.args]
        match value.function, value.detail:
            case "number" | "integer", number:
                return _widened(torch.tensor(number, dtype=getattr(torch, value.dtype)))
            case "index", at:
                return self._position(at, scope)
            case "is", (at, number):
                return self._position(at, scope) == number
            case "outside", (tensor, index):
                held = as_tensor(tensor) if isinstance(tensor, layers.Constant) else self._tensors[tensor]
                return _widened(held[tuple(self._position(at, scope) for at in index)])
            case "lookup", (table, at):
                return as_tensor(table)[args[0], self._position(at, scope)].float()
            case "read", (matrix, at):
                held = scope[matrix] if matrix is operation.core else self.memory[operation.reads[matrix]]
                return held[..., self._position(at, scope).flatten()]
            case "count", (count,):
                return self.memory[count]
            case "row_sum" | "row_max", count:
                full = args[0].expand(self._sequences, len(self._places), operation.width).unflatten(2, (-1, count))
                return (full.sum(3) if value.function == "row_sum" else full.amax(3)).repeat_interleave(count, 2)
            case "cast", _:
                return _widened(args[0].to(getattr(torch, value.dtype)))
            case "select", _:
                return torch.where(*args)
            case name, _ if name in _ACTIVATIONS:
                return core.activation(layers.Activation(name, *map(float, args[1:])), {}, args[0])
            case name, _ if len(args) == 1:
                return core.unary(layers.Unary(name), {}, *args)
        return core.binary(layers.Binary(value.function), {}, *args)

    def _value(self, value: Value, operation: Operation, scope: dict[Any, Any]) -> torch.Tensor:
        if value not in scope:
            scope[value] = self._formula(value, operation, scope)
        return scope[value]  # type: ignore[no-any-return]

    def _product(self, product: Product, operation: Operation) -> torch.Tensor:
        x = self.memory[operation.reads[product.operand]]
        result = torch.cat([x @ _matrix(linear).T for linear in product.weights.linears], 2)
        return result + laid_out(Packed(product.weights, "bias"), x.device)

    def _routed(self, routed: Routed, operation: Operation) -> torch.Tensor:
        result = torch.zeros(self._sequences, len(self._places), routed.width)
        if not routed.weight:  # No product here needs the sort.
            return result
        routing, _, x = (self.memory[operation.reads[operand]] for operand in routed.operands)
        choices, shares = routing[..., : 2 * routed.chosen].chunk(2, 2)
        x = x.unflatten(2, (-1, routed.weight.shape[2])).expand(*choices.shape, -1)
        for expert in set(choices.unique().tolist()) & set(range(routed.experts)):
            own, number = choices == expert, int(expert)
            y = x[own] @ as_tensor(routed.weight)[number].float().T
            y += as_tensor(routed.bias)[number] if routed.bias else 0
            result.unflatten(2, (routed.chosen, -1))[own] = routed.gate(y) if routed.gate else y * shares[own, None]
        return result

    def _attention(
        self, attention: Attention, operation: Operation, is_own: bool, scope: dict[Any, Any]
    ) -> torch.Tensor:
        count = self._places.stop if is_own else self._source
        queries = self._value(attention.queries, operation, scope).to(getattr(torch, attention.dtype)).float()
        keys, values = (
            self._tensors[tensor][: self._sequences, :count, self._position(at, scope).flatten()].float()
            for tensor, at in (attention.keys.detail, attention.values.detail)
        )
        queries, keys, values = (x.unflatten(2, (-1, attention.size)) for x in (queries, keys, values))
        scope = self._scope(torch.arange(0, attention.width, attention.size), count)
        raw = next(value for value in walk([attention.scores]) if value.function == "scores")
        scope[raw] = torch.einsum("bshd,bthd->bsht", queries, keys)
        scores = self._value(attention.scores, operation, scope)
        scores = scores.masked_fill(scope["t"] > scope["s"], -math.inf) if is_own else scores
        weights = scores.softmax(3).masked_fill(scores.amax(3, keepdim=True) == -math.inf, 0)
        return torch.einsum("bsht,bthd->bshd", weights, values).flatten(2)

    def run(self, operation: Operation, decoder: Decoder) -> None:
        scope, places = self._scope(torch.arange(operation.width)), slice(self._places.start, self._places.stop)
        if isinstance(made := operation.core, Product):
            scope[made] = self._product(made, operation)
        elif isinstance(made, Routed):
            scope[made] = self._routed(made, operation)
        elif made:
            scope[made] = self._attention(made, operation, made in decoder.own, scope)
        for value, target in operation.results:
            result = self._value(value, operation, scope).expand(self._sequences, len(self._places), operation.width)
            if isinstance(target, Output):
                self._tensors[target.tensor][: self._sequences, places] = result
            elif isinstance(target, Count):
                self.memory[target] = result.sum()
            else:
                self.memory[target] = _widened(result.to(getattr(torch, target.dtype)))


def logits_of(
    decoder: Decoder, tensors: Mapping[Tensor, torch.Tensor], sequences: int, places: range, source: int
) -> torch.Tensor:
    """For the tokens at those places, whose keys and values it writes. Cross-attention has `source` keys."""
    with torch.device("cpu"):
        tokens = _Tokens(tensors, sequences, places, source)
        for operation in decoder.operations:
            tokens.run(operation, decoder)
    return tokens.memory[decoder.logits].to(getattr(torch, decoder.logits.dtype))
