"""Turns a program as Paddle saved it into pure ops, with what the weights decide already decided.

if(cast(weight)) {a} else {b}    ->    a
y = relu_(x); exp(x)             ->    y = relu(x); exp(y)
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from stretto.errors import StrettoError
from stretto.frontends.paddle.interpreter import CONTROL_FLOW, PaddleRoutine
from stretto.frontends.paddle.program import Program
from stretto.frontends.paddle.registry import TRANSLATIONS, registered_name
from stretto.frontends.translation.blocks import ABSENT, Block, Op, Type
from stretto.frontends.translation.interpreter import Values
from stretto.frontends.translation.values import Known, is_small, numbers

_CPU = torch.device("cpu")
_RANDOM = ("pd_op.uniform", "pd_op.gaussian", "pd_op.dropout")
_WRITTEN = {
    "pd_op.assign_out_": 1,
    "pd_op.batch_norm_": None,
    "pd_op.sync_batch_norm_": None,
    "pd_op.share_data_": None,
}
"""The operand that an in-place op overwrites with its result, where that is not the first."""


def simplify(program: Program, weights: dict[str, torch.Tensor]) -> tuple[Block, Values]:
    """The body, and the constants that it reads besides weights."""
    folder = _Folder({value: weights[name] for value, name in program.parameters.items()})
    body = _pruned(folder.block(program.body))
    _check_support(body)
    read = set(body.free())
    for value, op in folder.overwritten.items():
        if value in read and value in program.parameters:
            raise StrettoError(
                f"{op} overwrites the weight '{program.parameters[value]}', so the model keeps state between calls. "
                "Make that state an input and an output, and save the model again."
            )
    return body, {value: known for value, known in folder.known.items() if value in read}


class _Folder:
    def __init__(self, weights: Values) -> None:
        self.weights = weights
        self.known: Values = {}
        self.makers: dict[int, Op] = {}
        """For each value that depends on no input, its op."""
        self.renamed: dict[int, int] = {}
        self.overwritten: dict[int, Op] = {}
        self.misdeclared: set[int] = set()
        """Values whose declared sizes cannot be trusted."""
        self.stacked: dict[int, int] = {}
        """For a vector, the list of scalars that it was made from."""
        self.new_ids = itertools.count(2**64)

    def current(self, value: int) -> int:
        while value in self.renamed:
            value = self.renamed[value]
        return value

    def block(self, block: Block) -> Block:
        ops = tuple(self.ops(block))
        return Block(block.arguments, ops, tuple(map(self.current, block.results)))

    def ops(self, block: Block) -> Iterator[Op]:
        for saved in block.ops:
            op = _corrected(replace(saved, operands=self.operands(saved)))
            if op.name == "pd_op.if" and self.is_constant(op.operands[0]):
                taken = op.blocks[0 if any(numbers(self.evaluate(op.operands[0]))) else 1]
                yield from self.ops(taken)
                self.renamed.update(zip(op.results, map(self.current, taken.results), strict=True))
                continue
            if _misdeclares(op) or self.misdeclared.intersection(op.reads()):
                op = replace(op, types=tuple(map(_without_sizes, op.types)))
                self.misdeclared.update(op.results, *(block.arguments for block in op.blocks))
            if op.blocks:
                op = self.nested(op)
            elif op.name not in _RANDOM and registered_name(op.name) and all(map(self.is_constant, op.operands)):
                self.makers.update(dict.fromkeys(op.results, op))
            if (target := _target(op)) != ABSENT:
                self.renamed[target], self.overwritten[target] = op.results[0], op
            if not self.folds(op):
                yield op

    def operands(self, op: Op) -> tuple[int, ...]:
        """Bounds are taken from before they were stacked, where those that are constant are still known."""
        translation = TRANSLATIONS.get(registered_name(op.name) or "")
        operands = list(map(self.current, op.operands))
        if op.name == "pd_op.stack" and operands and [len(t.shape) for t in op.types if isinstance(t, Type)] == [1]:
            self.stacked[op.results[0]] = operands[0]
        lists = translation.lists if translation else ()
        return tuple(self.stacked.get(value, value) if i in lists else value for i, value in enumerate(operands))

    def nested(self, op: Op) -> Op:
        """Whatever the blocks overwrite outside themselves becomes one more result, and is carried by a loop."""
        targets = (v for block in op.blocks for v in set(map(_target, block.walk())).intersection(block.free()))
        written = sorted(set(map(self.current, targets)))
        carried = written if op.name == "pd_op.while" else []
        blocks, outside = [], self.renamed
        for saved in op.blocks:
            arguments = {value: next(self.new_ids) for value in carried}
            self.renamed = outside | arguments
            blocks.append(
                self.block(Block((*saved.arguments, *arguments.values()), saved.ops, (*saved.results, *written)))
            )
        results = {value: next(self.new_ids) for value in written}
        self.renamed = outside | results
        self.overwritten |= dict.fromkeys(written, op)
        types = (*op.types, *[None] * len(written))
        operands, made = (*op.operands, *carried), (*op.results, *results.values())
        return replace(op, operands=operands, results=made, types=types, blocks=tuple(blocks))

    def is_constant(self, value: int) -> bool:
        return value == ABSENT or value in self.weights or value in self.makers

    def folds(self, op: Op) -> bool:
        """Work out a small constant now, since it may be a size, an axis or a bound."""
        if len(op.results) != 1 or op.results[0] not in self.makers:
            return False
        declared = op.types[0]
        if not isinstance(declared, Type) or not is_small(declared.shape):
            return False
        # Floats that come from weights are left to be computed, so that new weights can be loaded.
        if declared.dtype.is_floating_point and not all(value in self.known for value in op.operands):
            return False
        result = self.evaluate(op.results[0])
        self.known[op.results[0]] = Known(result.dtype, tuple(numbers(result)), result.ndim)
        return True

    def evaluate(self, value: int) -> Any:
        needed, pending = set(), [value]
        while pending:
            if (source := pending.pop()) in self.makers and source not in self.known and source not in needed:
                needed.add(source)
                pending += self.makers[source].operands
        in_order = [value] if needed == {value} else [source for source in self.makers if source in needed]
        ops = {id(self.makers[v]): self.makers[v] for v in in_order}
        routine = PaddleRoutine(Block((), tuple(ops.values()), (value,)))
        return routine({v: self.known.get(v, self.weights.get(v)) for v in routine.free}, (), _CPU)[0]


def _target(op: Op) -> int:
    """The value that an op overwrites with its result, if any."""
    index = _WRITTEN.get(op.name, 0 if op.name.endswith("_") else None)
    return op.operands[index] if index is not None and op.results and index < len(op.operands) else ABSENT


def _corrected(op: Op) -> Op:
    """The op, where it and its declared type disagree in the files that Paddle writes."""
    if op.name in ("pd_op.affine_grid", "pd_op.equal_all"):  # The one can have the wrong rank, the other dtype.
        return replace(op, types=(None,) * len(op.types))
    declared = op.types[0] if op.name == "pd_op.full" and op.types else None
    if isinstance(declared, Type) and declared.shape and op.attributes.get("shape") == []:
        # It stands in for a variable that a branch or a loop has yet to assign.
        return replace(op, attributes=op.attributes | {"shape": [abs(size) for size in declared.shape]})
    return op


def _misdeclares(op: Op) -> bool:
    """Whether Paddle may have done arithmetic on the -1 of a dynamic size, as it does for these ops."""
    if op.name == "pd_op.cumsum":
        return bool(op.attributes.get("flatten"))
    windows = "padding_algorithm" in op.attributes
    return windows and any(isinstance(declared, Type) and 0 in declared.shape for declared in op.types)


def _without_sizes(declared: Any) -> Any:
    if isinstance(declared, list):
        return list(map(_without_sizes, declared))
    return declared and Type(declared.dtype, (-1,) * len(declared.shape))


def _pruned(block: Block) -> Block:
    live, kept = set(block.results), []
    for op in reversed(block.ops):
        if live.intersection(op.results):
            kept.append(_narrowed(op, live) if op.name in CONTROL_FLOW else op)
            live.update(kept[-1].reads())
    return replace(block, ops=tuple(reversed(kept)))


def _narrowed(op: Op, live: set[int]) -> Op:
    """An `if` or `while` without the results that nothing reads. Paddle makes one of every local variable."""
    wanted, extra = [value in live for value in op.results], [True] * (op.name == "pd_op.while")
    while True:
        blocks = [_pruned(Block((), b.ops, tuple(itertools.compress(b.results, extra + wanted)))) for b in op.blocks]
        read = blocks[0].free()
        carried = [a or b in read for a, b in zip(wanted, op.blocks[0].arguments, strict=True)] if extra else wanted
        if carried == wanted:
            break
        wanted = carried

    def some(items: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(itertools.compress(items, wanted))

    blocks = [replace(block, arguments=some(saved.arguments)) for block, saved in zip(blocks, op.blocks, strict=True)]
    operands = op.operands[:1] + some(op.operands[1:])
    return replace(op, operands=operands, results=some(op.results), types=some(op.types), blocks=tuple(blocks))


def _check_support(body: Block) -> None:
    layers: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for op in body.walk():
        if op.name not in CONTROL_FLOW and not registered_name(op.name):
            layers[op.name][op.layer] = None
    if layers:
        lines = "".join(f"\n  {name}, in {', '.join(places)}" for name, places in layers.items())
        raise StrettoError(
            f"The model uses Paddle ops that Stretto does not translate:{lines}\n"
            "Write those layers with other ops, or save the model without them and run them outside it."
        )
