"""Counts the writes to a weight, without reading it.

A tensor's version counts most writes, but `weight.data += delta`, as in a LoRA merge, goes to an alias with a version
of its own. Comparing values would cost each call a pass over the weights, and a wait for the GPU. So while any weight
is tracked, `Tensor.data` notes the aliases that it hands out for those weights.
"""

import hashlib
import threading
import weakref
from typing import Any

import torch

from stretto import compat

_DATA: Any = torch.Tensor.data
_tracked: weakref.WeakValueDictionary[int, "Tracked"] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Tracked:
    uses = 0
    """Goes up whenever the `.data` of any tracked tensor is taken or set."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.lent: list[tuple[weakref.ref[torch.Tensor], torch.Tensor, int]] = []
        """Each alias that may still be written, a tensor that shares its version, and the version last seen."""
        self._writes = 0
        self._digest: tuple[Any, str] = None, ""

    def note(self, alias: torch.Tensor) -> None:
        with _lock:
            Tracked.uses += 1
            self.hidden_writes()
            if compat.is_traced(alias) or alias.is_inference():
                self._writes += 1
            else:
                with compat.untraced(), torch.inference_mode(False):
                    self.lent.append((weakref.ref(alias), alias.detach(), compat.count_writes(alias)))

    def set(self, data: torch.Tensor) -> None:
        with _lock:
            _DATA.__set__(self.tensor, data)
            self.note(data)
            self._writes += 1

    def hidden_writes(self) -> int:
        """A count of those that the tensor's own version misses."""
        if self.lent:
            with _lock:
                alive = [
                    (alias, same, compat.count_writes(same)) for alias, same, _ in self.lent if alias() is not None
                ]
                self._writes += any(compat.count_writes(same) != seen for _, same, seen in self.lent)
                self.lent = alive
        return self._writes

    def digest(self) -> str:
        """Equal for equal content, on any device and in any process."""
        x = self.tensor
        stamp = self.hidden_writes(), compat.count_writes(x), x.data_ptr() if x.layout is torch.strided else 0
        if stamp != self._digest[0]:
            dense = x.detach().dequantize() if x.is_quantized else x.detach().to_dense()
            row = dense.cpu().resolve_conj().contiguous().flatten()
            content: Any = row.as_strided(row.shape, (1,)).view(torch.uint8).numpy()
            self._digest = stamp, f"{x.dtype}{list(x.shape)} {hashlib.sha256(content).hexdigest()[:24]}"
        return self._digest[1]


class _NotingData:
    def __get__(self, tensor: torch.Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:  # Tensor subclasses and modes know the attribute by this object.
            return _DATA
        alias = _DATA.__get__(tensor)
        if not torch.compiler.is_dynamo_compiling() and (tracked := _tracked.get(id(tensor))):
            tracked.note(alias)
        return alias

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        # `to` sets each weight to itself if there is nothing to do, and some libraries call it for each request.
        if not torch.compiler.is_dynamo_compiling() and value is not tensor and (tracked := _tracked.get(id(tensor))):
            tracked.set(value)
        else:
            _DATA.__set__(tensor, value)


def _give_version(tensor: torch.Tensor) -> None:
    """One that was made in inference mode counts no writes. It becomes an ordinary tensor on the same memory."""
    with torch.inference_mode(False), torch.no_grad():
        plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        compat.swap_contents(tensor, plain.requires_grad_(tensor.requires_grad))


def track(tensor: torch.Tensor) -> Tracked:
    with _lock:
        if tensor.is_inference():
            _give_version(tensor)
        if "data" not in vars(torch.Tensor):
            torch.Tensor.data = _NotingData()  # type: ignore[assignment]
        return _tracked.setdefault(id(tensor), Tracked(tensor))


def stop_if_idle() -> None:
    with _lock:
        if not _tracked and isinstance(vars(torch.Tensor).get("data"), _NotingData):
            del torch.Tensor.data
