"""Layers that hold graphs: a branch, and two kinds of loop.

A held graph sees nothing but its inputs and the sizes of the engine around it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stretto.graph.sizes import Shape, Size
from stretto.targets.tensorrt.layers import require
from stretto.targets.tensorrt.layers.dtypes import DType
from stretto.targets.tensorrt.layers.graph import Graph, Op, Tensor

_FLAG = (DType.BOOL, ())


def _types(tensors: Sequence[Tensor]) -> list[tuple[DType, Shape]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _like(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(Tensor(*kind) for kind in _types(tensors))


@dataclass(frozen=True)
class If(Op):
    """Runs one of two graphs on the inputs that follow the condition."""

    yes: Graph
    no: Graph

    def infer(self, condition: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        require(_types([condition]) == [_FLAG], "a branch needs a rank-0 bool")
        require(_types(self.yes.inputs) == _types(self.no.inputs) == _types(operands), "a branch's inputs")
        require(_types(self.yes.outputs) == _types(self.no.outputs), "the branches give different types")
        return _like(self.yes.outputs)


@dataclass(frozen=True)
class While(Op):
    """Feeds the body's outputs back as its first inputs for as long as the first of them is true.

    The results are the last values of all but that flag.
    """

    body: Graph

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        carried = self.body.outputs
        require(_types(inputs[:1]) == [_FLAG], "a loop needs a rank-0 bool")
        require(_types(self.body.inputs) == _types(inputs), "a loop's inputs")
        require(_types(carried) == _types(inputs[: len(carried)]), "a loop changes the type of what it carries")
        return _like(carried[1:])


@dataclass(frozen=True)
class Scan(Op):
    """Runs the body on each row of the first input, feeding its outputs back as the next inputs.

    The results are the body's first output for every row, in the rows' order, and then the last
    value of each output. `length`, the number of rows, is at least 1.
    """

    body: Graph
    length: Size
    reverse: bool

    def infer(self, rows: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        carried = self.body.outputs
        require(rows.shape[:1] == (self.length,), f"a scan of {self.length} rows over {rows.shape}")
        require(_types(self.body.inputs) == [(rows.dtype, rows.shape[1:]), *_types(inputs)], "a scan's inputs")
        require(_types(carried) == _types(inputs[: len(carried)]), "a scan changes the type of what it carries")
        return Tensor(carried[0].dtype, (self.length, *carried[0].shape)), *_like(carried)
