"""Lets ops run on real tensors without harm to the model, the process or the GPU."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from stretto import compat
from stretto.frontends.torch.lines import users_line
from stretto.graph.aten import COND, WHILE_LOOP, Node, Origin, full_arguments, leaves, map_leaves, run_op

aten = torch.ops.aten
SEED = 0x57E770
"""That of the CPU's generator, while the model has not set its own."""
_KNOWN: tuple[str, ...] = ("aten::", "prim::", "prims::", "profiler::", "quantized_decomposed::", "torchvision::nms")
_KNOWN += ("stretto::batched_nms", "stretto::packed_rnn", "stretto_python::")
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
_INDICES = ("index", "indices", "target", "targets", "offsets", "repeats", "sorter", "lengths")
_EMBEDDINGS = (aten.embedding, aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
_ASSERTING = (
    aten._assert_async, aten.bernoulli, aten.bernoulli_, aten.binary_cross_entropy, aten.multinomial, aten.poisson,
    aten.fake_quantize_per_channel_affine_cachemask, aten.masked_scatter, aten.masked_scatter_, aten.normal,
)  # fmt: skip
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.convolution.default)
_HALVES = (torch.float16, torch.bfloat16)
_TRUSTING = (
    aten.linalg_ldl_solve, aten.segment_reduce, aten._sparse_coo_tensor_with_dims_and_tensors,
    aten.sparse_compressed_tensor,
)  # fmt: skip
"""These use integer operands as addresses without checking them, so made-up ones would corrupt memory."""


class Inconclusive(BaseException):
    """The run proves nothing. It is no `Exception`, so that the model cannot catch it and take another way."""


class Sandbox(compat.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, max_ops: int, watch: Callable[[Any], None] | None = None) -> None:
        """`watch` sees each op's result."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.foreign: set[Any] = set()
        """The ops of the user's own that were called. They are stood in for, as they may do anything."""
        self.draws = 0
        self.seeded: str | None = None
        """The line that first drew random numbers from a seed of the model's own."""
        self._ops_left, self._watch = max_ops, watch
        self._made: set[int] = set()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def undo_writes(self) -> None:
        for storage, copy in self._saved.values():
            if storage.nbytes() != copy.nbytes():
                storage.resize_(copy.nbytes())
            storage.copy_(copy)
        self._saved.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops_left -= 1
        if self._ops_left < 0:  # On made-up inputs, a loop may never end.
            raise Inconclusive
        if isinstance(op, compat.HigherOrderOperator):
            with self:
                return _control(op, *args)
        call = Node(op, full_arguments(op, args, kwargs or {}), (), Origin(""))
        tensors = _tensors(call.args)
        if not op.name().startswith(_KNOWN):
            self.foreign.add(op)
            return _stand_in(op, call.args, tensors)
        if op.overloadpacket in _TRUSTING:
            raise Inconclusive
        self._save_written(call)
        self.draws += call.random
        if call.random and self.seeded is None and torch.initial_seed() != SEED:
            self.seeded = users_line(sys._getframe())
        if op.overloadpacket in _EMBEDDINGS or any(x.is_cuda for x in tensors):
            _rehearse(call)
        slow = op in _PRODUCTS and all(x.is_cpu and x.dtype in _HALVES and x.dtype == args[0].dtype for x in tensors)
        result = _in_float32(op, args, kwargs or {}) if slow else op(*args, **(kwargs or {}))
        if op.overloadpacket in _UNSET:
            result.zero_()
        self._made |= set(map(compat.storage_id, _tensors(result))) - set(map(compat.storage_id, tensors))
        if self._watch:
            self._watch(result)
        return result

    def _save_written(self, call: Node) -> None:
        for argument, value in zip(compat.schema(call.op).arguments, call.args, strict=True):
            # A norm in training mode updates its statistics, though its schema does not say so.
            updates = argument.name.startswith("running_") and call.named_args.get("training", True)
            for x in _tensors(value) if updates or (argument.alias_info and argument.alias_info.is_write) else ():
                if (key := compat.storage_id(x)) not in self._made and key not in self._saved:
                    self._saved[key] = x.untyped_storage(), x.untyped_storage().clone()


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _control(op: Any, *args: Any) -> Any:
    if op is COND:
        return (args[1] if args[0] else args[2])(*args[3])
    if op is not WHILE_LOOP:
        raise Inconclusive
    test, step, carried, others = args
    while test(*carried, *others):
        carried = step(*carried, *others)
    return tuple(carried)


def _moved(args: tuple[Any, ...], to: str | torch.dtype) -> Any:
    return map_leaves(lambda x: x.to(to) if isinstance(x, torch.Tensor) else x, args)


def _in_float32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Most CPUs multiply half types ten times more slowly, and sum them in float32 anyway."""
    return op(*_moved(args, torch.float32), **kwargs).to(args[0].dtype)


def _stand_in(op: Any, args: tuple[Any, ...], tensors: list[torch.Tensor]) -> Any:
    """Results of the right shapes, which depend smoothly on the arguments."""
    if not tensors:
        raise Inconclusive
    device, schema = tensors[0].device, compat.schema(op)
    phase = sum(x.float().tanh().mean().nan_to_num().to(device) for x in tensors)

    def filled(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return like
        wave = (torch.arange(like.numel(), device=device) % 1009 + phase).cos() * 0.4 + 0.5
        return wave.view(like.shape).to(like.dtype)

    given = list(zip(schema.arguments, _moved(args, "meta"), strict=True))
    shapes = op(*(x for a, x in given if not a.kwarg_only), **{a.name: x for a, x in given if a.kwarg_only})
    return map_leaves(filled, shapes)


def _rehearse(call: Node) -> None:
    """On a GPU, an index out of range breaks CUDA for the whole process. On the CPU it only raises."""
    named = call.named_args
    if call.op.overloadpacket in _EMBEDDINGS:  # The table is too large to copy, and the CPU takes offsets in any order.
        indices = named["indices"].cpu()
        ends = [0, *(named["offsets"].tolist() if "offsets" in named else ()), indices.numel()]
        if ((indices < 0) | (indices >= len(named["weight"]))).any() or ends != sorted(ends) or any(ends[1:-1][:1]):
            raise Inconclusive
    elif call.op.overloadpacket in _ASSERTING or _tensors([named.get(name) for name in _INDICES]):
        run_op(call.op, _moved(call.args, "cpu"), torch.device("cpu"))
