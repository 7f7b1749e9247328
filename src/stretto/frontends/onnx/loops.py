"""Repeats a step that carries some values and stacks others, as `Loop`, `Scan` and the recurrent ops do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stretto.frontends.onnx.known import counts, is_constant
from stretto.frontends.translation.interpreter import Values, as_flag, fresh, lifted
from stretto.frontends.translation.values import Known, Value, as_tensor, numbers, surely

TRUE = Known(torch.bool, (True,), 0)
MAX_UNROLLED_ROWS = 8
"""For a step that cannot change its shapes, so that unrolling gains little."""
MAX_RESERVED = 1 << 16
"""With no limit or a larger one, the turns are counted before room is made for what they stack."""

Step = Callable[[Values, Value, list[Any]], Sequence[Any]]
"""From what it reads, the turn and the state, to whether to go on, the new state and the rows to stack."""


def row_at(x: Tensor, turn: Value) -> Tensor:
    return x[turn.items[0]] if isinstance(turn, Known) else x.index_select(0, turn.reshape(1)).squeeze(0)


def turns(count: Any) -> Known:
    return Known(torch.int64, (count,), 0)


@dataclass(frozen=True)
class Loop:
    step: Step
    reads: Values
    device: torch.device
    max_unrolled: int = MAX_UNROLLED_ROWS
    random: bool = False

    def run(self, limit: Value | None, go: Value, state: list[Any]) -> list[Any]:
        """The last state, and then the stacks."""
        return self._unrolled(limit, go, state) or self._traced(limit, go, state)

    def _unrolled(self, limit: Value | None, go: Value, state: list[Any]) -> list[Any] | None:
        # A sequence grows with each turn, so its loop is unrolled even if that takes an engine for each count.
        tracing, grows = torch.compiler.is_exporting(), any(isinstance(x, list) for x in state)
        settled: Callable[[Any], bool] = (lambda x: not isinstance(x, Tensor)) if grows else is_constant
        if tracing and not settled(limit):
            return None
        most = None if limit is None else numbers(limit)[0]
        rows: list[Sequence[Any]] = []
        while most is None or len(rows) < most:
            if tracing and not settled(go):
                return None
            if not numbers(go)[0]:
                break
            if tracing and not grows and max(len(rows) + 1, most or 0) > self.max_unrolled:
                return None
            go, *made = self.step(self.reads, turns(len(rows)), state)
            state = made[: len(state)]
            rows.append(as_tensor(made[len(state) :], self.device))
        if not rows:
            return [*state, *self._blank_stacks(0, state)[1]]
        return [*state, *map(torch.stack, zip(*rows, strict=True))]

    def _blank_stacks(self, length: Any, state: list[Any]) -> tuple[Any, list[Tensor]]:
        """One turn, of which only the condition and the shapes of the rows are kept."""
        turn = torch.zeros((), dtype=torch.int64, device=self.device)
        go, *made = self.step(self.reads, turn, as_tensor(state, self.device))
        rows = made[len(state) :]
        return go, [torch.zeros(length, *row.shape, dtype=row.dtype, device=self.device) for row in rows]

    def _traced(self, limit: Value | None, go: Value, state: list[Any]) -> list[Any]:
        again, stacks = self._blank_stacks(0, state)
        if not stacks:
            return self._while(limit, go, state, [])[1:]
        if not isinstance(limit, Known) or surely(limit.items[0] > MAX_RESERVED):
            if self.random:
                raise NotImplementedError("it stacks random numbers, and has no constant limit on its turns")
            limit, go = turns(*counts(self._while(limit, go, state, [])[0])), TRUE
            again = TRUE
        length = limit.items[0] if surely(limit.items[0] >= 0) else torch.sym_max(limit.items[0], 0)
        taken, *results = self._while(limit, go, state, [x.new_zeros(length, *x.shape[1:]) for x in stacks])
        if all(isinstance(x, Known) and is_constant(x) and x.items[0] for x in (go, again)):
            return results
        (count,) = counts(taken)
        torch._check(count <= length)
        return [*results[: len(state)], *(x.narrow(0, 0, count) for x in results[len(state) :])]

    def _while(self, limit: Value | None, go: Value, state: list[Any], stacks: list[Tensor]) -> list[Any]:
        """The number of turns, the last state, and the stacks."""
        device, count = self.device, len(state)
        operands, restore = lifted(self.reads)
        most = torch.iinfo(torch.int64).max
        last = as_tensor(turns(most) if limit is None else limit, device).reshape(()).clone()

        def turn(flag: Tensor, index: Tensor, *inner: Any) -> tuple[Tensor, ...]:
            before, (_, *outside) = inner[count : count + len(stacks)], inner[count + len(stacks) :]
            again, *made = as_tensor(list(self.step(restore(outside), index, list(inner[:count]))), device)
            rows = made[count:] if stacks else []  # They are dropped while the turns are counted.
            after = [x.index_put((index.reshape(1),), row[None]) for x, row in zip(before, rows, strict=True)]
            return fresh([as_flag(again, device), index + 1, *made[:count], *after], device)

        def goes_on(flag: Tensor, index: Tensor, *inner: Any) -> Tensor:
            return flag & (index < inner[count + len(stacks)])  # type: ignore[no-any-return]

        first = fresh([as_flag(go, device), turns(0), *state, *stacks], device)
        return list(torch.ops.higher_order.while_loop(goes_on, turn, first, (last, *operands))[1:])
