"""Makes the execution contexts of a further workspace in the background, as each takes up to a tenth of a second."""

import threading
from collections.abc import Sequence

import torch

from stretto.errors import StrettoError
from stretto.runtime.cuda_graph import enter_thread
from stretto.runtime.plans import Plan
from stretto.runtime.table import BucketTable

PATIENCE = 4
"""How many calls must have waited for another stream. A warm-up on a side stream is no reason for a workspace."""


class Spares:
    """Use it under a lock."""

    def __init__(self, tables: Sequence[BucketTable], device: torch.device) -> None:
        self._tables, self._device = tables, device
        self._waits = 0
        self._busy = False

    def are_ready(self) -> bool:
        """Called for a call that would wait for another stream. Whether each plan has a context to spare for it."""
        self._waits += 1
        if self._busy or self._waits < PATIENCE:
            return False
        if missing := [plan for table in self._tables for plan in table.plans() if not plan.spare]:
            self._busy = True
            # Python waits for this thread when it exits, since TensorRT would crash.
            threading.Thread(target=self._make, args=(missing,), daemon=False).start()
        return not missing

    def _make(self, plans: Sequence[Plan]) -> None:
        try:
            enter_thread(self._device.index)
            for plan in plans:
                plan.add_spare()
        except StrettoError:  # The GPU is full, so streams go on sharing the workspaces that there are.
            return
        self._busy = False
