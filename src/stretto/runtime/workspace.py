"""A workspace is the scratch memory and the CUDA graphs of one model, for one stream at a time."""

import threading
from collections import OrderedDict
from functools import cached_property
from typing import Any

import torch

from stretto import compat
from stretto.runtime.cuda_graph import own_stream

MAX_GRAPHS = 24
"""How many CUDA graphs are kept for shapes and addresses that come back. Each bucket's own is kept besides."""
MAX_COUNTED = 4096
_NAN = 0x7FFF
"""Repeated, these bits are NaN in each float type, and far out of range as an index."""


class GraphCache:
    """What has been recorded in CUDA graphs. Recording takes milliseconds, so only a key that comes back earns one."""

    def __init__(self) -> None:
        self._items: OrderedDict[object, Any] = OrderedDict()
        self._misses: dict[int, tuple[int, int]] = {}
        """By hash. Keeping the keys would bring on Python's full collections, which stop a call for 0.1 s."""
        self._clock = self._evictions = 0

    def get(self, key: object) -> Any:
        item = self._items.get(key)
        if item is not None:
            self._items.move_to_end(key)
        return item

    def admits(self, key: object, patience: int, within: int = MAX_COUNTED) -> bool:
        """Count a miss, and say whether it is one more than `patience`, each `within` so many misses of the last."""
        if len(self._misses) >= MAX_COUNTED:
            self._misses.clear()
        self._clock += 1
        count, last = self._misses.pop(hashed := hash(key), (0, 0))
        count = count + 1 if self._clock - last <= within else 1
        # When more keys are in use than fit, wait longer each time, or recording never ends.
        if count >= (patience + 1) << self._evictions:
            return True
        self._misses[hashed] = count, self._clock
        return False

    def put(self, key: object, item: Any) -> None:
        """This may free another item, so the GPU must be done with them all."""
        if key not in self._items and len(self._items) >= MAX_GRAPHS:
            self._items.popitem(last=False)
            self._evictions += 1
        self._items[key] = item


class Workspace:
    """Use it under its lock."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, device.index
        self.lock = threading.RLock()
        self.graphs = GraphCache()
        self.pinned: list[object] = []
        """What a CUDA graph that is not an engine's own has recorded, and so must stay as it is."""
        self.pool = torch.cuda.graph_pool_handle()
        """Where graphs of whole calls keep their tensors. They run one at a time, and so share that memory."""
        self._stream = torch.cuda.current_stream(device)
        self._handle = self._stream.cuda_stream
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    @cached_property
    def capture_stream(self) -> torch.cuda.Stream:
        return own_stream(self.index, owner=self)

    @property
    def bytes_held(self) -> int:
        return self._memory.numel()

    def memory(self, size: int) -> torch.Tensor:
        """At least so many bytes. Engines run one after another, so all of them get the same ones."""
        if size > self._memory.numel():
            self.drain()
            with torch.inference_mode(False):  # It is written in later calls, in any mode.
                self._memory = torch.empty(size + size % 2, dtype=torch.uint8, device=self.device)
        return self._memory

    def spoil(self) -> None:
        """Fill the memory with values that show up in any result that wrongly depends on them."""
        self._memory.view(torch.int16).fill_(_NAN)

    def join(self) -> int:
        """Make the caller's stream wait for the last call's, and return its handle."""
        handle = compat.raw_stream(self.index)
        if handle != self._handle:
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(self._stream)
            self._stream, self._handle = current, handle
        return handle

    def is_idle(self) -> bool:
        if not self.lock.acquire(blocking=False):
            return False
        try:
            return self._stream.query()
        finally:
            self.lock.release()

    def drain(self) -> None:
        """Wait for the work in flight, before something that it uses is freed."""
        self._stream.synchronize()
