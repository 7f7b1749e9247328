"""One call that `generate()` makes of `forward`, and the model over whole sequences that stands for all such calls."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from stretto.errors import StrettoError
from stretto.runtime.decoding.room import Extent
from stretto.runtime.decoding.sequences import MAX_SEQUENCES

MAX_LENGTH = 1 << 20
ENCODED = "encoder_outputs"
_USUAL = {"use_cache": True, "return_dict": True, "output_attentions": False, "output_hidden_states": False}


def _prefix(model: Any) -> str:
    return "decoder_" * bool(model.config.is_encoder_decoder)


def length_limit(model: Any) -> int:
    """A model with a table of positions fails past it, and one without may change how it counts them."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return min(next((limit for limit in limits if type(limit) is int and limit > 1), MAX_LENGTH), MAX_LENGTH)


@dataclass(frozen=True, eq=False)
class Step:
    tokens: torch.Tensor
    """The new ones."""
    mask: torch.Tensor | None
    """For all tokens so far."""
    positions: torch.Tensor | None
    """For the new tokens."""
    encoded: dict[str, torch.Tensor]
    """The encoder's result, and perhaps its mask."""
    cache: Any
    kept: int
    """For how many of the last tokens logits are wanted."""

    @classmethod
    def of(cls, model: Any, kwargs: Mapping[str, Any]) -> "Step":
        """Raises `StrettoError` for a call that asks for more than logits, or gives more than tokens."""
        given, prefix = {name: value for name, value in kwargs.items() if value is not None}, _prefix(model)
        tokens, mask, positions = (given.pop(prefix + x, None) for x in ("input_ids", "attention_mask", "position_ids"))
        caches = [given.pop(name) for name, value in list(given.items()) if isinstance(value, Cache)]
        encoded = {ENCODED: given.pop(ENCODED)[0]} if prefix and ENCODED in given else {}
        encoded |= {"attention_mask": given.pop("attention_mask")} if encoded and "attention_mask" in given else {}
        kept = given.pop("logits_to_keep") if type(given.get("logits_to_keep")) is int else 0
        for name in (name for name, value in given.items() if _USUAL.get(name) is not value):
            raise StrettoError(f"it is given `{name}`")
        if len(caches) != 1 or tokens is None or (prefix and not encoded):
            raise StrettoError("it is given no cache")
        matrices = [x for x in (tokens, mask, positions, encoded.get("attention_mask")) if x is not None]
        if not all(isinstance(x, torch.Tensor) and x.ndim == 2 and x.numel() for x in matrices):
            raise StrettoError("its tokens, masks and positions are not all matrices")
        if len(tokens) > MAX_SEQUENCES:
            raise StrettoError(f"it is given more than {MAX_SEQUENCES} sequences")
        return cls(tokens, mask, positions, encoded, caches[0], min(kept or tokens.shape[1], tokens.shape[1]))

    @property
    def form(self) -> str:
        """Equal for the calls that one decoder serves."""
        lengths = len({x.shape[1] for x in self.encoded.values()})
        source = self.encoded.get(ENCODED)
        return repr((self.positions is not None, *self.encoded, lengths, None if source is None else source.dtype))

    def extent(self, length: int) -> Extent:
        return Extent(len(self.tokens), length, *(x.shape[1] for x in self.encoded.values()))

    def inputs(self, start: int, length: int) -> list[torch.Tensor]:
        """The decoder's, as `generate()` will extend them to `length`. The new tokens are at `start`."""
        batch, end = len(self.tokens), start + self.tokens.shape[1]
        inputs = [mask := self.tokens.new_ones(batch, length, dtype=torch.long)]
        if self.mask is not None:
            mask[:, :end] = self.mask
        if self.positions is not None:
            later = self.positions[:, -1:] + torch.arange(1, length - end + 1, device=self.positions.device)
            parts = self.positions.new_zeros(len(later), start), self.positions, later
            inputs.append(torch.cat(parts, 1).long().expand(batch, length))
        return [*inputs, *(x if name == ENCODED else x.long() for name, x in self.encoded.items())]

    def names(self, model: Any) -> list[str]:
        """Those of the tokens and of `inputs`."""
        own = ["input_ids", "attention_mask", *["position_ids"] * (self.positions is not None)]
        return [*(_prefix(model) + name for name in own), *self.encoded]

    def shapes(self, limit: int) -> list[str]:
        """Those of the tokens and of `inputs`. Sizes of 1 are left out, as models take shortcuts there."""
        shapes = [f"batch=2..{MAX_SEQUENCES},length=2..{limit}", *["batch,length"] * (1 + (self.positions is not None))]
        if (source := self.encoded.get(ENCODED)) is not None:
            shapes.append(f"batch,source=2..{MAX_LENGTH}," + ",".join(map(str, source.shape[2:])))
            masks = [x for name, x in self.encoded.items() if name != ENCODED]
            shapes += [
                "batch,source" if x.shape[1] == source.shape[1] else f"batch,frames=2..{MAX_LENGTH}" for x in masks
            ]
        return shapes


def as_arguments(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """A mask is left out for a model that takes none."""
    taken = inspect.signature(model.forward).parameters
    arguments = {name: x for name, x in tensors.items() if name in taken or name != f"{_prefix(model)}attention_mask"}
    return arguments | ({ENCODED: BaseModelOutput(tensors[ENCODED])} if ENCODED in tensors else {})


class Whole(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**as_arguments(self.model, tensors), use_cache=False, return_dict=True).logits  # type: ignore[no-any-return]
