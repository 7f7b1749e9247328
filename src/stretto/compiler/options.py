"""The options of a compile, checked."""

from dataclasses import dataclass

import torch

from stretto.errors import StrettoError

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Options:
    precision: str | None = None
    fallback: bool = True

    def __post_init__(self) -> None:
        if self.precision is not None and (not isinstance(self.precision, str) or self.precision not in HALF_TYPES):
            raise StrettoError(
                f"`precision` is {self.precision!r}. Use None, to keep the model's dtypes, or one of {list(HALF_TYPES)}."
            )
