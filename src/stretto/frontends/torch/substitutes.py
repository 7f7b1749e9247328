"""Stands in for the calls that take a size as a plain number, and would so fix a dynamic one.

    F.avg_pool2d(x, x.shape[2:])    ->    x.mean((-2, -1), keepdim=True)

Each function has its original's parameters, and returns None for a form that it does not cover.
"""

from collections.abc import Callable
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.graph.aten import leaves


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor | None:
    dtype = dtype or torch.get_default_dtype()
    if (
        "out" in rest
        or not dtype.is_floating_point
        or any(isinstance(x, Tensor | complex) for x in (start, end, steps))
    ):
        return None
    place = torch.arange(steps, dtype=torch.promote_types(dtype, torch.float32), device=device)
    step = place.new_full((), end - start) / torch.sym_max(steps - 1, 1)
    # Each half counts from its own end, so that both ends are exact.
    return torch.where(place * 2 < steps, start + step * place, end - step * (steps - 1 - place)).to(dtype)


def _surely(condition: Any) -> bool:
    return bool(torch.fx.experimental.symbolic_shapes.statically_known_true(condition))


def _each(value: Any, rank: int) -> list[Any]:
    return (list(leaves(value)) * rank)[:rank]


def _whole_axes(x: Tensor, rank: int, kernel: Any, stride: Any, padding: Any) -> list[int] | None:
    """The axes that a pool's window spans, if it leaves the others as they are."""
    strides = _each(kernel if stride is None or stride in ([], ()) else stride, rank)
    axes = []
    for axis, window, step, pad in zip(
        range(-rank, 0), _each(kernel, rank), strides, _each(padding, rank), strict=True
    ):
        untouched = isinstance(window, int) and window == step == 1
        if pad != 0 or not (untouched or window == x.shape[axis]):
            return None
        axes += [] if untouched else [axis]
    return axes


def _avg_pool(
    rank: int,
    input: Tensor,  # noqa: A002
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    plain = divisor_override is None and input.is_floating_point()
    axes = plain and _whole_axes(input, rank, kernel_size, stride, padding)
    return input.mean(axes, keepdim=True) if axes else None


def _max_pool(
    rank: int,
    input: Tensor,  # noqa: A002
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    plain = not return_indices and all(gap == 1 for gap in leaves(dilation))
    axes = plain and _whole_axes(input, rank, kernel_size, stride, padding)
    return input.amax(axes, keepdim=True) if axes else None


def _adaptive_avg_pool1d(input: Tensor, output_size: Any) -> Tensor:  # noqa: A002
    return F.adaptive_avg_pool2d(input.unsqueeze(-2), (1, next(leaves(output_size)))).squeeze(-2)


def _one_hot(input: Tensor, num_classes: Any) -> Tensor:  # noqa: A002
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _new_tensor(like: Tensor, data: Any, **options: Any) -> Tensor:
    return torch.tensor(data, dtype=options.get("dtype") or like.dtype, device=options.get("device") or like.device)


def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return torch.tensor(data, dtype=dtype, device=device)


def _set_item(x: Tensor, index: Any, value: Any) -> Tensor | None:
    """PyTorch takes a number that was read from a tensor as an index to read at, but not as one to write at."""
    items = index if isinstance(index, tuple) else (index,)
    numbers = [item for item in items if isinstance(item, torch.SymInt)]
    is_view = all(type(item) in (int, torch.SymInt, slice, NoneType, EllipsisType) for item in items)
    if not is_view or not torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(numbers):
        return None
    (view := x[index])[...] = value
    return view


def _attention(query: Tensor, *args: Any, **options: Any) -> Tensor | None:
    if (scale := options.get("scale")) is None:
        return None
    options["scale"] = 1.0
    return F.scaled_dot_product_attention(query * scale, *args, **options)


def _nearest_exact(input: Tensor, size: Any, scale_factor: Any, mode: str, **rest: Any) -> Tensor | None:  # noqa: A002
    """PyTorch's main CPU kernel rounds twice, so from 2 pixels to 41, say, its second pixel starts one place early.

    Its other kernels do as the converter does, and all agree below a factor of 20.
    """
    rank = input.ndim - 2
    if mode != "nearest-exact" or not input.is_cpu or rest.get("align_corners") is not None or rest.get("antialias"):
        return None
    if rank > 1 and _surely(input.stride(1) == 1) and _surely(input.shape[1] > 3):  # Channels last.
        return None
    factors = _each(scale_factor, rank)
    wanted = _each(size, rank)
    if size is None and scale_factor is not None:
        wanted = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    elif size is None or scale_factor is not None or any(isinstance(n, Tensor) for n in wanted):
        return None
    axes = list(zip(range(2, input.ndim), input.shape[2:], wanted, factors, strict=True))
    if all(_surely(new < 20 * old if f is None else f < 20) or _surely(new % old == 0) for _, old, new, f in axes):
        return None
    for axis, old, new, factor in axes:
        place = torch.arange(new, device=input.device)
        top, bottom = (old, new) if factor is None or rest.get("recompute_scale_factor") else (1 / factor, 1)
        spacing = place.new_full((), top, dtype=torch.float32) / place.new_full((), bottom, dtype=torch.float32)
        early = (2 * place + 1) * (spacing.clamp(max=1) * 2.0**40).long() > 2**41 - 3 * 2**15
        early = early & (place.new_full((), sum(wanted)) > 128) if rank == 2 else early  # Small images: another kernel.
        input = input.index_select(axis, ((place + 0.5) * spacing).long().maximum(early.long()).clamp(max=old - 1))  # noqa: A001
    return input


_SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    torch.linspace: _linspace,
    torch.as_tensor: _as_tensor,
    Tensor.new_tensor: _new_tensor,
    Tensor.__setitem__: _set_item,
    F.adaptive_avg_pool1d: _adaptive_avg_pool1d,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
}
for _rank in (1, 2, 3):
    _SUBSTITUTES[getattr(F, f"avg_pool{_rank}d")] = partial(_avg_pool, _rank)
    _SUBSTITUTES |= {getattr(home, f"max_pool{_rank}d"): partial(_max_pool, _rank) for home in (F, torch)}


def substituted(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The call's result, if it was given a dynamic size that another spelling keeps dynamic."""
    if function is F.interpolate:
        return _nearest_exact(*args, **kwargs)
    if function not in _SUBSTITUTES:
        return None
    dynamic = any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves([args, *kwargs.values()]))
    return _SUBSTITUTES[function](*args, **kwargs) if dynamic else None
