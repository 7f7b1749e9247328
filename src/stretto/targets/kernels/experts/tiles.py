"""How large a part of a grouped product each block of threads takes."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """At most. Hopper keeps both operands of every stage, and earlier GPUs those of one fewer."""
        return self.stages * (self.rows + self.columns) * self.depth * dtype.itemsize


_WIDE = Tile(128, 256, 64, 8, 4)
_MIN_WIDE_INPUTS = 1024
"""A wide tile has its multiprocessor to itself, so nothing hides its start and end. Only a long sum pays for them."""


def tile_for(rows: int, inputs: int, dtype: torch.dtype, shared_bytes: int) -> Tile:
    """`rows` is how many an expert has on average. Each expert's last tile is half empty, so few rows get low tiles."""
    if dtype == torch.float32:
        return Tile(16 if rows <= 16 else 64, 64, 32, 4, 3)
    if rows <= 8:  # Reading the weights is all the work, and narrow tiles spread that over the GPU.
        return Tile(16, 64, 128, 4, 4)
    if rows <= 24:
        return Tile(32, 128, 64, 4, 4)
    if rows <= 192:
        return Tile(64, 128, 64, 4, 3)
    if inputs >= _MIN_WIDE_INPUTS and _WIDE.shared_bytes(dtype) <= shared_bytes:
        return _WIDE
    return Tile(128, 128, 64, 8, 3)
