"""Lets a compiled result be differentiated, for programs that run inference without `torch.no_grad()`.

Such a program seldom calls `backward`. If it does, the original code runs then, as under gradient checkpointing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import Module

from stretto import compat
from stretto.accelerator.calls import Call
from stretto.accelerator.modules import Method, twin
from stretto.program.tree import Tree

Run = Callable[..., Any]
"""Calls a function with the given arguments, with no part compiled."""


def _rerun(
    run: Run, module: Module, method: Method, call: Call, given: dict[int, torch.Tensor]
) -> tuple[list[Any], bool]:
    """The leaves of the original's result, and whether it changed its arguments. `given` replaces tensors, by id."""
    leaves = [given.get(id(x), x).clone() if isinstance(x, torch.Tensor) else x for x in call.leaves]
    args, kwargs = call.rebuilt(leaves)
    results: list[Any] = []
    copy = twin(module, method, lambda x: given.get(id(x), x))
    with torch.autocast(call.device.type, call.autocast or None, bool(call.autocast)):
        Tree.of(run(copy.forward, args, kwargs), results)
    after = Call((call.positional, ""), args, kwargs).leaves
    changed = [x for x in leaves if isinstance(x, torch.Tensor) and compat.count_writes(x)]
    return results, bool(changed) or list(map(id, after)) != list(map(id, leaves))


def differentiable(run: Run, module: Module, method: Method, call: Call) -> list[bool] | None:
    """Which leaves of the result have gradients. None if the call changes its arguments, and so must run itself."""
    with torch.random.fork_rng([call.device] if call.device.type == "cuda" else []):
        results, changes = _rerun(run, module, method, call, {})
    return None if changes else [isinstance(x, torch.Tensor) and x.requires_grad for x in results]


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, results: Sequence[torch.Tensor], *sources: torch.Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*sources)
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> Any:
        keep = torch.is_grad_enabled()
        with torch.enable_grad():
            sources = [x.view_as(x) for x in ctx.saved_tensors]  # So that no gradient is counted twice.
            wanted = [x for x in sources if x.requires_grad]
            found = iter(
                torch.autograd.grad(ctx.again(sources), wanted, incoming, allow_unused=True, create_graph=keep)
            )
        return None, None, *(next(found) if x.requires_grad else None for x in sources)


def attached(result: Any, flags: list[bool], run: Run, module: Module, method: Method, call: Call) -> Any:
    """`result`, with a way back from each of the leaves that `flags` marks."""
    leaves: list[Any] = []
    tree = Tree.of(result, leaves)
    originals = list({id(x): x for x in (*call.tensors, *module.parameters())}.values())
    # The caller may write to its inputs before it asks for gradients.
    sources = [x if isinstance(x, torch.nn.Parameter) else x.clone() for x in originals]

    def marked(items: list[Any]) -> list[Any]:
        return [item for item, flag in zip(items, flags, strict=True) if flag]

    def again(given: list[torch.Tensor]) -> list[Any]:
        return marked(_rerun(run, module, method, call, dict(zip(map(id, originals), given, strict=True)))[0])

    tied = iter(_Deferred.apply(again, marked(leaves), *sources) if any(flags) else ())
    return tree.build(next(tied) if flag else leaf for leaf, flag in zip(leaves, flags, strict=True))
