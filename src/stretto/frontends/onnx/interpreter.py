"""Runs a block of ONNX ops."""

from collections.abc import Sequence
from typing import Any

import torch

from stretto.frontends.onnx.loops import TRUE, Loop, row_at, turns
from stretto.frontends.onnx.registry import RANDOM, TRANSLATIONS, translate
from stretto.frontends.onnx.support import function_body
from stretto.frontends.translation.blocks import Op
from stretto.frontends.translation.interpreter import MAX_UNROLLED, Routine, Values, branch
from stretto.frontends.translation.values import Value, as_tensor


class OnnxRoutine(Routine):
    def apply(
        self, op: Op, operands: list[Any], blocks: list[Routine], values: Values, device: torch.device
    ) -> Sequence[Any]:
        if op.name in TRANSLATIONS:
            return translate(op, operands, device)
        if op.name == "If":
            return branch(blocks, values, operands[0], device)
        if op.name == "Loop":
            return _loop(blocks[0], values, operands, device)
        if op.name == "Scan":
            scan = _scan if op.attributes["opset"] > 8 else _scan_batch
            return scan(blocks[0], values, as_tensor(operands, device), op.attributes, device)
        body, constants = function_body(op, operands)
        on_device = {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in constants.items()}
        return OnnxRoutine(body)(values | on_device, (), device)


def _loop(body: Routine, values: Values, operands: list[Any], device: torch.device) -> list[Any]:
    limit, go, *state = operands + [None] * (2 - len(operands))

    def step(reads: Values, turn: Value, state: list[Any]) -> list[Any]:
        again, *made = body(reads, [turn, TRUE, *state], device)
        return [TRUE if go is None else again, *made]

    random = any(op.name in RANDOM for op in body.block.walk())
    loop = Loop(step, {value: values[value] for value in body.free}, device, MAX_UNROLLED, random)
    return loop.run(limit, TRUE if go is None else go, state)


_TABLES = -1
"""Among what a step reads, the tensors that are scanned."""


def _scan(body: Routine, values: Values, operands: list[Any], options: dict[str, Any], device: Any) -> list[Any]:
    count = len(operands) - options["num_scan_inputs"]

    def ways(side: str, tensors: list[Any]) -> Any:
        axes, backwards = (options.get(f"scan_{side}_{key}") or [0] * len(tensors) for key in ("axes", "directions"))
        return zip(tensors, axes, backwards, strict=True)

    def step(reads: Values, turn: Value, state: list[Any]) -> list[Any]:
        return [TRUE, *body(reads, [*state, *(row_at(table, turn) for table in reads[_TABLES])], device)]

    tables = [(x.flip(axis) if back else x).movedim(axis, 0) for x, axis, back in ways("input", operands[count:])]
    reads = {_TABLES: tables, **{value: values[value] for value in body.free}}
    results = Loop(step, reads, device).run(turns(tables[0].shape[0]), TRUE, operands[:count])
    stacks = [(x.flip(0) if back else x).movedim(0, axis) for x, axis, back in ways("output", results[count:])]
    return [*results[:count], *stacks]


def _scan_batch(body: Routine, values: Values, operands: list[Any], options: dict[str, Any], device: Any) -> list[Any]:
    """Opset 8 scans each item of a batch."""
    lengths, *batches = operands
    if lengths is not None:
        raise NotImplementedError("`sequence_lens` is not read; export the model for opset 9 or later")
    options = options | {"scan_input_directions": options.get("directions")}
    items = [_scan(body, values, list(item), options, device) for item in zip(*batches, strict=True)]
    return [torch.stack(as_tensor(list(parts), device)) for parts in zip(*items, strict=True)]
