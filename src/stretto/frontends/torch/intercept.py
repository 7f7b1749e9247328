"""Watches a model's calls as it is traced, and swaps ops whose shapes PyTorch traces wrongly.

PyTorch finds a recurrent network's shapes by unrolling it, which fixes the length. It also forgets that
`masked_select` broadcasts, mistakes the dtypes of `unique` and `bincount`, and is told by torchvision that
`nms` keeps at least two boxes. Each is traced as a double that has the same schema and only a rule for
shapes. The importer puts the original back, so no double is ever run or saved.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stretto import compat
from stretto.frontends.torch import subclasses
from stretto.frontends.torch.contiguity import Contiguity
from stretto.frontends.torch.launches import launch_from_dynamo
from stretto.frontends.torch.library import packing
from stretto.frontends.torch.lines import users_line
from stretto.frontends.torch.rebinding import Rebindings
from stretto.frontends.torch.substitutes import substituted

aten = torch.ops.aten
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
ORIGINALS: dict[Any, Any] = {}
"""The op that each double stands for."""

_LAYOUT_CALLS = (torch.Tensor.stride, torch.Tensor.contiguous, torch.Tensor.storage_offset, aten.contiguous.default)
_LIBRARY = torch.library.Library("stretto_trace", "DEF")
_DOUBLES: dict[Any, Any] = {}


def _recurrent_shapes(x: torch.Tensor, first: Any, weights: list[torch.Tensor], *options: Any) -> tuple[Any, ...]:
    *_, bidirectional, batch_first = options
    states = first if isinstance(first, list | tuple) else [first]
    torch._check(x.shape[int(batch_first)] > 0, lambda: "a recurrent network needs at least one step")
    torch._check(x.dtype == weights[0].dtype, lambda: f"the input is {x.dtype}, and the weights {weights[0].dtype}")
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return output, *(x.new_empty(state.shape) for state in states)


def _some(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def _unique_shapes(x: torch.Tensor, dim: int | None, indexed: bool) -> tuple[torch.Tensor, ...]:
    count: Any = torch.library.get_ctx().new_dynamic_size()
    shape, places = [count], x.shape
    if dim is not None:
        shape, places = list(x.shape), x.shape[dim : dim + 1 or None]
        shape[dim] = count
    return x.new_empty(shape), *(x.new_empty(s if indexed else 0, dtype=torch.int64) for s in (places, count))


def _bincount_shape(x: torch.Tensor, weights: torch.Tensor | None = None, *_: Any) -> torch.Tensor:
    dtype = torch.int64 if weights is None else weights.dtype if weights.dtype == torch.float32 else torch.float64
    return _some(x).to(dtype)


def _kron(a: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    rank = max(a.ndim, other.ndim)
    pairs = list(zip(*([1] * (rank - x.ndim) + list(x.shape) for x in (a, other)), strict=True))
    left, right = [n for m, _ in pairs for n in (m, 1)], [m for _, n in pairs for m in (1, n)]
    return (a.reshape(left) * other.reshape(right)).reshape([m * n for m, n in pairs])


def _define_double(op: Any, shapes: Callable[..., Any], *spellings: Any) -> Any:
    name, signature = op.__name__.replace(".", "_"), str(compat.schema(op))
    _LIBRARY.define(name + signature[signature.index("(") :])
    double = getattr(torch.ops.stretto_trace, name).default
    torch.library.register_fake(double, shapes, lib=_LIBRARY)
    _DOUBLES.update(dict.fromkeys(spellings, double))
    ORIGINALS[double] = op
    return double


for _op in RECURRENT:
    _define_double(_op, _recurrent_shapes, _op, _op.overloadpacket, getattr(torch, _op.overloadpacket.__name__))
# On a GPU these two become fused ops that have no rule for shapes.
_CELLS = (
    _define_double(aten.gru_cell.default, lambda x, state, *_: x.new_empty(state.shape), torch.gru_cell),
    _define_double(
        aten.lstm_cell.default, lambda x, states, *_: tuple(x.new_empty(s.shape) for s in states), torch.lstm_cell
    ),
)
_define_double(aten.masked_select.default, _some, torch.masked_select, torch.Tensor.masked_select)
_define_double(aten.bincount.default, _bincount_shape, torch.bincount, torch.Tensor.bincount)
_UNIQUE = _define_double(
    aten._unique2.default, lambda x, _=True, inverse=False, counts=False: _unique_shapes(x, None, inverse)
)
_UNIQUE_ALONG = _define_double(aten.unique_dim.default, lambda x, dim, *_: _unique_shapes(x, dim, True))
_RUNS = _define_double(
    aten.unique_consecutive.default, lambda x, inverse=False, counts=False, dim=None: _unique_shapes(x, dim, inverse)
)


def _unique(
    in_runs: bool,
    x: torch.Tensor,
    *,
    return_inverse: bool,
    return_counts: bool,
    dim: int | None,
    **order: bool,
) -> Any:
    # Devices differ in what they give for a result that is not asked for, unless neither is.
    indexed = return_inverse or return_counts or dim is not None
    if in_runs:
        values, places, counts = _RUNS(x, indexed, indexed, dim)
    elif dim is None:
        values, places, counts = _UNIQUE(x, order["sorted"], indexed, indexed)
    else:
        values, places, counts = _UNIQUE_ALONG(x, dim, order["sorted"], True, True)
    return (
        (values, *[places] * return_inverse, *[counts] * return_counts) if return_inverse or return_counts else values
    )


_DOUBLES[torch._pack_padded_sequence] = packing.pack
_DOUBLES |= dict.fromkeys((torch.kron, torch.Tensor.kron), _kron)  # PyTorch's own fixes every size.
# As an op, this would decide on sizes where no decision is looked for.
_DOUBLES |= dict.fromkeys((torch.is_same_size, torch.Tensor.is_same_size), lambda a, other: a.shape == other.shape)
_DOUBLES |= dict.fromkeys((torch.unique, torch.Tensor.unique), partial(_unique, False))
_DOUBLES |= dict.fromkeys((torch.unique_consecutive, torch.Tensor.unique_consecutive), partial(_unique, True))


def _taken_shape(x: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if dim is None or not x.ndim:
        return x.new_empty(indices.numel() if dim is None else ())
    return x.new_empty(torch.broadcast_shapes(x.sum(dim, keepdim=True).shape, indices.shape))


def _grid_shape(theta: torch.Tensor, size: list[int], align_corners: bool) -> torch.Tensor:
    torch._check(
        theta.ndim == 3 and theta.shape[1:] == (len(size) - 2, len(size) - 1), lambda: "theta has the wrong shape"
    )
    return theta.new_empty(size[0], *size[2:], len(size) - 2)


def _max_pool1d(x: torch.Tensor, *args: Any, return_indices: bool = False, **options: Any) -> Any:
    given = {name: value for name, value in options.items() if value is not None}
    results = torch.max_pool1d_with_indices(x, *args, **given)
    return results if return_indices else results[0]


# PyTorch's own definitions of these fix sizes.
_define_double(aten.take_along_dim.default, _taken_shape, torch.take_along_dim, torch.Tensor.take_along_dim)
_GRID = _define_double(aten.affine_grid_generator.default, _grid_shape, torch.affine_grid_generator)
_DOUBLES[torch.nn.functional.affine_grid] = lambda theta, size, align_corners: _GRID(theta, size, bool(align_corners))
_DOUBLES |= dict.fromkeys((torch.max_pool1d, torch.nn.functional.max_pool1d), _max_pool1d)


def _fake_quantize(x: torch.Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    double = _FAKE_BY_TENSORS if isinstance(scale, torch.Tensor) else _FAKE_BY_NUMBERS
    return double(x, scale, zero_point, quant_min, quant_max)


def _same_shape(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x)


# These have no rule for dynamic shapes.
_FAKE_BY_NUMBERS, _FAKE_BY_TENSORS, _FAKE_BY_CHANNEL = (
    _define_double(op, _same_shape, op)
    for op in (
        aten.fake_quantize_per_tensor_affine.default,
        aten.fake_quantize_per_tensor_affine.tensor_qparams,
        aten.fake_quantize_per_channel_affine.default,
    )
)
_DOUBLES[torch.fake_quantize_per_tensor_affine] = _fake_quantize
_DOUBLES[torch.fake_quantize_per_channel_affine] = _FAKE_BY_CHANNEL


def _normalized_shape(x: torch.Tensor, *per_channel: Any) -> torch.Tensor:
    for numbers in (numbers for numbers in per_channel[:4] if numbers is not None):
        torch._check(x.ndim > 1 and x.shape[1] == numbers.numel(), lambda: "a batch norm has the wrong width")
    return torch.empty_like(x)


def _batch_norm(x: torch.Tensor, mean: Any, variance: Any, **rest: Any) -> Any:
    if rest["training"] or mean is None or variance is None:
        return torch.nn.functional.batch_norm(x, mean, variance, **rest)
    return _BATCH_NORM(x, rest["weight"], rest["bias"], mean, variance, False, 0.0, rest["eps"], False)


# PyTorch finds this shape by decomposing the op, which is a third of the time to trace a ResNet.
_BATCH_NORM = _define_double(aten.batch_norm.default, _normalized_shape)
_DOUBLES[torch.nn.functional.batch_norm] = _batch_norm


class Interceptor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.minds_layout = False
        """Whether the model has asked for a tensor's strides, or made sure of them."""
        self.rebindings, self.contiguity = Rebindings(), Contiguity()
        if (nms := getattr(torch.ops.torchvision, "nms", None)) and nms not in _DOUBLES:
            _define_double(nms.default, lambda boxes, *_: _some(boxes).long(), nms, nms.default)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Which reads the bodies of `torch.cond` and its kin.
            func, args, kwargs = self.rebindings.redirected(func, args, kwargs or {})
            self.minds_layout = self.minds_layout or func in _LAYOUT_CALLS
            if (result := substituted(func, args, kwargs)) is not None:
                return result
            if func in _DOUBLES and _fits_double(_DOUBLES[func], args, kwargs):
                func = _DOUBLES[func]
            elif isinstance(func, compat.HigherOrderOperator):
                if func.name() == "triton_kernel_wrapper_mutation":
                    return launch_from_dynamo(**kwargs)
                func = compat.as_plain_writes(func)
            try:
                return self.contiguity.call(func, args, kwargs)
            except (RuntimeError, TypeError):
                subclasses.refuse_strays([args, [*kwargs.values()]], users_line(sys._getframe()))
                raise
        return func(*args, **(kwargs or {}))


def _fits_double(double: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if len(args) > 6:  # A recurrent network. Packed sequences have no double, and autocast knows only the original.
        return not isinstance(args[3], list | tuple) and not torch.is_autocast_enabled(args[0].device.type)
    if double in _CELLS:
        return not torch.is_autocast_enabled(args[0].device.type)
    return bool(args) and "out" not in kwargs
