"""Keeps one model's calls in order on the GPU, since they share buffers and scratch memory."""

from collections import OrderedDict
from typing import Generic, TypeVar

import torch

from stretto import compat

Item = TypeVar("Item")
MAX_COUNTED = 4096


class Lane:
    """Use it under the model's lock."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        self.stream = torch.cuda.current_stream(device)
        self._handle = self.stream.cuda_stream
        self.pinned: list[object] = []
        """What a CUDA graph that is not an engine's own has recorded, and so must stay as it is."""

    def join(self) -> int:
        """Make the caller's stream wait for the last call's, and return its handle."""
        handle = compat.raw_stream(self.index)
        if handle != self._handle:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(self.stream)
            self.stream, self._handle = current, handle
        return handle

    def drain(self) -> None:
        """Wait for the work in flight, before something that it uses is freed."""
        self.stream.synchronize()


class Recurring(Generic[Item]):
    """A bounded cache of things that are worth making only for keys that come back."""

    def __init__(self, lane: Lane, limit: int, patience: int) -> None:
        self.items: OrderedDict[object, Item] = OrderedDict()
        self._lane, self._limit, self._patience = lane, limit, patience
        self._misses: dict[object, int] = {}

    def get(self, key: object) -> Item | None:
        item = self.items.get(key)
        if item is not None:
            self.items.move_to_end(key)
        return item

    def admits(self, key: object) -> bool:
        """Count a miss. If that was one too many, make room for the key's item."""
        if len(self._misses) >= MAX_COUNTED:
            self._misses.clear()
        misses = self._misses[key] = self._misses.get(key, 0) + 1
        if misses <= self._patience:
            return False
        del self._misses[key]
        if len(self.items) >= self._limit:
            self._lane.drain()
            self.items.popitem(last=False)
            # More keys are in use than fit: wait longer each time, or capturing never ends.
            self._patience = 2 * self._patience + 1
        return True

    def clear(self) -> None:
        self._lane.drain()
        self.items.clear()
