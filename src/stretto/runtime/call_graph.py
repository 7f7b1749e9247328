"""A whole call as one CUDA graph, which holds the ops left to PyTorch too.

PyTorch's allocator hands out the same few blocks again and again, so in most serving loops the graph can read the
caller's tensors where they lie. If only their layout repeats, it reads copies of them.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from stretto import compat
from stretto.program.tree import Tree
from stretto.runtime.cuda_graph import CudaGraph, copy_bytes
from stretto.runtime.workspace import Workspace

PATIENCE, WITHIN = 3, 8
"""A call is recorded once it has come so many times before, each within so many calls of the last."""
MAX_COPIED = 4 << 20
"""The bytes of inputs that a graph may keep copies of."""


def layout_of(args: Iterable[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> tuple[Any, ...] | None:
    """All that a graph assumes about a call's arguments but their addresses, or None if they are not for a graph.

    Their tensors are appended to `tensors`.
    """
    key: list[Any] = [*kwargs]
    for x in (*args, *kwargs.values()) if kwargs else args:
        kind = type(x)
        if kind is torch.Tensor and x.is_cuda and x.layout is torch.strided:
            key.append((x.shape, x.stride(), x.dtype, x.get_device(), x.requires_grad, x.is_neg(), x.is_conj()))
            tensors.append(x)
        elif x is None or kind in (bool, int, float, str):
            key.append((kind, x))
        elif kind in (tuple, list) and (items := layout_of(x, {}, tensors)):
            key.append((kind, items))
        elif kind is dict and (entries := layout_of((), x, tensors)):
            key.append((kind, entries))
        else:
            return None
    return tuple(key)


def can_copy(tensors: Sequence[torch.Tensor], leaves: Sequence[Any]) -> bool:
    """Whether copies of the bytes of a call's tensors can stand for those among its leaves."""
    given = set(map(id, tensors))
    return (
        len(given) == len(tensors)
        and given == {id(x) for x in leaves if isinstance(x, torch.Tensor)}
        and all(x.is_contiguous() and x.numel() and not x.is_neg() and not x.is_conj() for x in tensors)
        and sum(x.nbytes for x in tensors) <= MAX_COPIED
    )


class CallGraph:
    def __init__(
        self, run: Callable[[], list[Any]], tree: Tree, workspace: Workspace, copies: Sequence[torch.Tensor] = ()
    ) -> None:
        """Record `run`, which gives the leaves of `tree`. It may read `copies` in place of the call's tensors."""
        self._tree, self._copies = tree, copies
        self._outputs: list[Any] = []
        already = len(workspace.pinned)
        try:
            with compat.private_pool(workspace.index, workspace.pool, owner=workspace):
                self._graph = CudaGraph(lambda: self._outputs.extend(run()), workspace.capture_stream)
        finally:
            self._pinned, workspace.pinned[already:] = workspace.pinned[already:], []
        self._tensors = {id(x): x for x in self._outputs if isinstance(x, torch.Tensor)}

    def __call__(self, tensors: Sequence[torch.Tensor], stream: int) -> Any:
        """The result has clones of the outputs, which the workspace's next graph may overwrite."""
        for copy, x in zip(self._copies, tensors, strict=False):
            copy_bytes(copy.data_ptr(), x.data_ptr(), x.nbytes, stream)
        self._graph.launch(stream)
        clones = {key: x.clone() for key, x in self._tensors.items()}
        return self._tree.build(iter([clones.get(id(x), x) for x in self._outputs]))
