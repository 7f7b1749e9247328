"""`flex_attention` in plain ops. The model's functions of one score are called once, on all the scores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.graph.aten import leaves

_RANK = 4


class _BlockMask(NamedTuple):
    mask_mod: Any
    shape: tuple[Any, ...]
    traced: Tensor
    """Marks this as made by a trace, so that no cache of the model's keeps it."""

    def to(self, device: Any) -> "_BlockMask":
        return self


def block_mask(
    original: Any, mask_mod: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, *_: Any, **__: Any
) -> _BlockMask:  # fmt: skip
    """Which blocks are empty only saves time, so it is not worked out."""
    return _BlockMask(mask_mod, (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN), torch.empty(0))


@dataclass(frozen=True)
class _PartlyIndexed:
    """`table[batch]` on its way to `table[batch][i]`."""

    table: Tensor
    indices: tuple[Any, ...] = ()

    def __getitem__(self, index: Any) -> Any:
        indices = (*self.indices, *leaves(index))
        if not all(isinstance(part, Tensor | int | torch.SymInt) for part in indices):
            raise TypeError("a function given to flex_attention slices a tensor; index it by single places")
        return self.table[indices] if len(indices) >= self.table.ndim else _PartlyIndexed(self.table, indices)


class _Pointwise(TorchFunctionMode):
    """Lets tensors of rank 4 pass for the single numbers that the function was written for."""

    def __init__(self, grids: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._grids = {id(grid): grid for grid in grids}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not any(id(leaf) in self._grids for leaf in leaves([args, *kwargs.values()])):
            return func(*args, **kwargs)
        result = _PartlyIndexed(args[0])[args[1]] if name == "__getitem__" else func(*args, **kwargs)
        if isinstance(result, Tensor) and not name.startswith("new_"):
            if result.ndim != _RANK:
                raise TypeError(f"a function given to flex_attention calls `{name}`, which is not pointwise")
            self._grids[id(result)] = result
        return result


def _everywhere(function: Any, *grids: Tensor) -> Any:
    with _Pointwise(grids):
        return function(*grids)


def attention(
    original: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    library = original.__globals__
    if query.ndim != _RANK or not (enable_gqa or query.shape[1] == key.shape[1]):
        raise ValueError("flex_attention needs tensors of rank 4, with as many heads each unless `enable_gqa` is set")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    shape = (*query.shape[:3], key.shape[2])
    places = [
        torch.arange(size, device=query.device).view([size if axis == own else 1 for axis in range(_RANK)])
        for own, size in enumerate(shape)
    ]
    visible = None
    if block_mask is not None:
        if block_mask.mask_mod is library["noop_mask"] and not isinstance(block_mask, _BlockMask):
            raise ValueError("a `BlockMask` has blocks but no `mask_mod`; give it one that says the same")
        for made_for, size in zip(block_mask.shape[-2:], shape[2:], strict=True):
            torch._check(made_for == size, lambda: "the block mask was made for other lengths")
        visible = _everywhere(block_mask.mask_mod, *places).to(torch.bool)
    if score_mod is None and not return_lse and return_aux is None:
        mask = None if visible is None else visible.expand(*visible.shape[:-2], *shape[2:])
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = _everywhere(score_mod, scores, *places).to(wide).expand(shape)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    highest = scores.amax(-1)
    result = scores.softmax(-1).masked_fill(highest.isneginf()[..., None], 0).to(query.dtype) @ value.to(query.dtype)
    if return_aux is None:
        return (result, scores.logsumexp(-1)) if return_lse else result
    totals = scores.logsumexp(-1) if return_aux.lse else None
    return result, library["AuxOutput"](lse=totals, max_scores=highest if return_aux.max_scores else None)
