"""Lends one of transformers' caches to a decoder, which then holds the keys and values, and hands it back."""

import weakref
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from stretto.errors import StrettoError
from stretto.integrations.transformers.calls import Step
from stretto.runtime.decoding.sequences import Decoding, Sequences

_FACTS = ("is_compileable", "is_sliding", "is_croppable")
_PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def halves(cache: Any) -> list[Any]:
    """That of self-attention, and that of cross-attention if there is one."""
    return (
        [cache.self_attention_cache, cache.cross_attention_cache] if isinstance(cache, EncoderDecoderCache) else [cache]
    )


class _LentLayer:
    """It stands in for a layer. Any use of it that a beam search does not need gets the real cache back first."""

    def __init__(self, loan: "Loan", real: Any, is_own: bool, is_first: bool) -> None:
        self._loan, self.real, self._is_own, self._is_first = loan, real, is_own, is_first

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, by which a cache tells its layers of attention from others."""
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        if name not in _FACTS:
            self._loan.end()
        return getattr(self.real, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._loan.end()
        return self.real.__reduce_ex__(protocol)

    def get_seq_length(self) -> Any:
        return (
            self._loan.sequences.length if self._is_own and self._loan.is_open else self.__getattr__("get_seq_length")()
        )

    def reorder_cache(self, order: torch.Tensor) -> None:
        self.real.reorder_cache(order)
        if self._is_own and self._is_first and self._loan.is_open:
            self._loan.sequences.reorder(order)


def _check_cache(decoding: Decoding, cache: Any) -> None:
    own, *crossing = parts = halves(cache)
    layers = [layer for part in parts for layer in part.layers]
    is_plain = all(type(x) in _PLAIN_LAYERS and not getattr(x, "record_past", False) for x in layers)
    if not is_plain or any(type(part) is not DynamicCache or part.offloading for part in parts):
        raise StrettoError("its cache is not a plain `DynamicCache`")
    counts = [len(decoding.decoder.own), len(decoding.decoder.crossing)]
    if len(crossing) != bool(counts[1]) or any(0 < len(x.layers) < n for x, n in zip(parts, counts, strict=False)):
        raise StrettoError("its cache is not of the model's own layout")
    if any(part.get_seq_length() for part in crossing):
        raise StrettoError("its cache already holds the encoder's keys")
    for layer, window in zip(own.layers, decoding.decoder.own.values(), strict=False):
        if layer.is_sliding and (window or decoding.limit) > layer.sliding_window:
            raise StrettoError("its cache drops keys that its attention would see")


def _is_miscounted(decoding: Decoding, step: Step) -> bool:
    return any((step.tokens[:, :-1] == token).any() for token in decoding.decoder.uncounted)


def _check_sizes(decoding: Decoding, step: Step, start: int) -> None:
    """The original code then gives its own error, or has its own way."""
    batch, count = step.tokens.shape
    if start + count > decoding.limit:
        raise StrettoError(f"a sequence is longer than the model's {decoding.limit} positions")
    fits = step.mask is None or step.mask.shape == (batch, start + count)
    fits &= step.positions is None or step.positions.shape in ((1, count), (batch, count))
    # Whisper ignores its encoder's mask, and does not cut it when some of a batch has finished.
    read = compress(reversed(step.encoded.values()), reversed(decoding.decoder.reads))
    if not fits or any(len(x) != batch for x in read):
        raise StrettoError("its tokens, masks and positions do not have matching sizes")
    if step.tokens.is_floating_point() or ((step.tokens < 0) | (step.tokens >= decoding.decoder.words)).any():
        raise StrettoError("a token is not in the vocabulary")
    if _is_miscounted(decoding, step):
        raise StrettoError("its prompt holds padding, which it skips as it counts positions")


class Loan:
    def __init__(self, decoding: Decoding, step: Step, like: torch.Tensor, room: int) -> None:
        """For the step that is about to run, and `room` more tokens. The cache's tensors are `like` that one."""
        _check_cache(decoding, step.cache)
        _check_sizes(decoding, step, start := int(step.cache.get_seq_length()))
        self._decoding, self._like, self._start, self._first = decoding, like, start, replace(step, cache=None)
        self.cache = weakref.ref(step.cache)
        extent = step.extent(start + step.tokens.shape[1] + room)
        self.sequences = Sequences(decoding, extent, partial(self._first.inputs, start))
        self.sequences.length, self.is_open = start, True
        parts, decoder = halves(step.cache), decoding.decoder
        for layer, attention in zip(parts[0].layers if start else (), decoder.own, strict=False):
            for ours, theirs in zip(self.sequences.cached(attention), (layer.keys, layer.values), strict=True):
                ours.zero_()[:, :, start - theirs.shape[2] :] = theirs  # A sliding layer holds only the last.
        self._parts = [(weakref.ref(part), x) for part, x in zip(parts, (decoder.own, decoder.crossing), strict=False)]
        for part, attentions in zip(parts, (decoder.own, decoder.crossing), strict=False):
            real = part.layers[: len(attentions)] or [DynamicLayer() for _ in attentions]
            part.layers[: len(real)] = [_LentLayer(self, x, part is parts[0], not n) for n, x in enumerate(real)]

    def takes(self, step: Step) -> bool:
        """Whether the step goes on as was foreseen when the context was computed."""
        first, start = self._first, self.sequences.length
        end = start + step.tokens.shape[1]
        is_same = step.form == first.form and all(x is first.encoded[name] for name, x in step.encoded.items())
        if not (self.is_open and is_same) or len(step.tokens) != len(first.tokens) or end > self._decoding.limit:
            return False
        if _is_miscounted(self._decoding, step):
            return False
        mask, *others = first.inputs(self._start, end)
        if step.positions is not None and not torch.equal(others[0][:, start:], step.positions.expand(len(mask), -1)):
            return False
        return first.mask is None if step.mask is None else torch.equal(mask, step.mask.long())

    def end(self) -> None:
        """Gives the cache, if anything still holds it, all that the model itself would have put there."""
        if not self.is_open:
            return
        self.is_open = False
        for (held, attentions), start in zip(self._parts, (self._start, 0), strict=False):
            layers = [] if (part := held()) is None else part.layers
            for number, attention in enumerate(attentions if layers else ()):
                layers[number] = layers[number].real
                if self.sequences.length > self._start:
                    layers[number].update(*(x[:, :, start:].to(self._like) for x in self.sequences.cached(attention)))
        if isinstance(cache := self.cache(), EncoderDecoderCache) and self.sequences.length > self._start:
            cache.is_updated |= dict.fromkeys(range(len(self._decoding.decoder.crossing)), True)
        self.sequences.close()
