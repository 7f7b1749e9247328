"""Calls a compiled model and its source alike, and pairs up what they give."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stretto.compiled import CompiledModule, runner_of
from stretto.errors import StrettoError, summarize
from stretto.frontends.torch.snapshot import Snapshot
from stretto.frontends.torch.source import Source
from stretto.program.ports import as_call
from stretto.program.tree import Tree
from stretto.runtime.arguments import from_numpy
from stretto.runtime.calls import copied
from stretto.verification.samples import describe_call


@dataclass(frozen=True)
class Outcome:
    leaves: list[Any]
    actual: dict[str, Any]
    expected: dict[str, Any]
    """By name: each result, and each argument and buffer after the call."""


@contextmanager
def same_state(fast: CompiledModule, module: torch.nn.Module) -> Iterator[tuple[list[str], Snapshot]]:
    """Start both models from the source's buffers, and leave both as they were. Gives those buffers' names."""
    held = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    theirs = {
        name: held[name]
        for name, ours in runner_of(fast).state.items()
        if name in held and held[name].shape == ours.shape
    }
    saved = [(tensor, tensor.clone()) for tensor in (*runner_of(fast).state.values(), *theirs.values())]
    snapshot = Snapshot(module)
    try:
        for name, tensor in theirs.items():
            runner_of(fast).state[name].copy_(tensor)
        with torch.random.fork_rng([runner_of(fast).device] if runner_of(fast).device.type == "cuda" else []):
            yield list(theirs), snapshot
    finally:
        snapshot.restore()
        for tensor, before in saved:
            tensor.copy_(before)


def run_both(fast: CompiledModule, source: Source, leaves: list[Any]) -> list[Outcome]:
    """The call, and a second on other values if the source remembers something in Python."""
    with same_state(fast, source.module) as (buffers, snapshot):
        outcomes = [_run_once(fast, source, leaves, buffers)]
        if snapshot.changed():
            others = [x.roll(1) * 0.75 if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in leaves]
            with suppress(StrettoError):
                outcomes.append(_run_once(fast, source, others, buffers))
        return outcomes


def _run_once(fast: CompiledModule, source: Source, leaves: list[Any], buffers: list[str]) -> Outcome:
    signature = source.signature
    inputs = describe_call(signature, leaves)
    ours, theirs = (as_call(signature, copied(leaves, device)) for device in (runner_of(fast).device, source.device))
    torch.manual_seed(0)
    try:
        expected = _named("result", source.module(*theirs[0], **theirs[1]))
    except Exception as error:
        advice = "Pass `calls` with inputs that it accepts."
        raise StrettoError(f"The source itself fails on ({inputs}): {summarize(error)}. {advice}") from error
    torch.manual_seed(0)
    actual = _named("result", fast(*ours[0], **ours[1]))
    floats = [x for x in expected.values() if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
    if floats and all(x.isnan().all() for x in floats):
        raise StrettoError(f"The source gives only NaN on ({inputs}), which proves nothing. Pass `calls` that suit it.")
    for named, (args, kwargs) in ((actual, ours), (expected, theirs)):  # A call may change its arguments.
        for name, value in zip(signature.arguments, (*args, *kwargs.values()), strict=True):
            named.update(_named(f"argument {name}", value))
    # A loaded model may return plain containers for the source's own.
    if len(actual) == len(expected) and actual.keys() != expected.keys():
        actual = dict(zip(expected, actual.values(), strict=True))
    after = dict(itertools.chain(source.module.named_parameters(), source.module.named_buffers()))
    for named, state in ((actual, runner_of(fast).state), (expected, after)):
        named.update({f"buffer '{name}'": state[name].clone() for name in buffers})
    return Outcome(leaves, actual, expected)


def _named(name: str, result: Any) -> dict[str, Any]:
    """Tensors are copied, since a result may be a buffer, which a later call changes."""
    leaves: list[Any] = []
    names = Tree.of(result, leaves).names(name)
    tensors = (from_numpy(x) if isinstance(x, np.ndarray) else x for x in leaves)
    return {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in zip(names, tensors, strict=True)}
