"""Every error and warning that Stretto raises."""

import textwrap


class StrettoError(Exception):
    """Base of all Stretto's errors. The message names the cause and what to do."""


class StrettoWarning(UserWarning):
    """Something works, but probably not as intended."""


class Unsupported(StrettoError):
    """Raised by a converter: TensorRT cannot compute this exactly, so PyTorch will."""


class BuildError(StrettoError):
    """TensorRT would not build a network. `layer` is the index of the layer at fault, if known."""

    def __init__(self, message: str, layer: int | None = None) -> None:
        super().__init__(message)
        self.layer = layer


def summarize(error: BaseException) -> str:
    """The type and first line of somebody else's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {textwrap.shorten(lines[0], 400)}" if lines else type(error).__name__
