"""Runs a block of ops as torch calls, on real tensors or under `torch.export`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from stretto.errors import StrettoError, summarize
from stretto.frontends.translation.blocks import ABSENT, Block, Op, Type
from stretto.frontends.translation.values import Known, as_tensor, is_symbolic, numbers, surely

MAX_UNROLLED = 256
"""A loop whose count is a constant is traced turn by turn up to here, and as a loop from here on."""

Values = dict[int, Any]


class OpError(StrettoError):
    """An op fails on its operands, or gives what the file does not declare."""


class Routine(ABC):
    """A block, with what can be worked out before it runs."""

    def __init__(self, block: Block) -> None:
        self.block, self.free = block, block.free()
        self.steps: list[tuple[Op, list[Routine], set[int], set[int]]] = []
        """Each op, its blocks, its results that are read, and the values that nothing reads after it."""
        live = set(block.results)
        for op in reversed(block.ops):
            reads = set(op.reads())
            self.steps.append((op, list(map(type(self), op.blocks)), live.intersection(op.results), reads - live))
            live |= reads
        self.steps.reverse()

    @abstractmethod
    def apply(
        self, op: Op, operands: list[Any], blocks: list["Routine"], values: Values, device: torch.device
    ) -> Sequence[Any]:
        """An op's results, as its format defines them. `values` is for its blocks to read."""

    def __call__(self, outer: Values, arguments: Sequence[Any], device: torch.device) -> list[Any]:
        values = {ABSENT: None, **{value: outer[value] for value in self.free}}
        values.update(zip(self.block.arguments, arguments, strict=True))
        for op, blocks, needed, spent in self.steps:
            operands = [values[value] for value in op.operands]
            try:
                results = self.apply(op, operands, blocks, values, device)
                for index, value in enumerate(op.results):
                    if value in needed:
                        if index >= len(results):
                            raise NotImplementedError(f"its result {index} is read, but is only for training")
                        _check(results[index], op.types[index], device)
                        values[value] = results[index]
            except OpError:
                raise
            except Exception as error:
                raise OpError(f"{op} fails on ({', '.join(map(_describe, operands))}): {summarize(error)}") from error
            for value in spent:
                del values[value]
        return [values[value] for value in self.block.results]


def _describe(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, Known):
        return str(list(value.items) if value.ndim else value.items[0])
    return str(Type(value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else value)


def _check(value: Any, declared: Any, device: torch.device) -> None:
    if isinstance(declared, list):
        for pair in zip(value, declared, strict=True):
            _check(*pair, device)
    elif declared is not None:
        narrowed = value.dtype.is_floating_point and device.type != "meta" and torch.is_autocast_enabled(device.type)
        if (
            (value.dtype != declared.dtype and not narrowed)
            or value.ndim != len(declared.shape)
            or any(isinstance(a, int) and 0 <= b != a for a, b in zip(value.shape, declared.shape, strict=True))
        ):
            raise ValueError(f"it gives {Type(value.dtype, tuple(value.shape))}, but the file declares {declared}")


def branch(blocks: list[Routine], values: Values, condition: Any, device: torch.device) -> Sequence[Any]:
    if isinstance(condition, Known) or not torch.compiler.is_exporting():
        try:  # A condition on the inputs' sizes gives each branch an engine, and shapes, of its own.
            taken = blocks[0 if numbers(condition)[0] else 1]
        except GuardOnDataDependentSymNode:
            pass
        else:
            return taken(values, (), device)
    traced, restore = lifted({value: values[value] for block in blocks for value in block.free})

    def arm(block: Routine) -> Callable[..., tuple[Tensor, ...]]:
        return lambda *inner: fresh(block(restore(inner), (), device), device)

    results: Sequence[Any] = torch.ops.higher_order.cond(as_flag(condition, device), *map(arm, blocks), traced)
    return results


def loop(body: Routine, values: Values, state: list[Any], device: torch.device) -> Sequence[Any]:
    """`state` is the condition, then the carried values, as the body also yields them."""
    turns = 0
    while not torch.compiler.is_exporting() or _unrolls(state, turns):
        if not numbers(state[0])[0]:
            return state[1:]
        state, turns = body(values, state[1:], device), turns + 1
    read = replace(body.block, arguments=()).free()
    if unread := [index for index, value in enumerate(body.block.arguments, 1) if value not in read]:
        # A variable that the body only assigns may start as a stand-in of another shape.
        after = as_tensor(body(values, state[1:], device), device)
        state = [
            after[i].new_zeros(after[i].shape) if i in unread and not _same_shape(x, after[i]) else x
            for i, x in enumerate(state)
        ]
    traced, restore = lifted({value: values[value] for value in body.free})

    def carried(results: list[Any]) -> tuple[Tensor, ...]:
        return fresh([as_flag(results[0], device), *results[1:]], device)

    def turn(*inner: Any) -> tuple[Tensor, ...]:
        return carried(body(restore(inner[len(state) :]), inner[1 : len(state)], device))

    results = torch.ops.higher_order.while_loop(lambda flag, *_: flag.clone(), turn, carried(state), traced)
    return list(results[1:])


def _unrolls(state: list[Any], turns: int) -> bool:
    """A tensor array grows with each turn, so its loop is unrolled even if that takes an engine for each count."""
    if not isinstance(state[0], Known):
        return False
    return any(isinstance(x, list) for x in state) or (not is_symbolic(state[0].items[0]) and turns < MAX_UNROLLED)


def _same_shape(a: Any, b: Any) -> bool:
    return a.ndim == b.ndim and all(surely(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def as_flag(condition: Any, device: torch.device) -> Any:
    return as_tensor(condition, device).reshape(()).bool()


def fresh(results: Sequence[Any], device: torch.device) -> tuple[Tensor, ...]:
    """PyTorch wants a traced block's results to share no memory, and to agree in strides."""
    if any(isinstance(result, list) for result in results):
        raise NotImplementedError("a tensor array cannot leave a block whose condition is known only at run time")
    return tuple(as_tensor(result, device).clone(memory_format=torch.contiguous_format) for result in results)


def lifted(values: Values) -> tuple[tuple[Any, ...], Callable[[Sequence[Any]], Values]]:
    """The tensors and sizes that a traced block must take as operands, and how to put them back."""

    def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
        if isinstance(value, list):
            return [mapped(item, function) for item in value]
        if isinstance(value, Known):
            return replace(value, items=tuple(mapped(item, function) for item in value.items))
        return function(value) if isinstance(value, Tensor | torch.SymInt) else value

    found: dict[int, Any] = {}
    mapped(list(values.values()), lambda leaf: found.setdefault(id(leaf), leaf))

    def restore(inner: Sequence[Any]) -> Values:
        twins = dict(zip(found, inner, strict=True))
        return {key: mapped(value, lambda leaf: twins[id(leaf)]) for key, value in values.items()}

    return tuple(found.values()), restore
