"""One call of `generate()`, in which a decoder serves each call of `forward` that it can."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from transformers import Cache

from stretto.errors import StrettoError, summarize
from stretto.integrations.transformers import loop
from stretto.integrations.transformers.building import Served
from stretto.integrations.transformers.caches import Loan
from stretto.integrations.transformers.calls import Step

MAX_LOANS = 2
"""Guidance runs a second cache beside the first."""
USUAL_ROOM = 256
"""For new tokens, if it is not known how many there may be."""


def _caches(arguments: Mapping[str, Any]) -> list[Any]:
    return [value for value in arguments.values() if isinstance(value, Cache)]


class Generation:
    def __init__(self, model: Any, find: Callable[[Step], Served]) -> None:
        self._model, self._find = model, find
        self._loans: dict[Loan, Served] = {}
        self.steps, self.reason = 0, ""
        """How many the decoder has run, and why it last left one to the original code."""

    def _end(self, has_ended: Callable[[Loan], bool]) -> None:
        for loan in [loan for loan in self._loans if has_ended(loan)]:
            del self._loans[loan]
            loan.end()

    def end(self) -> None:
        self._end(lambda loan: True)

    def _loan_for(self, step: Step, room: int) -> Loan:
        if torch.is_grad_enabled() or torch.is_autocast_enabled(step.tokens.device.type):
            raise StrettoError("gradients or autocast are on")
        self._end(lambda loan: loan.cache() is None or (loan.cache() is step.cache and not loan.takes(step)))
        if not (loan := next((loan for loan in self._loans if loan.cache() is step.cache), None)):
            self._end(list(self._loans)[: 1 - MAX_LOANS].__contains__)
            served = self._find(step)
            self._loans[loan := Loan(served.decoding, step, served.like, room)] = served
        loan.sequences.reserve(loan.sequences.length + step.tokens.shape[1])
        return loan

    def _lend(self, kwargs: Mapping[str, Any], room: int) -> tuple[Step, Loan] | None:
        """For a call of `forward`. If there can be no loan, its cache is the real one again."""
        try:
            return (step := Step.of(self._model, kwargs)), self._loan_for(step, room)
        except Exception as error:
            self.reason = str(error) if isinstance(error, StrettoError) else summarize(error)
        self._end(lambda loan: any(loan.cache() is cache for cache in _caches(kwargs)))
        return None

    def forward(self, kwargs: dict[str, Any]) -> Any:
        """What the model's own would return, or None if that must run."""
        if not _caches(kwargs) or not (lent := self._lend(kwargs, USUAL_ROOM)):
            return None
        step, loan = lent
        logits = loan.sequences.advance(step.tokens, step.kept).to(step.tokens.device, copy=True)
        self.steps += 1
        return self._loans[loan].result(logits=logits, **{self._loans[loan].cache_name: step.cache})

    def _sample(self, streamer: Any, model: Any, tokens: torch.Tensor, **given: Any) -> Any:
        how = {name: given.pop(name) for name in ("logits_processor", "stopping_criteria", "generation_config")}
        if _caches(given) and (longest := how["stopping_criteria"].max_length):
            first = model.prepare_inputs_for_generation(tokens, is_first_iteration=True, **given)
            lent = self._lend(first, min(longest - tokens.shape[1], 4 * USUAL_ROOM))
            if lent and longest <= self._loans[loan := lent[1]].decoding.limit + 1:
                del self._loans[loan]  # Nothing else sees this cache, so it is never handed back.
                with closing(loan.sequences):
                    result = loop.sample(loan.sequences, tokens, streamer, **how)
                self.steps += result.shape[1] - tokens.shape[1]
                return result
        return model._sample(tokens, streamer=streamer, **how, **given)

    def arguments(self, generate: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those for `generate`, with Stretto's own loop if that can take the call."""
        if len(args) > 1 or _caches(kwargs) or not loop.can_replace(self._model, generate, kwargs):
            return kwargs
        return kwargs | {"custom_generate": partial(self._sample, kwargs.get("streamer"))}
