"""Gives `nn.TransformerEncoder` the results of its fast path, which tracing never takes.

Given a padding mask in eval mode, that path drops the padded rows and puts zeros in their place before the last norm.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def padded_rows_zeroed() -> Iterator[None]:
    """Within this thread, and for as long as the fast path itself is out of reach."""
    original, thread, enabled = (
        nn.TransformerEncoder.forward,
        threading.get_ident(),
        torch.backends.mha.get_fastpath_enabled(),
    )

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, *rest: Any, **more: Any
    ) -> Any:
        padding = src_key_padding_mask
        nests = enabled and getattr(self, "use_nested_tensor", False) and not self.layers[0].training
        nests = nests and padding is not None and mask is None and src.ndim == 3 and not torch.is_autocast_enabled()
        if not nests or threading.get_ident() != thread:
            return original(self, src, mask, padding, *rest, **more)
        dropped = torch.arange(src.shape[1], device=src.device) >= (padding == 0).sum(1, keepdim=True)
        if getattr(self, "mask_check", True):  # Then a hole in any sequence turns the fast path off.
            dropped = dropped & (dropped == (padding != 0)).all()
        else:
            padding = dropped
        with self.layers[-1].register_forward_hook(lambda layer, args, rows: rows.masked_fill(dropped[..., None], 0)):
            return original(self, src, mask, padding, *rest, **more)

    nn.TransformerEncoder.forward = forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.TransformerEncoder.forward = original  # type: ignore[method-assign]
