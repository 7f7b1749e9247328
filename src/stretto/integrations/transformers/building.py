"""Makes a model's decoder, and keeps it only if it agrees with the model and the model's own cache."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import Cache

from stretto.compiler.decoder import Unbound, trace_decoder
from stretto.errors import StrettoError
from stretto.integrations.transformers.caches import halves
from stretto.integrations.transformers.calls import ENCODED, Step, Whole, as_arguments, length_limit
from stretto.progress import progress
from stretto.runtime.decoding.launches import Launches
from stretto.runtime.decoding.sequences import Decoding, Sequences
from stretto.runtime.store import Store
from stretto.runtime.table import Site
from stretto.runtime.trial import relative_error
from stretto.targets import kernels
from stretto.targets.kernels.blocks.values import Routed
from stretto.targets.tensorrt import library

STAGES = {1: [(5, 1), (1, 1)], 2: [(11, 1), (1, 1), (3, 3)]}
"""By the batch: how many tokens each call of the trial adds, and for how many it compares the logits."""
STAGES_ON_GPU = {1: [(400, 1), (1, 1)], 2: [(20, 20), (70, 70), (70, 1), (260, 1), (1, 1)]}
"""These follow, so that each pass runs, and programs share the keys of a head."""
PADDING = 3
TOLERANCES = {"float32": 5e-3, "float16": 3e-2, "bfloat16": 0.15}
"""For the relative error of one token's row. They leave room for the model's own rounding, and for TF32."""
SHARE, SEEDS = 0.8, (0, 1)
"""Trained models magnify rounding a hundredfold at the odd token. So only that share of the tokens must agree, and a
trial that fails is made again with other tokens."""
ANOTHER_EXPERT = 0.15
"""For a mixture in a half type, where rounding decides between two experts whose scores are close."""
LONGEST_CHECKED = 1 << 17


@dataclass(frozen=True, eq=False)
class Served:
    decoding: Decoding
    result: type
    """The class of what `forward` returns."""
    cache_name: str
    like: torch.Tensor
    """It has the dtype and the device of the model's own cache."""

    def __str__(self) -> str:
        return f"a decoder of {len(self.decoding.decoder.own)} blocks, up to {self.decoding.limit} tokens"


def _made_up(step: Step, batch: int, length: int, words: int, seed: int = 0) -> Step:
    """Like the step, for whole sequences. In a batch, the last one has padding on its left."""
    device, generator = step.tokens.device, torch.Generator("cpu").manual_seed(seed)
    tokens = torch.randint(words, (batch, length), generator=generator, device="cpu").to(device)
    mask = torch.ones_like(tokens)
    mask[-1, : PADDING * (batch > 1)] = 0
    positions = None if step.positions is None else (mask.cumsum(1) - 1).clamp(min=0)
    return Step(
        tokens, mask, positions, {name: x[[0, *[-1] * (batch - 1)]] for name, x in step.encoded.items()}, None, 1
    )


def trace(model: Any, step: Step, half: torch.dtype | None) -> Unbound:
    """For calls of this step's form."""
    limit = length_limit(model)
    example = _made_up(step, 3, length := min(5, limit), words=1)
    if example.encoded and example.encoded[ENCODED].shape[1] == 1:
        example = replace(example, encoded={name: torch.cat([x, x], 1) for name, x in example.encoded.items()})
    tensors = dict(zip(step.names(model), [example.tokens, *example.inputs(0, length)], strict=True))
    with progress() as announce:
        announce("Tracing the decoder")
        return trace_decoder(Whole(model), tensors, step.shapes(limit), half)


def _check_context(decoding: Decoding, step: Step) -> None:
    """It is computed ahead, so what it holds for a place must not depend on how many follow."""
    first = _made_up(step, 1, 1, words=1)
    lengths = min(4, decoding.limit), min(decoding.limit, LONGEST_CHECKED)
    for short, long in zip(*(decoding.context(first.inputs(0, n), first.extent(n)) for n in lengths), strict=True):
        if not relative_error(long[tuple(map(slice, short.shape))].float(), short.float()) < 1e-3:
            raise StrettoError("how it treats a token depends on the length of the whole sequence")


def _stages(decoding: Decoding, batch: int) -> Iterator[tuple[slice, int]]:
    start = 0
    for count, kept in STAGES[batch] + STAGES_ON_GPU[batch] * (decoding.device.type == "cuda"):
        if start + count <= decoding.limit:
            yield slice(start, start + count), kept
            start += count


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """That which `SHARE` of the tokens stay within. The first two axes are the tokens'."""
    if ours.shape != theirs.shape:
        return math.inf
    known = theirs.isfinite()
    ours, theirs = (x.to(theirs.device).float().where(known, 0).flatten(2) for x in (ours, theirs))
    errors = ((ours - theirs).norm(dim=2) / theirs.norm(dim=2).clamp(min=1e-30)).nan_to_num(1e30)
    return float(errors.quantile(SHARE, interpolation="higher"))


def _compare(what: str, ours: torch.Tensor, theirs: torch.Tensor, decoding: Decoding) -> None:
    most = max(TOLERANCES[tensor.dtype] for tensor in decoding.decoder.cache)
    if most > TOLERANCES["float32"] and any(isinstance(x.core, Routed) for x in decoding.decoder.operations):
        most = ANOTHER_EXPERT
    if not (error := _error(ours, theirs)) <= most:
        raise StrettoError(f"when it was tried, its {what} had an error of {error:.1e}")


def _try(model: Any, step: Step, decoding: Decoding, batch: int, seed: int) -> Served:
    stages = list(_stages(decoding, batch))
    whole = _made_up(step, batch, length := stages[-1][0].stop, decoding.decoder.words, seed)
    for token in decoding.decoder.uncounted:
        whole.tokens.masked_fill_(whole.tokens == token, (token + 1) % decoding.decoder.words)
    sequences, cache = Sequences(decoding, whole.extent(length), partial(whole.inputs, 0)), dict[str, Any]()
    assert whole.mask is not None
    for new, kept in stages:
        own = [
            whole.tokens[:, new],
            whole.mask[:, : new.stop],
            *([] if whole.positions is None else [whole.positions[:, new]]),
        ]
        tensors = dict(zip(step.names(model), [*own, *whole.encoded.values()], strict=True))
        result = model(**as_arguments(model, tensors), **cache, use_cache=True, return_dict=True)
        cache = dict([(name, value) for name, value in result.items() if isinstance(value, Cache)][:1])
        _compare("logits", sequences.advance(own[0], kept), result.logits[:, -kept:], decoding)
    ((name, held),) = cache.items()
    decoder = decoding.decoder
    for part, attentions, first in zip(halves(held), (decoder.own, decoder.crossing), (PADDING, 0), strict=False):
        layers = [layer for layer in part.layers if layer.is_initialized]
        if len(layers) != len(attentions):
            raise StrettoError("its cache does not have one layer for each attention")
        for layer, attention in zip(layers, attentions, strict=True):
            for ours, theirs in zip(sequences.cached(attention), (layer.keys, layer.values), strict=True):
                if ours.shape[1::2] != theirs.shape[1::2]:
                    raise StrettoError("its cache holds something other than the keys and values of its attention")
                count = min(ours.shape[2] - first, theirs.shape[2])
                _compare("cache", ours[:, :, -count:].transpose(1, 2), theirs[:, :, -count:].transpose(1, 2), decoding)
    sequences.close()
    return Served(decoding, type(result), name, halves(held)[0].layers[0].keys.new_empty(0))


def _tried(model: Any, step: Step, decoding: Decoding, batch: int) -> Served:
    for seed in SEEDS[:-1]:
        with suppress(StrettoError):
            return _try(model, step, decoding, batch, seed)
    return _try(model, step, decoding, batch, SEEDS[-1])


def serve(model: Any, step: Step, unbound: Unbound, store: Store | None) -> Served:
    """Raises `StrettoError` if the model has no decoder, or one that is wrong."""
    if len(devices := {x.device for x in model.parameters()}) > 1:
        raise StrettoError("its weights are on several devices")
    (device,) = devices
    if torch.cuda.is_available() and device.type != "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.no_grad(), progress() as announce:
        if device.type == "cuda" and not kernels.is_available():
            raise StrettoError("Stretto's own kernels need Triton, and an Ampere or later GPU")
        decoder, launches = unbound.bind(Whole(model), device), None
        if device.type == "cuda":
            launches = Launches(decoder, Site(library.choose(True), device, store))
            launches.prepare(unbound.graph.digest, step.extent(1).source, announce)
        announce("Trying the decoder")
        _check_context(decoding := Decoding(decoder, device, length_limit(model), launches), step)
        return [_tried(model, step, decoding, batch) for batch in STAGES][-1]
