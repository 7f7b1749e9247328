"""Library functions that tracing cannot follow, and the equivalents that are traced in their place."""

import inspect
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch

from stretto import compat
from stretto.frontends.torch.library import detection, flex, packing


def _is_declared_causal(original: Any, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """The original also compares the mask with a causal one, only to pick a faster kernel."""
    return is_causal is True


def _in_sequence(
    original: Any, combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """`associative_scan` as a `scan`. Its own tree of steps would fix the length."""
    each = compat.pytree.tree_map

    def step(state: Any, row: Any) -> Any:
        started, before = state
        after = each(lambda joined, own: torch.where(started, joined, own), combine_fn(before, row), row)
        return (torch.ones_like(started), each(torch.clone, after)), after

    rows = each(lambda x: x.movedim(dim, 0).contiguous(), xs)
    started = compat.pytree.tree_leaves(rows)[0].new_zeros((), dtype=torch.bool)
    _, results = compat.scan(step, (started, each(lambda x: x[0].clone(), rows)), rows, reverse=reverse)
    return each(lambda x: x.movedim(0, dim), results)


def _next_power_of_2(original: Any, n: Any) -> Any:
    """The original shifts bits, which a dynamic size cannot follow."""
    if not isinstance(n, torch.SymInt):
        return original(n)
    return torch.sym_min(n, 1) * 2 ** math.ceil(compat.size_log2(torch.sym_max(n, 1)))


_EQUIVALENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): _is_declared_causal,
    ("torch.nn.modules.rnn", "RNN.forward"): packing.network,
    ("torch.nn.modules.rnn", "GRU.forward"): packing.network,
    ("torch.nn.modules.rnn", "LSTM.forward"): packing.network,
    ("torch.nn.utils.rnn", "pad_packed_sequence"): packing.pad,
    ("torch.nn.attention.flex_attention", "flex_attention"): flex.attention,
    ("torch.nn.attention.flex_attention", "create_block_mask"): flex.block_mask,
    ("torch._higher_order_ops.associative_scan", "associative_scan"): _in_sequence,
    ("torchvision.ops.boxes", "batched_nms"): detection.batched_nms,
    ("torchvision.ops.poolers", "_multiscale_roi_align"): detection.align_by_level,
    ("torchvision.ops.poolers", "_infer_scale"): detection.level_scale,
    ("torchvision.models.detection._utils", "BoxCoder.decode"): detection.decode,
    ("torchvision.models.detection.transform", "GeneralizedRCNNTransform.batch_images"): detection.batch_images,
    ("torchvision.models.detection.anchor_utils", "AnchorGenerator.set_cell_anchors"): detection.set_cell_anchors,
    ("triton", "next_power_of_2.fn"): _next_power_of_2,
}
"""By module and name. Each is given the original, and then the call's arguments."""


@contextmanager
def equivalents() -> Iterator[None]:
    with ExitStack() as scopes:
        for (module, name), equivalent in _EQUIVALENTS.items():
            try:
                function = inspect.unwrap(attrgetter(name)(sys.modules[module]))
            except (KeyError, AttributeError):  # The model has not imported it, or this release lacks it.
                continue
            if isinstance(function, types.FunctionType) and not function.__closure__ and not is_replaced(function):
                scopes.enter_context(_replaced(function, equivalent))
        yield


def _forwarding(*args: Any, _stretto_target: Any, **kwargs: Any) -> Any:
    return _stretto_target(*args, **kwargs)


def is_replaced(function: types.FunctionType) -> bool:
    return function.__code__ is _forwarding.__code__


@contextmanager
def _replaced(function: types.FunctionType, equivalent: Callable[..., Any]) -> Iterator[None]:
    """Within this thread. The function's code is swapped, since a model may have imported it under any name."""
    code, defaults, thread = function.__code__, function.__kwdefaults__, threading.get_ident()
    original = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = defaults

    def target(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread:
            return equivalent(original, *args, **kwargs)
        return original(*args, **kwargs)

    function.__kwdefaults__ = (defaults or {}) | {"_stretto_target": target}
    function.__code__ = _forwarding.__code__
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
